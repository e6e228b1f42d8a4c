"""ResNet-50 and GPT-2 small, which train under bfloat16 autocast."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MixedPrecision(nn.Module):
    """Runs a model under autocast. The logits come out in float32, for the loss."""

    enabled = True

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.enabled):
            return self.inner(x).float()


@contextmanager
def in_float32() -> Iterator[None]:
    MixedPrecision.enabled = False
    try:
        yield
    finally:
        MixedPrecision.enabled = True


class ResNet50(nn.Sequential):
    """Version 1.5, in which the 3 x 3 convolutions have the stride."""

    def __init__(self) -> None:
        layers = [*_conv_and_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        inputs = 64
        for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
            for block in range(blocks):
                layers.append(_Bottleneck(inputs, width, stride if block == 0 else 1))
                inputs = 4 * width
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))

    def forward(self, input: Tensor) -> Tensor:
        # Only the activations, since ZeroRedundancyOptimizer makes the weights contiguous.
        return super().forward(input.contiguous(memory_format=torch.channels_last))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        last_conv, last_norm = _conv_and_norm(width, 4 * width, 1)
        nn.init.zeros_(last_norm.weight)  # As is usual, each block starts as its shortcut.
        self.branch = nn.Sequential(
            *_conv_and_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            *_conv_and_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
            last_conv,
            last_norm,
        )
        projection = _conv_and_norm(inputs, 4 * width, 1, stride) if inputs != 4 * width else ()
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def _conv_and_norm(
    inputs: int, outputs: int, size: int, stride: int = 1
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv, nn.BatchNorm2d(outputs)


class Gpt2(nn.Module):
    """Without dropout, as in pre-training. It returns a row of logits for each token."""

    VOCABULARY, CONTEXT = 50257, 1024

    def __init__(
        self, vocabulary: int = VOCABULARY, width: int = 768, layers: int = 12, heads: int = 12
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(self.CONTEXT, width)
        self.blocks = nn.Sequential(*(_DecoderBlock(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                is_residual = name.endswith("_out.weight")
                nn.init.normal_(parameter, std=0.02 / (2 * layers) ** 0.5 if is_residual else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return F.linear(self.norm(self.blocks(x)).flatten(0, 1), self.tokens.weight)


class _DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attention_in(self.attention_norm(x)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh"))
