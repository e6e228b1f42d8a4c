"""One reader per file format. Each returns `(train, validation or None)`; see docs/data.md."""

from collections.abc import Callable

from dpar.readers.cifar import read_cifar
from dpar.readers.csv import read_csv
from dpar.readers.dataset import Splits
from dpar.readers.digits import read_digits
from dpar.readers.idx import read_idx
from dpar.readers.image_folder import read_image_folder
from dpar.readers.image_list import read_image_list
from dpar.readers.image_zip import read_image_zip
from dpar.readers.inputs import read_inputs
from dpar.readers.npy import read_npy
from dpar.readers.npz import read_npz
from dpar.readers.svhn import read_svhn

READERS: dict[str, Callable[..., Splits]] = {
    "digits": read_digits,
    "idx": read_idx,
    "cifar": read_cifar,
    "svhn": read_svhn,
    "npy": read_npy,
    "npz": read_npz,
    "csv": read_csv,
    "image_folder": read_image_folder,
    "image_list": read_image_list,
    "image_zip": read_image_zip,
}

__all__ = ["READERS", "read_inputs"]
