"""The model, the data and the loss that config.yaml names."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_outputs import CausalLMOutput

from dpar.errors import InputError

PADDING = -100


def model(name_or_path: str) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(name_or_path, use_safetensors=True, use_cache=False)


class Passages(Dataset[list[int]]):
    def __init__(self, passages: list[list[int]]) -> None:
        self.passages = passages

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, index: int) -> list[int]:
        return self.passages[index]

    @staticmethod
    def collate_fn(passages: list[list[int]]) -> dict[str, Tensor]:
        rows = [torch.tensor(passage) for passage in passages]
        tokens = pad_sequence(rows, batch_first=True, padding_value=PADDING)
        inputs, following = tokens[:, :-1], tokens[:, 1:]
        return {
            "input_ids": inputs.clamp(min=0),
            "attention_mask": (inputs != PADDING).long(),
            "labels": following,
        }


def data(path: Path, name_or_path: str, max_tokens: int) -> tuple[Passages, Passages]:
    """The file's paragraphs, cut to `max_tokens`. The last tenth is held out."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} ({error}). Set data.path to UTF-8 text.") from None
    tokenizer = AutoTokenizer.from_pretrained(name_or_path)
    passages = []
    for paragraph in re.split(r"\n\s*\n", text):
        tokens = tokenizer(" ".join(paragraph.split()), verbose=False)["input_ids"]
        starts = range(0, len(tokens) - 1, max_tokens)
        passages += [tokens[start : start + max_tokens + 1] for start in starts]
    if len(passages) < 10:
        raise InputError(f"{path} has {len(passages)} passages. Give a text with 10 or more.")
    held_out = len(passages) // 10
    return Passages(passages[:-held_out]), Passages(passages[-held_out:])


def token_loss(output: CausalLMOutput, target: Tensor) -> tuple[Tensor, Tensor]:
    """With a count of tokens, each weighs the same, however the passages fall to the ranks."""
    assert output.logits is not None
    scores = output.logits.flatten(0, 1).float()
    total = F.cross_entropy(scores, target.flatten(), ignore_index=PADDING, reduction="sum")
    return total, (target != PADDING).sum()
