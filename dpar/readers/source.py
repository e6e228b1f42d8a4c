"""Where samples come from, before any preprocessing."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any, Literal, Protocol

import numpy as np

from dpar import InputError
from dpar.readers.fingerprints import array_content, evenly_spaced

Layout = Literal["NHW", "NHWC", "NCHW", "raw"]

_CHUNK_VALUES = 2**18
_SCAN_AT_START_BYTES = 2**30
# How much of a mapped file is hashed, if nothing else reads it at the start.
_HASHED_BLOCKS, _BLOCK_BYTES = 64, 2**18


class Source(Protocol):
    """Samples of one shape that can be taken by index: an array, or image files."""

    shape: tuple[int, ...]  # Of one sample; (channels, height, width) for an image.
    divisor: float  # The stored value of a white pixel, or 1 for anything but pixels.
    layout: Layout

    def __len__(self) -> int: ...

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The samples at `rows`, in their stored type."""

    def content(self, *, was_measured: bool = False) -> Iterator[Any]:
        """Buffers to hash: all the stored samples, or as much of them as is cheap to read."""


class ArraySource:
    """Samples along an array's first axis.

    With `reload`, a pickled copy leaves the array behind and reads it again when first used.
    """

    def __init__(
        self,
        array: np.ndarray,
        origin: str,
        *,
        layout: Layout = "raw",
        divisor: float | None = None,
        reload: Callable[[], np.ndarray] | None = None,
    ) -> None:
        if array.dtype.kind not in "biuf":
            raise InputError(f"{origin} holds {array.dtype} values. Save inputs as real numbers.")
        if array.ndim == 0 or array.size == 0:
            raise InputError(f"{origin} holds no samples (shape {array.shape}). Save it again.")
        if layout != "raw" and array.ndim != len(layout):
            raise InputError(
                f"{origin} has shape {array.shape}, but layout {layout} has {len(layout)} axes. "
                "Correct `layout`."
            )
        self.origin = origin
        self.layout = layout
        self.divisor = divisor or (255.0 if array.dtype == np.uint8 and layout != "raw" else 1.0)
        self._reload = reload
        self._array: np.ndarray | None = array
        self._length = len(array)
        self._is_mapped = isinstance(array.base, np.memmap)
        self.shape = self._arranged().shape[1:]
        # A large mapped file is checked as it is read, so that the job starts at once.
        self._unchecked = array.dtype.kind == "f"
        if self._unchecked and array.nbytes <= _SCAN_AT_START_BYTES:
            for rows in chunks(np.arange(len(array)), self.shape):
                self.take(rows)
            self._unchecked = False

    def __len__(self) -> int:
        return self._length

    def take(self, rows: np.ndarray) -> np.ndarray:
        samples = self._arranged()[rows]
        if self._unchecked:
            require_finite(samples, lambda i: f"{self.origin}, sample {rows[i]}")
        return samples

    def content(self, *, was_measured: bool = False) -> Iterator[np.ndarray]:
        array = self._arranged()
        was_read = (
            was_measured or array.dtype.kind == "f"
        ) and array.nbytes <= _SCAN_AT_START_BYTES
        if was_read or not self._is_mapped:
            yield from array_content(array)
            return
        values = array.ravel("K")  # A view, in the order of the file.
        step = _BLOCK_BYTES // values.itemsize
        starts = evenly_spaced(range(0, len(values), step), _HASHED_BLOCKS)
        for block in (*(values[start : start + step] for start in starts), values[-step:]):
            yield from array_content(block)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | ({"_array": None} if self._reload else {})

    def _arranged(self) -> np.ndarray:
        if self._array is None:
            assert self._reload is not None
            self._array = self._reload()
        if self.layout == "NHWC":
            return self._array.transpose(0, 3, 1, 2)
        if self.layout == "NHW" or self._array.ndim == 1:
            return self._array[:, None]
        return self._array


def chunks(rows: np.ndarray, sample_shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """`rows` in pieces small enough to stay in cache."""
    step = max(1, _CHUNK_VALUES // prod(sample_shape))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def require_finite(values: np.ndarray, where: Callable[[int], str]) -> None:
    """Refuse NaN and values beyond float32. `where` names a sample, given its index."""
    usable = np.abs(values) <= np.finfo(np.float32).max
    if not usable.all():
        position = tuple(int(i) for i in np.argwhere(~usable)[0])
        inside = f" at {list(position[1:])}" if values.ndim > 1 else ""
        raise InputError(
            f"{where(position[0])}: the value{inside} is {values[position]}, not a finite float32. "
            "Fill it in or remove the sample."
        )
