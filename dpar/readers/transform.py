"""Preprocessing, the same for training, validation and prediction but for its randomness."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from dpar import InputError
from dpar.readers.files import MAX_IMAGE_PIXELS
from dpar.readers.options import ImageOptions, Size
from dpar.readers.source import ArraySource, Source, chunks

# Decoding every file of a large image set on every rank would delay each start.
_STATISTICS_IMAGES = 1000


@dataclass(frozen=True)
class Transform:
    """Scale, resize, pad and crop, flip, normalise. Every field is plain JSON."""

    divisor: float = 1.0
    resize: list[int] | None = None
    crop: list[int] | None = None
    crop_padding: int = 0
    flip: bool = False
    mean: list[float] | None = None
    std: list[float] | None = None

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Transform":
        return cls(**{field.name: description[field.name] for field in fields(cls)})

    def output_shape(self, shape: tuple[int, ...]) -> list[int]:
        size = self.crop or self.resize
        return [shape[0], *size] if size else list(shape)

    def __call__(self, samples: np.ndarray, *, augment: bool = False) -> torch.Tensor:
        """Transform a batch. With `augment`, its samples share one crop and flip."""
        # Wide types stay wide until they are centred, so large values keep their differences.
        narrow = self.divisor != 1 or np.can_cast(samples.dtype, np.float32)
        x: np.ndarray = samples.astype(np.float32 if narrow else np.float64, order="C")
        if self.divisor != 1:
            x /= self.divisor
        if self.resize and list(x.shape[2:]) != self.resize:
            x = F.interpolate(
                torch.from_numpy(x), self.resize, mode="bilinear", antialias=True
            ).numpy()
        if self.crop:
            x = _crop(x, self.crop, self.crop_padding, augment)
        if augment and self.flip and torch.randint(2, (), device="cpu"):
            x = x[..., ::-1].copy()
        if self.mean is not None:
            shape = (-1, 1, 1) if x.ndim == 4 else (-1,)
            x -= np.array(self.mean, x.dtype).reshape(shape)
            x /= np.array(self.std, x.dtype).reshape(shape)
        return torch.from_numpy(np.ascontiguousarray(x, dtype=np.float32))


def plan_transform(source: Source, rows: np.ndarray, options: ImageOptions) -> Transform:
    """Check the options against the samples. `rows` are the training part."""
    transform = _geometry(source, options)
    mean, std = options.get("mean"), options.get("std")
    if mean is None and std is None:
        if not options.get("normalize"):
            return transform
        mean, std = _statistics(source, rows, transform.divisor)
    if mean is None or std is None:
        raise InputError("`mean` and `std` go together. Give both, or only `normalize: true`.")
    if options.get("normalize") is False:
        raise InputError(
            "`normalize: false` contradicts `mean` and `std`. Remove one or the other."
        )
    mean, std = _per_channel("mean", mean, source), _per_channel("std", std, source)
    if min(std) <= 0:
        raise InputError(f"`std` holds {min(std)}. Give values above 0.")
    return replace(transform, mean=mean, std=std)


def height_and_width(key: str, size: Size) -> list[int] | None:
    """A size option as [height, width]. `key` names the option in errors."""
    if size is None:
        return None
    pair = [size, size] if isinstance(size, int) else list(size)
    if len(pair) != 2 or min(pair) < 1 or pair[0] * pair[1] > MAX_IMAGE_PIXELS:
        raise InputError(
            f"`{key}` is {size}. Give a side or [height, width], from 1 to "
            f"{MAX_IMAGE_PIXELS:,} pixels in all."
        )
    return pair


def _geometry(source: Source, options: ImageOptions) -> Transform:
    resize = height_and_width("resize", options.get("resize"))
    crop = height_and_width("crop", options.get("crop"))
    padding, flip = options.get("crop_padding", 0), options.get("flip", False)
    if not (resize or crop or padding or flip):
        return Transform(source.divisor)
    if len(source.shape) != 3:
        raise InputError(
            f"`resize`, `crop`, `crop_padding` and `flip` need images, but the samples have shape "
            f"{list(source.shape)}. Remove these options, or set `layout`."
        )
    size = resize or list(source.shape[1:])
    if not 0 <= padding <= max(size):
        raise InputError(f"`crop_padding` is {padding}. Give 0 to {max(size)} pixels.")
    if crop and any(side > full + 2 * padding for side, full in zip(crop, size, strict=True)):
        raise InputError(
            f"`crop` is {crop}, larger than the {size} images with {padding} pixels of padding. "
            "Lower it, or raise `resize` or `crop_padding`."
        )
    return Transform(source.divisor, resize, crop or (size if padding else None), padding, flip)


def _crop(x: np.ndarray, size: list[int], padding: int, random: bool) -> np.ndarray:
    if padding:
        x = F.pad(torch.from_numpy(x), [padding] * 4).numpy()
    top, left = (
        int(torch.randint(slack + 1, (), device="cpu")) if random else slack // 2
        for slack in (x.shape[2] - size[0], x.shape[3] - size[1])
    )
    return x[..., top : top + size[0], left : left + size[1]]


def _channels(source: Source) -> int:
    return source.shape[0] if len(source.shape) == 3 else source.shape[-1]


def _per_channel(key: str, value: float | list[float], source: Source) -> list[float]:
    channels = _channels(source)
    values = np.atleast_1d(np.array(value, dtype=np.float64))
    if len(values) not in (1, channels) or not np.isfinite(values).all():
        unit = "channel" if len(source.shape) == 3 else "feature"
        raise InputError(
            f"`{key}` is {value}. Give one finite number, or {channels}: one a {unit}."
        )
    return np.broadcast_to(values, channels).tolist()


def _statistics(
    source: Source, rows: np.ndarray, divisor: float
) -> tuple[list[float], list[float]]:
    """NumPy's sums, unlike torch's, do not vary with a rank's number of threads."""
    if not isinstance(source, ArraySource):
        rows = rows[:: -(-len(rows) // _STATISTICS_IMAGES)]
    channels = _channels(source)
    count, mean, squares = 0, np.zeros(channels), np.zeros(channels)
    for piece in chunks(rows, source.shape):
        samples = np.moveaxis(source.take(piece), 1 if len(source.shape) == 3 else -1, 0)
        x = samples.astype(np.float64, order="C").reshape(channels, -1)
        piece_mean, piece_count = x.mean(axis=1), x.shape[1]
        x -= piece_mean[:, None]
        shift, share = piece_mean - mean, piece_count / (count + piece_count)
        squares += np.square(x, out=x).sum(axis=1) + shift**2 * count * share
        mean += shift * share
        count += piece_count
    std = np.sqrt(squares / count)
    # A constant feature is only centred: its deviation is rounding error.
    std = np.where(std > 1e-14 * np.abs(mean), std / divisor, 1.0)
    return (mean / divisor).tolist(), std.tolist()
