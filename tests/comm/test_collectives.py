import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch

from dpar import MismatchError
from tests.support.suite import Suite

suite = Suite(__file__)

ORACLES = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}
DTYPES = ["float16", "bfloat16", "float32", "float64", "uint8", "int32", "int64"]
# Around the sizes at which the back ends change method or start a new piece.
LENGTHS = [0, 1, 7, 4097, 131072, 131073, 300001]


def everyones(comm, shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products every dtype holds exactly."""
    generator = torch.Generator().manual_seed(1)
    return torch.randint(0, 4, (comm.size, *shape), generator=generator).to(comm.device, dtype)


@suite.case(each=DTYPES)
def allreduce_combines_in_place(comm, name):
    for op, oracle in ORACLES.items():
        rows = everyones(comm, [5, 3], getattr(torch, name))
        mine = rows[comm.rank].clone()
        assert comm.allreduce(mine, op) is mine
        assert torch.equal(mine.double(), oracle(rows.double(), 0))


@suite.case(each=DTYPES[:4])
def max_and_min_keep_nan(comm, name):
    for op in ("max", "min"):
        for length in (6, 40_000):
            rows = everyones(comm, [comm.size, length], getattr(torch, name))
            rows[:, :, -2:] = torch.tensor([torch.inf, -torch.inf])
            for rank in range(comm.size):
                rows[rank, -1 - rank, rank] = torch.nan
            expected, mine = ORACLES[op](rows, 0), rows[comm.rank]
            assert expected.isnan().sum() == comm.size
            results = comm.reduce_scatter(mine, op)[0], comm.allreduce(mine, op)
            wanted = expected[comm.rank], expected
            torch.testing.assert_close(results, wanted, rtol=0, atol=0, equal_nan=True)


@suite.case
def every_collective_at_every_length(comm):
    for length in LENGTHS:
        rows = everyones(comm, [length])
        assert torch.equal(comm.allreduce(rows[comm.rank].clone()), rows.sum(0))
        assert torch.equal(comm.broadcast(rows[comm.rank].clone(), comm.size - 1), rows[-1])
        assert torch.equal(comm.allgather(rows[comm.rank]), rows)
        blocks = everyones(comm, [comm.size * 2, length // 2])
        expected = blocks.sum(0)[2 * comm.rank : 2 * comm.rank + 2]
        assert torch.equal(comm.reduce_scatter(blocks[comm.rank]), expected)


@suite.case(only=["mpi", "two hosts"], gpu=False)
def mpi_messages_are_cut_into_pieces(comm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dpar.comm.backends.mpi.PIECE_BYTES", 100_000)
        every_collective_at_every_length(comm)
        rows = everyones(comm, [120_001], torch.bfloat16)
        assert torch.equal(comm.allreduce(rows[comm.rank].clone()), rows.sum(0))


@suite.case
def results_are_bit_identical_on_all_ranks(comm):
    torch.manual_seed(comm.rank)
    for dtype in (torch.float16, torch.float32, torch.float64):
        for length in (100, 200_001):
            values = (torch.randn(length) * 10 ** torch.randn(length)).to(comm.device, dtype)
            rows = comm.allgather(comm.allreduce(values).view(torch.uint8))
            assert (rows == rows[0]).all()


@suite.case
def numpy_arrays_of_any_kind(comm):
    total = comm.size * (comm.size + 1) // 2
    for dtype in (np.int8, np.int16, np.float16, np.complex64, np.float64):
        assert comm.allreduce(np.full((2, 2), comm.rank + 1, dtype)).tolist() == [[total] * 2] * 2
    assert comm.allreduce(np.array(comm.rank + 1.0)) == total
    assert comm.allreduce(np.array([comm.rank == 0, False])).tolist() == [True, False]
    assert np.isnan(comm.allreduce(np.array([np.nan if comm.rank == 0 else 1.0]), "max")).all()
    assert comm.allgather(np.array(comm.rank)).tolist() == list(range(comm.size))


@suite.case
def views_change_only_their_own_elements(comm):
    for base in (np.ones((4, 6)), torch.ones(4, 6, device=comm.device)):
        comm.allreduce(base[:, ::2].T)
        assert base[0].tolist() == [comm.size, 1] * 3
    parameter = torch.nn.Parameter(torch.full((2, 3), float(comm.rank), device=comm.device).T)
    assert not comm.broadcast(parameter).any()
    conjugate = torch.tensor([1 + 2j], device=comm.device).conj()
    assert comm.allreduce(conjugate).item() == comm.size * (1 - 2j)


@suite.case
def mean_gradients_averages_mixed_arrays(comm):
    shapes = [(3, 5), (0,), (), (140_000,), (7,), (2, 2)]
    names = ["float16", "float32", "bfloat16", "float32", "float64", "complex64"]
    for _ in range(2):
        rows = [everyones(comm, s, getattr(torch, n)) for s, n in zip(shapes, names, strict=True)]
        arrays = [each[comm.rank].clone() for each in rows]
        arrays[0] = arrays[0].T.contiguous().T
        on_host = np.full(3, float(comm.rank))
        comm.mean_gradients([*arrays, on_host])
        for array, each in zip(arrays, rows, strict=True):
            wide = torch.complex128 if each.is_complex() else torch.float64
            torch.testing.assert_close(array, each.to(wide).mean(0).to(each.dtype))
        np.testing.assert_allclose(on_host, (comm.size - 1) / 2)
    comm.mean_gradients([])


@suite.case(each=["float16", "bfloat16"])
def extreme_half_gradients_survive_the_mean(comm, name):
    limits = torch.finfo(getattr(torch, name))
    extremes = [limits.max, -limits.max, limits.smallest_normal * limits.eps]
    extremes *= 1000  # Long enough for the vector code too.
    values = torch.tensor(extremes, dtype=getattr(torch, name), device=comm.device)
    comm.mean_gradients([values])
    assert values.tolist() == extremes


@suite.case
def objects_travel(comm):
    assert comm.broadcast_object({"from": comm.rank}, comm.size - 1) == {"from": comm.size - 1}
    expected = ["x" * 300_000 * rank for rank in range(comm.size)]
    assert comm.allgather_object(expected[comm.rank]) == expected


@suite.case
def split_groups_by_color_and_orders_by_key(comm):
    part = comm.split(comm.rank % 2, key=-comm.rank)
    members = list(range(comm.rank % 2, comm.size, 2))[::-1]
    assert (part.size, part.rank) == (len(members), members.index(comm.rank))
    assert part.allgather(torch.tensor(comm.rank, device=comm.device)).tolist() == members


@suite.case
def results_go_into_a_given_array(comm):
    rows = everyones(comm, [comm.size, 2])
    strided = rows.new_zeros(2, comm.size, comm.size).permute(1, 2, 0)
    for out in (torch.zeros_like(rows), strided):
        assert comm.allgather(rows[comm.rank], out=out) is out and torch.equal(out, rows)
    mine = rows.new_zeros(2)
    assert comm.reduce_scatter(rows[comm.rank], out=mine) is mine
    assert torch.equal(mine, rows.sum(0)[comm.rank])
    with pytest.raises(ValueError, match="does not fit the output"):
        comm.allgather(mine, out=rows.new_zeros(2 * comm.size + 1))


@suite.case(ranks=[2, 3, 4])
def a_subgroup_is_made_by_its_members_alone(comm):
    members = list(range(comm.size))[:0:-1]
    if comm.rank in members:
        with comm.subgroup(members) as part:
            assert (part.device, part.backend) == (comm.device, comm.backend)
            assert part.allgather(torch.tensor(comm.rank, device=comm.device)).tolist() == members


@suite.case
def all_to_all_moves_parts_of_any_size(comm):
    def part(sender, receiver):
        length = [0, 5, 70000][(sender + 2 * receiver) % 3]
        return torch.arange(length, device=comm.device) + 10 * sender + receiver

    peers = range(comm.size)
    incoming = [torch.zeros_like(part(peer, comm.rank)) for peer in peers]
    comm.all_to_all([part(comm.rank, peer) for peer in peers], incoming)
    assert all(torch.equal(incoming[peer], part(peer, comm.rank)) for peer in peers)

    ones = [torch.ones(1, device=comm.device) for _ in peers]
    rooms = [ones[0].new_zeros(1 + (comm.rank == 0 and peer == comm.size - 1)) for peer in peers]
    with pytest.raises(MismatchError, match="sends 1 of float32 to rank 0, which expects 2 of"):
        comm.all_to_all(ones, rooms)


@suite.case(ranks=[2, 3, 4])
def messages_are_matched_by_rank_and_tag(comm):
    rows = everyones(comm, [400, 300])
    following, preceding = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    first, second = rows.new_zeros(400, 300), rows.new_zeros(400, 300).T
    receives = [comm.recv(second, preceding, tag=7), comm.recv(first)]
    assert not any(each.done() for each in receives)
    comm.barrier()
    comm.send(rows[comm.rank], following).wait()
    comm.send(rows[comm.rank].T, following, tag=7).wait()
    assert [each.wait() for each in receives] == [preceding] * 2
    assert torch.equal(first, rows[preceding]) and torch.equal(second, first.T)


@suite.case(ranks=[2], gpu=False)
def a_message_moves_while_its_receiver_is_in_a_collective(comm):
    array = np.full(1 << 20, float(comm.rank))
    transfer = comm.recv(array, 1) if comm.rank == 0 else comm.send(array, 0)
    if comm.rank == 1:
        transfer.wait()
    comm.barrier()
    transfer.wait()
    assert (array == 1).all()


@suite.case(ranks=[2], gpu=False, each=[(3, "sent 24"), (5, "sent more"), (10**5, "sent more")])
def a_message_of_the_wrong_size_is_refused(comm, case):
    length, text = case
    if comm.rank == 1:
        comm.send(np.ones(length), 0).wait()
    else:
        with pytest.raises(MismatchError, match=f"expects 32 bytes, but rank 1 {text}"):
            comm.recv(np.ones(4), 1).wait()


@suite.case(ranks=[2], only=["shm"], gpu=False)
def a_long_message_is_described_in_blocks(comm):
    array = np.arange(1001) * comm.rank
    with mock.patch("dpar.comm.messages._BLOCK_BYTES", 3000):
        (comm.send(array, 0) if comm.rank else comm.recv(array, 1)).wait()
    assert (array == np.arange(1001)).all()


@suite.case(only=["two hosts"], gpu=False)
def local_ranks_count_within_a_host(comm):
    assert comm.allgather_object((comm.local_rank, comm.local_size)) == [(0, 2), (1, 2), (0, 1)]


DISAGREEMENTS = {
    "collective": (
        lambda comm, odd: comm.barrier() if odd else comm.allreduce(np.ones(1)),
        "barrier",
    ),
    "shape": (lambda comm, odd: comm.allreduce(np.ones((2, 3) if odd else (3, 2))), r"\[2, 3\]"),
    "dtype": (lambda comm, odd: comm.allreduce(np.ones(2, "i8" if odd else "f8")), "int64"),
    "op": (lambda comm, odd: comm.allreduce(np.ones(2), "max" if odd else "sum"), "max"),
    "root": (lambda comm, odd: comm.broadcast(np.ones(2), int(odd)), "from rank 1"),
    "list": (lambda comm, odd: comm.mean_gradients([np.ones(2), np.ones(3 + odd)]), r"\[4\]"),
}


@suite.case(ranks=[2, 3, 4], each=DISAGREEMENTS)
def a_disagreement_shows_both_sides(comm, kind):
    call, odd_side = DISAGREEMENTS[kind]
    with pytest.raises(MismatchError, match=rf"rank 0 on .*: .*\n  rank 1 on [^,]*: .*{odd_side}"):
        call(comm, comm.rank == 1)
    assert comm.allreduce(np.ones(1)) == comm.size


@suite.case(ranks=[2])
def misuse_is_named(comm):
    read_only = np.broadcast_to(1.0, 3)
    for call, text in [
        (lambda: comm.allreduce([1.0]), "not list"),
        (lambda: comm.allreduce(read_only), "read-only"),
        (lambda: comm.allreduce(np.array(["a"])), "dtype <U1"),
        (lambda: comm.allreduce(np.ones(1, ">f4")), "dtype >f4"),
        (lambda: comm.allreduce(np.ones(1), "avg"), "op must be"),
        (lambda: comm.allreduce(torch.eye(2).to_sparse()), "dense"),
        (lambda: comm.broadcast(np.ones(1), 2), "root must be"),
        (lambda: comm.reduce_scatter(np.ones(3)), "pad the first"),
        (lambda: comm.mean_gradients([np.ones(1, int)]), "not int64"),
        (lambda: comm.subgroup([1 - comm.rank]), "must hold rank"),
        (lambda: comm.subgroup([0, 1], device="cuda"), "cuda:0"),
        (lambda: comm.send(np.ones(1), 2), "to must be a rank"),
        (lambda: comm.recv(np.ones(1), 0, tag=-1), "tag must be"),
        (lambda: comm.all_to_all([np.ones(1)], [np.ones(1)]), "each of the 2 ranks"),
        (lambda: pickle.dumps(comm), "cannot be pickled"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            call()
    assert copy.deepcopy(comm) is comm


test_case, test_case_on_gpu = suite.tests()
