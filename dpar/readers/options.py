"""The config keys that several readers share."""

from typing import Literal, TypedDict

Task = Literal["classification", "regression"]
Classes = int | list[str | int] | None
Size = int | list[int] | None


class Options(TypedDict, total=False):
    """Accepted by every reader."""

    validation_fraction: float | None
    normalize: bool
    mean: float | list[float] | None
    std: float | list[float] | None


class ImageOptions(Options, total=False):
    """Accepted by every reader whose samples can be images."""

    resize: Size
    crop: Size
    crop_padding: int
    flip: bool
