# docker build --file docker/cpu.Dockerfile --tag dpar:cpu .
FROM debian:12-slim

RUN --mount=type=bind,target=/src bash /src/docker/install.sh cpu

ENV PATH=/opt/dpar/bin:$PATH \
    PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /mnt/dpar
ENTRYPOINT ["tini", "--"]
CMD ["python", "-m", "dpar.doctor"]
