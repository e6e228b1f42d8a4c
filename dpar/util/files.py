"""Writing files that must survive a crash."""

import errno
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor

TENSORS_METADATA = {"format": "pt"}


def save_tensors(tensors: Mapping[str, Tensor], path: Path, **metadata: str) -> None:
    """Write a safetensors file with the usual permissions, or raise OSError.

    A tensor is copied first only if it is on a GPU, is not contiguous, or overlaps another.
    """
    dense = _dense(tensors)
    path.touch()
    mode = path.stat().st_mode  # safetensors makes a private file, whatever the umask.
    path.unlink()  # ext4 makes a rename over a file wait for the disk.
    try:
        save_file(dense, path, metadata=TENSORS_METADATA | metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    with suppress(OSError):  # On SMB shares, for one, the mount decides the permissions.
        path.chmod(mode)


def tensors_as_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """What `save_tensors` would write."""
    return save(_dense(tensors), metadata=TENSORS_METADATA)


def way_to_write(reason: str) -> str:
    """How a sentence on what to do begins, given the text of an error from writing."""
    if any(os.strerror(code) in reason for code in (errno.ENOSPC, errno.EDQUOT)):
        return "Free some space"
    return "Fix that or use another folder"


def start_sync(path: Path) -> None:
    """Have the disk begin on a file that will not be read soon, and return without waiting."""
    with suppress(OSError), path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync(path: Path) -> None:
    """Return once a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder. Their servers do it at each change.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def _dense(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    dense = {
        name: each.detach().cpu().resolve_conj().resolve_neg().contiguous()
        for name, each in tensors.items()
    }
    end = 0
    for name, each in sorted(dense.items(), key=lambda item: item[1].data_ptr()):
        if each.data_ptr() < end or not each.numel():
            dense[name] = each.clone()
        else:
            end = each.data_ptr() + each.nbytes
    return dense
