"""scikit-learn's bundled 8x8 digits."""

from typing import Unpack

from dpar import InputError
from dpar.readers.dataset import Part, Splits, assemble
from dpar.readers.labels import Labels
from dpar.readers.options import ImageOptions
from dpar.readers.source import ArraySource


def read_digits(**options: Unpack[ImageOptions]) -> Splits:
    """1,797 handwritten digits, a fifth of them held out by default."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise InputError(
            "The digits reader needs scikit-learn. Install dpar's `examples` extra, "
            "or run: pip install scikit-learn"
        ) from None
    digits = load_digits()
    if options.get("validation_fraction") is None:
        options["validation_fraction"] = 0.2
    source = ArraySource(digits.images.astype("uint8"), "digits", layout="NHW", divisor=16.0)
    labels = Labels(digits.target, lambda row: f"digits, sample {row}")
    return assemble("digits", Part("digits", source, labels), None, options)
