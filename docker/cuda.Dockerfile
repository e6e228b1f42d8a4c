# docker build --file docker/cuda.Dockerfile --tag dpar:cuda .
#
# CUDA and NCCL come with torch's wheels, and the driver from the host. A CUDA base image would
# add a second copy of each library.
FROM debian:12-slim

RUN --mount=type=bind,target=/src bash /src/docker/install.sh cuda

# Some clusters mount the driver in /usr/local/nvidia.
ENV PATH=/opt/dpar/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /mnt/dpar
ENTRYPOINT ["tini", "--"]
CMD ["python", "-m", "dpar.doctor"]
