"""What the .npy and .npz readers share."""

import re
from collections.abc import Callable
from tokenize import TokenError

import numpy as np

from dpar import InputError
from dpar.readers.dataset import Part
from dpar.readers.files import reading
from dpar.readers.labels import Labels
from dpar.readers.options import Classes
from dpar.readers.source import ArraySource, Layout
from dpar.readers.written_labels import written_labels

_CHANNEL_COUNTS = (1, 3, 4)


def load_checked(load: Callable[[], np.ndarray], origin: object) -> np.ndarray:
    """Call `load`, one of NumPy's readers, and name `origin` if it fails or gives no samples."""
    # NumPy raises all of these for a damaged header.
    with reading(origin, ValueError, SyntaxError, TypeError, TokenError, OverflowError):
        try:
            array = load()
        except ValueError as error:
            if not re.search("Python objects|Object arrays", str(error)):
                raise
            raise InputError(
                f"{origin} holds Python objects, and loading those can run code. Save it with a "
                "plain type: array.astype('float32'), or array.astype(str) for text labels."
            ) from None
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{origin} holds no samples (shape {array.shape}). Save it again.")
    return array


def array_part(
    load: Callable[[], np.ndarray],
    origin: str,
    labels: np.ndarray,
    labels_origin: str,
    layout: Layout | None,
    classes: Classes,
) -> Part:
    """The inputs that `load` returns, with their labels. The origins name both in errors."""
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
