"""What config.yaml names: a model, a stream, an optimizer and a callback. A token is a byte."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, TensorDataset

from dpar import InputError


class GPT(nn.Module):
    def __init__(self, context: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True, bias=False
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width, bias=False)
        for matrix in (each for each in self.parameters() if each.ndim > 1):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.places.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return (self.norm(x) @ self.tokens.weight.T).mT  # cross_entropy wants classes on dim 1.


class Windows(IterableDataset[tuple[Tensor, Tensor]]):
    """Random windows of the text, without end. Its state lets a run resume without a replay."""

    def __init__(self, text: Tensor, context: int) -> None:
        self.text, self.context, self.drawn = text, context, 0

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            start = random.Random(self.drawn).randrange(len(self.text) - self.context)
            window = self.text[start : start + self.context + 1].long()
            self.drawn += 1
            yield window[:-1], window[1:]

    def state_dict(self) -> dict[str, int]:
        return {"drawn": self.drawn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.drawn = state["drawn"]


def data(path: Path, context: int) -> tuple[Windows, TensorDataset]:
    """The last twentieth of the file is held out."""
    if not path.is_file() or path.stat().st_size < 20 * (context + 1):
        raise InputError(f"{path} is missing or too short. Set data.path to a longer text file.")
    text = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
    cut = len(text) - len(text) // 20
    held_out = text[cut:].long().unfold(0, context + 1, context)
    return Windows(text[:cut], context), TensorDataset(held_out[:, :-1], held_out[:, 1:])


def adamw(model: nn.Module, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    """Only matrices decay."""
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.99))


class Sample:
    """Prints some of the model's text after each evaluation."""

    def __init__(self, prompt: str, length: int) -> None:
        self.prompt, self.length = prompt, length

    @torch.no_grad()
    def on_evaluation(self, run: Any, metrics: dict[str, float]) -> None:
        if run.comm.rank == 0:
            text, context = bytearray(self.prompt.encode()), len(run.model.places.weight)
            for _ in range(self.length):
                scores = run.model(torch.tensor([list(text[-context:])], device=run.comm.device))
                text.append(int(torch.multinomial((scores[0, :, -1] / 0.8).softmax(0), 1)))
            print(f"step {run.step}: {text.decode(errors='replace')!r}")
