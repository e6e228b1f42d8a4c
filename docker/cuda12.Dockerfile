# docker build --file docker/cuda12.Dockerfile --tag dpar:cuda12 .
#
# cuda.Dockerfile with CUDA 12, for V100s and for drivers that are too old for CUDA 13.
FROM debian:12-slim

RUN --mount=type=bind,target=/src bash /src/docker/install.sh cuda12

# Some clusters mount the driver in /usr/local/nvidia.
ENV PATH=/opt/dpar/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /mnt/dpar
ENTRYPOINT ["tini", "--"]
CMD ["python", "-m", "dpar.doctor"]
