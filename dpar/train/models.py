"""The built-in models. They are made of torch's own layers, and accept an empty batch."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from dpar.errors import InputError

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
        layers += [_conv(previous, count), nn.MaxPool2d(2), nn.BatchNorm2d(count), nn.ReLU()]
        previous, rows, columns = count, rows // 2, columns // 2
    return _image_model(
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
    layers: list[nn.Module] = [_conv(channels, width), nn.BatchNorm2d(width), nn.ReLU()]
    channels = width
    for stage in range(3):
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            layers.append(ResidualBlock(channels, channels * stride, stride))
            channels *= stride
    return _image_model(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs)
    )


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _conv(inputs, outputs, stride),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            _conv(outputs, outputs),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def _image_shape(shape: Sequence[int], smallest: int) -> tuple[int, int, int]:
    if len(shape) not in (2, 3) or min(shape[-2:]) < smallest:
        raise InputError(
            f"this model takes images of [channels, height, width], at least {smallest} pixels a "
            f"side, but the inputs have shape {list(shape)}. Use mlp for other inputs."
        )
    return (shape[0] if len(shape) == 3 else 1), shape[-2], shape[-1]


def _image_model(*layers: nn.Module) -> nn.Sequential:
    model = nn.Sequential(*layers)
    model.register_forward_pre_hook(_to_channels_last)
    return model


def _to_channels_last(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    # Convolution and pooling are faster in this layout. Converting the input rather than the
    # weights keeps those contiguous, as safetensors wants them.
    (images,) = inputs
    if images.dim() == 3:
        images = images.unsqueeze(1)
    return images.to(memory_format=torch.channels_last)


MODELS: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "cnn": cnn, "resnet": resnet}
