"""One reader per file format. Each returns `(train, validation or None)`; see docs/data.md."""

from collections.abc import Callable

from dpar.data.readers.cifar import read_cifar
from dpar.data.readers.csv import read_csv
from dpar.data.readers.dataset import Splits
from dpar.data.readers.digits import read_digits
from dpar.data.readers.idx import read_idx
from dpar.data.readers.image_folder import read_image_folder
from dpar.data.readers.image_list import read_image_list
from dpar.data.readers.image_zip import read_image_zip
from dpar.data.readers.inputs import read_inputs
from dpar.data.readers.npy import read_npy
from dpar.data.readers.npz import read_npz
from dpar.data.readers.svhn import read_svhn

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
