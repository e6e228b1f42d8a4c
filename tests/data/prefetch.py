"""Cases for reading a step ahead. They share the launch of test_loader.py."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import dpar
from dpar.train.streams import StreamLoader
from tests import simulated_gpu
from tests.support.augmented import Augmented
from tests.support.oracle import ONCE, Topic

topic = Topic()


def stream_of(comm, batches):
    """The train command's loader over the generator function `batches`."""
    return StreamLoader(batches(), batches, comm, 0, is_strict=True, must_differ=False)


def pairs(count=4):
    return (torch.tensor([2 * number, 2 * number + 1]) for number in range(count))


SOURCES = {
    "a data set": lambda comm: dpar.create_loader(range(8), comm, 2).steps(),
    "micro-batches": lambda comm: dpar.create_loader(range(8), comm, 2).steps(2),
    "a collate function, on request": lambda comm: dpar.create_loader(
        range(8), comm, 2, collate_fn=torch.tensor, prefetch=True
    ).steps(),
}


@topic.case(only=[], ranks=[1], each=SOURCES)
def the_next_step_travels_from_pinned_memory_with_no_wait_for(comm, source):
    steps = SOURCES[source](comm)
    if simulated_gpu.is_on():
        from tests.simulated_gpu import counts, device, streams

        main = streams.find(device.current(), 0)
        waits, seen = counts.current.host_synchronisations, []
        for number, step in enumerate(steps):
            uploads = list(device._pinned_copies)  # Those that the host has not waited for.
            sent = np.concatenate([each.before.view(np.int64) for each in uploads])
            assert sent.tolist() == list(range(min(2 * number + 4, 8)))
            assert all(each.point.stream is not main for each in uploads)
            # This step's work waits for its own copies, and not for the next step's.
            awaited = [main.comes_after(each.point.stream, each.point.position) for each in uploads]
            assert sum(awaited) == (number + 1) * len(step)
            seen.append(step)
        assert counts.current.host_synchronisations == waits
        steps = seen
    assert torch.cat([batch for step in steps for batch, _ in step]).tolist() == list(range(8))


@topic.case(**ONCE, each=["a data set", "micro-batches", "a stream"])
def an_error_and_the_position_wait_until_the_batch_is_asked_for_in(comm, source):
    class Broken(Augmented):
        def __getitem__(self, index):
            if index >= 10:
                raise OSError("a bad sample")
            return index

    if source == "a stream":
        loader = stream_of(comm, lambda: (torch.tensor([Broken(12)[i]]) for i in (0, 1, 10)))
    else:
        last = [8, 9, 10, 11] if source == "micro-batches" else [10] * 4
        loader = dpar.create_loader(Subset(Broken(12), [*range(8), *last]), comm, 4, prefetch=True)
    steps = loader.steps(2 if source == "micro-batches" else 1)
    for done in (1, 2):
        next(steps)
        assert loader.state_dict()["batches_done"] == done
    with pytest.raises(OSError, match="a bad sample"):
        next(steps)
    assert loader.state_dict()["batches_done"] == 2


@topic.case(only=[], ranks=[1], each=["pageable", "pinned", "GPU"])
def a_stream_may_refill_one_buffer_that_is(comm, kind):
    buffer = torch.zeros(2, dtype=torch.int64, device=comm.device if kind == "GPU" else "cpu")
    buffer = buffer.pin_memory() if kind == "pinned" else buffer
    loader = stream_of(comm, lambda: (buffer.copy_(pair) for pair in pairs()))
    used = [batch.clone() for [(batch, _)] in loader.steps()]
    assert torch.cat(used).tolist() == list(range(8))


@topic.case(only=[], ranks=[1])
def a_change_to_the_data_shows_in_the_next_batch(comm):
    class Curriculum(list):
        """Its reads are the user's code."""

    stored, own = [0] * 4, Curriculum([0] * 4)
    for data, options in [(own, {}), (stored, {"prefetch": False})]:
        for step, batch in enumerate(dpar.create_loader(data, comm, 1, **options)):
            assert batch.item() == step
            data[:] = [step + 1] * 4


@topic.case(only=[], ranks=[1])
def a_collate_function_may_refill_an_array_that_stays_on_the_host(comm):
    array = np.zeros(2, np.int64)

    def collate(samples):
        array[:] = samples
        return torch.tensor(samples), array

    for tensor, on_host in dpar.create_loader(range(6), comm, 2, collate_fn=collate):
        assert on_host.tolist() == tensor.tolist()


@topic.case(only=[], ranks=[1])
def a_stream_and_the_model_draw_from_the_gpus_generator_in_turn(comm):
    def draw():
        return torch.rand(1, device=comm.device).cpu()

    torch.cuda.manual_seed(0)
    expected = [draw().item() for _ in range(6)]
    torch.cuda.manual_seed(0)
    steps = stream_of(comm, lambda: (draw() for _ in range(3))).steps()
    assert [each.item() for [(batch, _)] in steps for each in (batch, draw())] == expected


@topic.case(**ONCE)
def streams_of_unequal_length_resume_with_the_same_draws(comm):
    def loader():
        return stream_of(comm, lambda: (torch.rand(1).expand(2) for _ in range(2 + 2 * comm.rank)))

    def real(steps):
        return [batch.tolist() for [(batch, samples)] in steps if samples]

    whole, stopped, resumed = real(loader().steps()), loader(), loader()
    before = torch.get_rng_state()
    first = real([next(stopped.steps())])
    assert torch.equal(torch.get_rng_state(), before)
    resumed.load_state_dict(stopped.state_dict())
    assert first + real(resumed.steps()) == whole
    assert len(whole) == 2 + 2 * comm.rank
