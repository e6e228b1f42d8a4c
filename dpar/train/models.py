"""The built-in models. They are made of torch's own layers, and accept an empty batch."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from dpar import InputError
from dpar.train.convolutional import conv, image_model, residual_network

Dropout = Annotated[float, Field(ge=0, lt=1)]
Shape = tuple[PositiveInt, ...]


def mlp(
    *,
    input_shape: Shape,
    outputs: PositiveInt,
    width: PositiveInt = 128,
    depth: NonNegativeInt = 2,
    batch_norm: bool = False,
    dropout: Dropout = 0.0,
) -> nn.Sequential:
    """`depth` hidden layers of `width` units on the flattened input."""
    layers: list[nn.Module] = [nn.Flatten() if input_shape else nn.Unflatten(0, (-1, 1))]
    features = math.prod(input_shape)
    for _ in range(depth):
        # Batch norm cancels a bias, whose gradient would then be rounding noise.
        layers.append(nn.Linear(features, width, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(width))
        # Dropout is there at 0 too, so that the names of the weights do not depend on it.
        layers += [nn.ReLU(), nn.Dropout(dropout)]
        features = width
    return nn.Sequential(*layers, nn.Linear(features, outputs))


def cnn(
    *,
    input_shape: Shape,
    outputs: PositiveInt,
    channels: tuple[PositiveInt, PositiveInt] = (32, 64),
    width: PositiveInt = 128,
    dropout: Dropout = 0.0,
) -> nn.Sequential:
    """Two blocks of convolution, pooling and batch norm, then two linear layers."""
    previous, rows, columns = _image_shape(input_shape, smallest=4)
    layers: list[nn.Module] = []
    for count in channels:
        # Pooling first leaves batch norm and ReLU a quarter of the work.
        layers += [conv(previous, count), nn.MaxPool2d(2), nn.BatchNorm2d(count), nn.ReLU()]
        previous, rows, columns = count, rows // 2, columns // 2
    return image_model(
        *layers,
        nn.Flatten(),
        nn.Linear(previous * rows * columns, width),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(width, outputs),
    )


def resnet(
    *, input_shape: Shape, outputs: PositiveInt, depth: PositiveInt = 20, width: PositiveInt = 16
) -> nn.Sequential:
    """The CIFAR ResNet: three stages of `width`, 2 x `width` and 4 x `width` channels."""
    blocks, remainder = divmod(depth - 2, 6)
    if blocks < 1 or remainder:
        raise InputError(f"depth must be 6n + 2 (8, 14, 20, 32, 56, ...), not {depth}.")
    channels, _, _ = _image_shape(input_shape, smallest=1)
    return residual_network(channels, outputs, blocks, width)


def _image_shape(shape: Sequence[int], smallest: int) -> tuple[int, int, int]:
    if len(shape) not in (2, 3) or min(shape[-2:]) < smallest:
        raise InputError(
            f"this model takes images of [channels, height, width], at least {smallest} pixels a "
            f"side, but the inputs have shape {list(shape)}. Use mlp for other inputs."
        )
    return (shape[0] if len(shape) == 3 else 1), shape[-2], shape[-1]


MODELS: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "cnn": cnn, "resnet": resnet}
