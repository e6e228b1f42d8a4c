"""What the loader's cases share."""

import io
import warnings
from contextlib import contextmanager

import torch
from torch.utils.data import TensorDataset

from dpar.checkpoint.encoding import Encoder, decode


def alone(comm):
    """A communicator of this rank only."""
    return comm.split(comm.rank)


def global_batches(comm, batches):
    """The first field of each batch, joined over the ranks."""
    ranks = comm.allgather_object([batch[0].tolist() for batch in batches])
    return [[sample for part in parts for sample in part] for parts in zip(*ranks, strict=True)]


def numbers(count):
    return TensorDataset(torch.arange(count))


def stored(state):
    """As it comes back from a checkpoint, and then from torch.save."""
    encoder, file = Encoder(), io.BytesIO()
    encoded = encoder.encode(state, "loader")
    torch.save(decode(encoded, lambda name: encoder.pieces[name].values), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def assert_resumes_everywhere(comm, make, epochs=3, look=False):
    """`make(comm)`, saved after each batch and epoch on `comm`, goes on alike on one rank."""
    loader, single = make(comm), alone(comm)
    batches, states = [], [(0, stored(loader.state_dict()))]
    for _ in range(epochs):
        for batch in loader:
            batches.append(batch)
            states.append((len(batches), stored(loader.state_dict())))
        states.append((len(batches), stored(loader.state_dict())))
    expected = global_batches(comm, batches)
    for done, state in states:
        resumed, rest = make(single), []
        if look:
            next(iter(resumed))
        resumed.load_state_dict(state)
        assert stored(resumed.state_dict()) == state
        while resumed.epoch < epochs:
            rest += [batch[0].tolist() for batch in resumed]
        assert rest == expected[done:], f"after {done} batches"
    single.close()
    return expected
