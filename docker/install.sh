#!/bin/bash
# Makes a Debian 12 root into a dpar image. It needs root and a checkout, but no Docker engine.
# pip's own variables, such as PIP_INDEX_URL and PIP_FIND_LINKS, apply.
set -euo pipefail

source=$(dirname "$(dirname "$(realpath "$0")")")
packages=(ca-certificates openssh-client openssh-server procps python3-venv tini)
extras=mpich,examples
case "${1:-}" in
cpu) ;;
cuda | cuda12)
    packages+=(ibverbs-providers libibverbs1) # NCCL loads these for InfiniBand and RoCE.
    # Triton builds a C extension at run time, even for some of torch's eager operations.
    packages+=(gcc libc6-dev python3-dev)
    if [ "$1" = cuda12 ]; then extras+=,cuda12; else extras+=,cuda13; fi
    ;;
*)
    echo "usage: $0 cpu|cuda|cuda12" >&2
    exit 2
    ;;
esac

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "${packages[@]}"
apt-get clean
# Every copy of the image would share these host keys. Each job brings its own.
rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*

python3 -m venv /opt/dpar
constraints=$source/constraints.txt
if [ "$1" = cuda12 ]; then
    # The pinned torch needs CUDA 13, so the extra chooses the release. The other pins still hold.
    constraints=$(mktemp)
    trap 'rm "$constraints"' EXIT
    sed '/^torch==/d' "$source/constraints.txt" >"$constraints"
fi
pip=(/opt/dpar/bin/pip install --no-cache-dir --constraint "$constraints")
if [ "$1" = cpu ]; then
    # PyPI's torch brings gigabytes of CUDA. pip prefers this index's "+cpu" build of a release.
    PIP_EXTRA_INDEX_URL=${PIP_EXTRA_INDEX_URL-https://download.pytorch.org/whl/cpu} \
        "${pip[@]}" --no-deps torch
fi
"${pip[@]}" "${source}[$extras]"

useradd --create-home --uid 1000 --user-group dpar
install --directory --owner dpar --group dpar /mnt/dpar
install --mode 644 "$source"/docker/rootfs/etc/ssh/* /etc/ssh
install --mode 755 "$source"/docker/rootfs/usr/local/bin/* /usr/local/bin
