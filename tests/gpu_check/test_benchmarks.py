"""The GPU benchmarks' models, verdicts and profile, as far as they can be tested without one."""

import itertools
import json
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import host_profile, models, shapes, targets
from benchmarks.workloads import WORKLOADS
from tests import simulated_gpu
from tests.support import launch
from tests.support.tiny_gpt2 import tiny_gpt2


@pytest.mark.parametrize(
    ("name", "parameters", "listed", "classes"),
    [
        ("resnet-50", 25_557_032, shapes.resnet50_shapes, 1000),
        ("gpt-2", 124_439_808, shapes.gpt2_shapes, 50257),
    ],
)
def test_the_full_size_models_are_the_published_ones(name, parameters, listed, classes):
    model = WORKLOADS[name].fresh_model("meta")
    assert sum(each.numel() for each in model.parameters()) == parameters
    found = [each.shape for each in model.parameters()]
    assert list(map(sorted, found)) == list(map(sorted, listed()))  # GPT-2's are transposed.
    x, y = WORKLOADS[name].batch(0, "meta")
    assert model.inner(x).shape == (len(y), classes)


def test_resnet_50_has_its_4_09_billion_multiplications():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        models.ResNet50()(torch.empty(1, 3, 224, 224))
    assert round(counter.get_total_flops() / 2e9, 2) == 4.09


def test_gpt_2_computes_what_hugging_faces_does():
    theirs = tiny_gpt2(n_layer=2, n_positions=1024, initializer_range=0.5).double().eval()
    ours = models.Gpt2(vocabulary=6, width=16, layers=2, heads=2).double()
    for mine, (name, other) in zip(ours.parameters(), theirs.named_parameters(), strict=True):
        mine.data = other.data.t() if ".c_" in name else other.data
    ids = torch.randint(6, (3, 9))
    torch.testing.assert_close(ours(ids), theirs(ids).logits.flatten(0, 1))


def test_only_the_check_runs_in_float32():
    model, dtypes = models.MixedPrecision(torch.nn.Linear(2, 2)), []
    model.inner.register_forward_hook(lambda layer, inputs, output: dtypes.append(output.dtype))
    with models.in_float32():
        model(torch.ones(2))
    assert model(torch.ones(2)).dtype == torch.float32
    assert dtypes == [torch.float32, torch.bfloat16]


def verdicts(tensors, parameters, overhead, synchronised, extra):
    def row(contender, best, overhead_ms, extra_mib=0.0):
        model = {"workload": "some", "tensors": tensors, "parameters": parameters}
        figures = {"overhead_ms": overhead_ms, "extra_mib": extra_mib}
        return {**model, "contender": contender, "best_ddp": best, **figures}

    rows = [row("DDP view", True, 2.0), row("DDP", False, 9.0), row("dpar", False, overhead, extra)]
    if synchronised:
        rows.append(row("DDP view, synchronised batch norm", True, 10.0))
        rows.append(row("DDP, synchronised batch norm", False, 90.0))
        rows.append(row("dpar, synchronised batch norm", False, synchronised))
    return [(round(each["at_most"]), each["result"] == "met") for each in targets.on_gpu(rows)]


def test_each_target_is_judged_against_the_best_ddp():
    assert verdicts(20, 10**6, 2.0, None, 500) == [(2, True)]
    assert verdicts(20, 10**6, 2.1, 5.0, 0) == [(2, False), (5, True)]
    assert verdicts(400, 10**6, 1.1, 5.1, 0) == [(2, True), (1, False), (5, False)]
    assert verdicts(400, 25 * 10**6, 1.0, None, 101) == [(2, True), (1, True), (100, False)]
    assert verdicts(20, 2**28, 1.0, None, 153) == [(2, True), (154, True)]


def test_a_replayed_step_is_judged_against_each_rival():
    times = {"DDP": 9.0, "DDP view": 4.0, "DDP captured by hand": 2.0, "dpar graphed": 2.05}
    rows = [
        {"workload": "some", "contender": name, "eager": name in ("DDP", "DDP view"), "ms": ms}
        for name, ms in times.items()
    ]
    found = [(each["at_most"], each["result"]) for each in targets.of_graphs(rows)]
    assert found == [(2.0, "MISSED"), (2.1, "met")]


@pytest.mark.simulated
def test_the_graphed_contenders_reach_ddps_weights():
    """The simulator has no NCCL for torch, so DDP gets one rank of a group that sends nothing."""
    program = """
import json, dpar, torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from benchmarks import contenders, graphs, workloads
contenders.Ddp.__init__.__defaults__ = False, False, noop_hook
dpar.comm.group.ONE_RANK_IS_PLAIN, graphs._REPLAYED_STEPS = False, 2
graphs.find_spec = lambda name: None
comm = dpar.create_communicator(device="cuda")
torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
workloads.WORKLOADS["small"] = workloads.Workload(lambda: workloads.mlp(4, 1), (2, 4))
print(json.dumps(list(graphs.measure(comm, 1, "small"))))
"""
    result = launch.run(None, "-c", program, env=simulated_gpu.environment()).succeeded()
    assert len(targets.of_graphs(json.loads(result.stdout))) == 2


def test_the_profile_tells_own_time_from_that_of_callees(monkeypatch):
    now = [0]
    package = {"now": now}
    source = (
        "def outer(library):\n now[0] += 1000; inner(library); inner(library)\n"
        "def inner(library):\n now[0] += 20_000; library()\n"
    )
    exec(compile(source, f"{host_profile._PACKAGE}made_up.py", "exec"), package)

    def library():
        now[0] += 300_000

    def step():
        library()
        package["outer"](library)

    monkeypatch.setattr(host_profile, "perf_counter_ns", lambda: now[0])
    rows = [list(row.values()) for row in host_profile.measure(step, "cpu")]
    assert rows == [
        ["main", "all of dpar", 3, 41, 600, 641, library.__qualname__],
        ["autograd", "all of dpar", 0, 0, 0, 0, ""],
        ["main", "made_up.py:3 inner", 2, 40, 600, 640, library.__qualname__],
        ["main", "made_up.py:1 outer", 1, 1, 0, 641, ""],
    ]


def test_the_profile_survives_compiled_calls_whose_return_is_not_reported(monkeypatch):
    monkeypatch.setattr(host_profile, "perf_counter_ns", itertools.count().__next__)
    profile, frame = host_profile._ThreadProfile(), mock.Mock()
    frame.f_code.co_filename = f"{host_profile._PACKAGE}made_up.py"
    for event in ("call", "c_call", "c_call", "c_return", "c_call", "return", "c_call", "c_return"):
        profile(frame, event, len)
    (cost,) = profile.costs.values()
    assert (cost.own, cost.libraries, cost.total) == (2, {"len": 3}, 5)


@pytest.mark.lockstep
@pytest.mark.simulated
def test_the_profile_covers_autograds_thread():
    program = """
import json, dpar
from benchmarks import host_profile, steps, workloads
comm = dpar.create_communicator(device="cuda")
workloads.WORKLOADS["small"] = workloads.Workload(lambda: workloads.mlp(4, 1), (2, 4))
rows = host_profile.measure(steps.dpar_step(comm, "small"), comm.device)
if comm.rank == 0:
    print(json.dumps(rows))
"""
    result = launch.run(2, "-c", program, env=simulated_gpu.environment()).succeeded()
    main, autograd, *functions = json.loads(result.stdout)
    assert main["calls"] > 0 and autograd["calls"] > 0
    assert all(row["total_us"] >= row["own_us"] for row in functions)
    assert {row["thread"] for row in functions} == {"main", "autograd"}


@pytest.mark.lockstep
def test_a_small_gpt_2_is_checked_timed_and_profiled(tmp_path):
    program = """
from benchmarks import gpu, models, workloads
workloads.WORKLOADS["gpt-2"] = workloads.WORKLOADS["gpt-2"]._replace(
    model=lambda: models.MixedPrecision(models.Gpt2(11, 8, 1, 2)), input_shape=(2, 5), classes=11
)
gpu.main()
"""
    output = tmp_path / "tables"
    words = ["gpt-2", "--profile", "--rounds=1", "--device=cpu", f"--output={output}"]
    launch.run(2, "-c", program, *words).succeeded()
    tables = dict(map(json.loads, output.read_text().splitlines()))
    assert [row["target"] for row in targets.on_gpu(tables["steps"])] == ["at most DDP's"]
    assert tables["host profile"][0]["own_us"] > 0
