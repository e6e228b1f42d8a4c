"""The parts of the built-in image models."""

import torch
from torch import Tensor, nn


def residual_network(channels: int, outputs: int, blocks: int, width: int) -> nn.Sequential:
    """Three stages of `blocks` residual blocks, for images with `channels` channels."""
    layers: list[nn.Module] = [conv(channels, width), nn.BatchNorm2d(width), nn.ReLU()]
    channels = width
    for stage in range(3):
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            layers.append(ResidualBlock(channels, channels * stride, stride))
            channels *= stride
    return image_model(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs))


class ResidualBlock(nn.Module):
    """Two convolutions added to their input. A `stride` of 2 halves the image's sides."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv(inputs, outputs, stride),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            conv(outputs, outputs),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    """A 3x3 convolution without a bias, since batch norm follows it."""
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def image_model(*layers: nn.Module) -> nn.Sequential:
    """The layers in sequence, for a batch of images with or without a channel dimension."""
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
