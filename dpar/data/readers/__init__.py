"""One reader per file format. Each returns `(train, validation or None)`; see docs/data.md."""

from collections.abc import Callable

from dpar.data.readers.dataset import Splits
from dpar.data.readers.digits import read_digits
from dpar.data.readers.idx import read_idx

READERS: dict[str, Callable[..., Splits]] = {
    "digits": read_digits,
    "idx": read_idx,
}

__all__ = ["READERS"]
