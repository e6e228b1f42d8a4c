"""The walk over the containers that batches and a model's outputs come in."""

import pickle
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch.fx.immutable_collections import immutable_dict

from dpar.util.batches import map_batch, map_output, tensors_in


class Checked(namedtuple("Checked", "x")):
    def __new__(cls, x):
        return super().__new__(cls, x.clamp(max=1))


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    absent: None = None


class WithoutUpdate(OrderedDict):
    def update(self, *_):
        raise NotImplementedError


class Wrapping(MutableMapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def values(batch):
    return [each.item() for each in tensors_in(batch)]


@pytest.mark.parametrize("kind", [Checked, Record, WithoutUpdate, Wrapping, UserDict, defaultdict])
def test_a_container_keeps_its_type_and_the_original_its_values(kind):
    batch = kind(x=torch.ones(()))
    result = map_batch(lambda tensor: tensor + 1, batch)
    assert (type(result), values(result), values(batch), values(batch)) == (kind, [2], [1], [1])


@pytest.mark.parametrize("kind", [MappingProxyType, immutable_dict])
def test_a_read_only_mapping_becomes_a_dict(kind):
    assert map_batch(torch.neg, kind({"x": torch.ones(())})) == {"x": -1}


def test_an_output_is_followed_into_any_object_and_keeps_its_graph():
    weight = torch.ones(2, requires_grad=True)
    output = SimpleNamespace(inner=[SimpleNamespace(scores=3 * weight)])
    output.itself = output
    map_output(lambda tensor: tensor[:1], output).itself.inner[0].scores.sum().backward()
    assert weight.grad.tolist() == [3, 0]
    assert len(output.inner[0].scores) == 2


@pytest.mark.integration
def test_hugging_faces_outputs_and_encodings():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, use_cache=True)
    batch = transformers.BatchEncoding({"input_ids": torch.zeros(3, 2, dtype=torch.long)})
    batch = map_batch(lambda tensor: tensor[:2], batch)
    output = transformers.GPT2LMHeadModel(config)(batch.input_ids)
    assert tensors_in(output) == [output.logits]

    first = pickle.loads(pickle.dumps(map_output(lambda tensor: tensor[:1].detach(), output)))
    assert type(first) is type(output) and first.loss is None and list(first) == list(output)
    assert torch.equal(first.logits, output.logits[:1]) and first["logits"] is first.logits
    assert [len(each[1].layers[0].keys) for each in (first, output)] == [1, 2]
