"""Programs that break one rule of CUDA graphs each. test_rules.py runs them."""

from contextlib import nullcontext

import pytest
import torch

from tests.simulated_gpu.device_cases import no_violation_is_left, reported, settled  # noqa: F401


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


def test_a_replay_uses_the_captured_addresses_and_scalars_and_no_python():
    values, factors = {"x": settled(2)}, [2, 5]
    first = values["x"]
    graph, y = captured(lambda: values["x"].add_(1) * factors.pop())
    assert first.tolist() == [1, 1]
    values["x"] = settled(2)
    graph.replay()
    graph.replay()
    assert (y.tolist(), values["x"].tolist(), factors) == ([15, 15], [1, 1], [2])


def test_a_replay_draws_what_eager_calls_would():
    graph, drawn = captured(lambda: torch.rand(3, device="cuda"))
    torch.cuda.manual_seed(1)
    eager = [torch.rand(3, device="cuda").tolist() for _ in range(2)]
    torch.cuda.manual_seed(1)
    assert [graph.replay() or drawn.tolist() for _ in range(2)] == eager
    assert eager[0] != eager[1]


@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_replay_is_checked_for_races_between_its_streams(is_ordered):
    x, side = settled(2), torch.cuda.Stream()

    def step():
        side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
        if is_ordered:
            main.wait_stream(side)
        x.mul_(3)
        main.wait_stream(side)

    graph, _ = captured(step)
    with nullcontext() if is_ordered else reported("a race"):
        graph.replay()
        assert x.tolist() == [6, 6]


def test_a_replay_is_checked_for_races_with_other_work():
    x = settled(2)
    graph, _ = captured(lambda: x.add_(1))
    graph.replay()
    with torch.cuda.stream(torch.cuda.Stream()), reported("a race"):
        x.mul_(2)


def test_memory_that_a_graph_uses_must_stay_allocated():
    inputs = [settled(2)]
    graph, _ = captured(lambda: inputs.pop() * 2)
    inputs.append(settled(2))
    with reported("memory that it uses was freed"):
        graph.replay()


def test_resetting_a_graph_frees_its_streams_cublas_workspace():
    x, side = settled(2, 2), torch.cuda.Stream()
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    with torch.cuda.stream(side):
        x @ x
    for each in graphs:
        with torch.cuda.graph(each, stream=side):
            x @ x
    graphs[0].reset()
    with reported("memory that it uses was freed"):
        graphs[1].replay()


def never_rejoins(x, side):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (never_rejoins, "never rejoined"),
        (lambda x, side: torch.cuda.current_stream().wait_stream(side), "not being captured"),
        (lambda x, side: x.sum().item(), "a wait"),
    ],
)
def test_what_invalidates_a_capture(step, cause):
    x, side = settled(2), torch.cuda.Stream()
    with pytest.raises(RuntimeError, match=f"invalidated by .*{cause}"):
        captured(lambda: step(x, side))
    with pytest.raises(RuntimeError, match="outside graph capture"):
        torch.rand(1, device="cuda")
    captured(lambda: None)
    assert torch.rand(1, device="cuda") < 1


def test_an_event_of_a_capture_is_of_no_use_afterwards():
    _, event = captured(lambda: torch.cuda.current_stream().record_event())
    with reported("a capture that has ended"):
        event.wait()
