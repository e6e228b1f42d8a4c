"""What the .npy and .npz readers share."""

from collections.abc import Callable
from math import prod
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from dpar.errors import InputError
from dpar.readers.dataset import Part
from dpar.readers.files import reading
from dpar.readers.labels import Labels
from dpar.readers.options import Classes
from dpar.readers.source import ArraySource, Layout
from dpar.readers.written_labels import written_labels

_CHANNEL_COUNTS = (1, 3, 4)


def check_header(file: IO[bytes], origin: object, file_bytes: int) -> None:
    """Refuse what must not be loaded, before any memory is set aside for it."""
    with reading(origin, ValueError, SyntaxError, TypeError, TokenError):
        first = npy_format.read_magic(file) == (1, 0)
        read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
        shape, _, dtype = read(file)
    if dtype.hasobject:
        raise InputError(
            f"{origin} holds Python objects, and loading those can run code. Save it with a plain "
            "type: array.astype('float32'), or array.astype(str) for text labels."
        )
    if not shape or min(shape) < 1:
        raise InputError(f"{origin} holds no samples (shape {shape}). Save it again.")
    if file.tell() + prod(shape) * dtype.itemsize > file_bytes:
        raise InputError(
            f"{origin} is truncated: {file_bytes} bytes cannot hold {dtype} of shape {shape}. "
            "Download or save it again."
        )


def array_part(
    load: Callable[[], np.ndarray],
    origin: str,
    labels: np.ndarray,
    labels_origin: str,
    layout: Layout | None,
    classes: Classes,
) -> Part:
    inputs = load()
    source = ArraySource(inputs, origin, layout=layout or _find_layout(inputs, origin), reload=load)
    return Part(origin, source, _labels(labels, labels_origin, classes))


def _find_layout(array: np.ndarray, origin: str) -> Layout:
    pixels = array.dtype == np.uint8
    if array.ndim == 3 and pixels:
        return "NHW"
    if array.ndim != 4:
        return "raw"
    first, last = array.shape[1] in _CHANNEL_COUNTS, array.shape[3] in _CHANNEL_COUNTS
    if (first and not last) or (not pixels and (first or not last)):
        return "NCHW"
    if pixels and last and not first:
        return "NHWC"
    raise InputError(
        f"{origin} has shape {array.shape}, which leaves the channel axis in doubt. "
        "Set `layout` to NHWC (channels last) or NCHW (channels first)."
    )


def _labels(values: np.ndarray, origin: str, classes: Classes) -> Labels:
    def where(row: int) -> str:
        return f"{origin}, sample {row}"

    if values.dtype.kind in "biuf":
        return Labels(np.array(values), where)
    if values.dtype.kind not in "SU" or values.size != len(values):
        raise InputError(
            f"{origin} holds {values.dtype} values of shape {values.shape}. "
            "Save the labels as numbers, or as one string a sample."
        )
    with reading(origin, UnicodeError):
        texts = values.ravel().tolist()
        names = [text.decode() if isinstance(text, bytes) else text for text in texts]
    return written_labels(names, where, classes, ".")
