"""The models that are timed, each with one rank's batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.models import Gpt2, MixedPrecision, ResNet50
from dpar.train.convolutional import residual_network


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    decay_groups: bool = False
    classes: int = 10
    predicts_tokens: bool = False  # The input is ids of the classes, each labelled with the next.

    def batch(self, rank: int, device: str) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(rank)
        if self.predicts_tokens:
            sequences, length = self.input_shape
            ids = torch.randint(self.classes, (sequences, length + 1), generator=generator)
            x, y = ids[:, :-1].contiguous(), ids[:, 1:].flatten()
        else:
            x = torch.randn(self.input_shape, generator=generator)
            y = torch.randint(self.classes, (len(x),), generator=generator)
        return x.to(device), y.to(device)

    def fresh_model(self, device: str) -> nn.Module:
        torch.manual_seed(0)
        with torch.device(device):  # A CPU would take seconds to initialise each copy of GPT-2.
            return self.model()

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """With `decay_groups`, the usual two: biases and norms' scales have no weight decay."""
        parameters = list(model.parameters())
        if not self.decay_groups:
            return [{"params": parameters}]
        return [
            {"params": [each for each in parameters if each.ndim > 1]},
            {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
        ]


def mlp(width: int, layers: int) -> nn.Module:
    hidden = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())]
    for layer in hidden:
        if isinstance(layer, nn.Linear):  # With the default, gradients vanish below fp16's range.
            nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*hidden, nn.Linear(width, 10))


class Transformer(nn.Module):
    def __init__(self, width: int = 384, layers: int = 6) -> None:
        super().__init__()
        block = [
            nn.TransformerEncoderLayer(width, 6, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        ]
        self.blocks, self.head = nn.Sequential(*block), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(x).mean(1))


class TinyTensors(nn.Module):
    def __init__(self, tensors: int = 400, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(tensors // 2))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.add(x, layer(x), alpha=0.02)
        return x


def small_resnet() -> nn.Sequential:
    """Like all the built-in image models, it works with the channels last in memory."""
    return residual_network(3, 10, blocks=3, width=16)


CPU_WORKLOADS = {
    "mlp": Workload(lambda: mlp(1024, 10), (16, 1024)),
    "transformer": Workload(Transformer, (2, 64, 384)),
    "resnet": Workload(lambda: residual_network(3, 10, blocks=3, width=64), (8, 3, 32, 32)),
    "tiny tensors": Workload(TinyTensors, (16, 32)),
    "small resnet": Workload(small_resnet, (32, 3, 32, 32)),
    "small resnet, NCHW": Workload(lambda: nn.Sequential(*small_resnet()), (32, 3, 32, 32)),
}
# At the batch size and precision that they are usually trained with on one GPU.
FULL_SIZE = {
    "resnet-50": Workload(lambda: MixedPrecision(ResNet50()), (128, 3, 224, 224), classes=1000),
    "gpt-2": Workload(
        lambda: MixedPrecision(Gpt2()),
        (12, Gpt2.CONTEXT),
        classes=Gpt2.VOCABULARY,
        predicts_tokens=True,
    ),
}
# Enough gradients to fill several of a GPU's buckets.
LARGE = "large mlp"
WORKLOADS = {**CPU_WORKLOADS, LARGE: Workload(lambda: mlp(2048, 6), (64, 2048)), **FULL_SIZE}
