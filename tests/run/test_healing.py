"""Jobs that fail under dpar.run: where they resume, and that they end with the same bits."""

import json
import re
import signal

import pytest

from tests import simulated_gpu
from tests.run import healing_job, jobs
from tests.support import launch
from tests.train import recipe_job, user_job
from tests.train.runs import assert_same_bits, rows

JOB = healing_job.__file__
CONFIG = f"""
model: {{name: "{JOB}:Net"}}
data: {{name: "{user_job.__file__}:data", noise: 0.1, validation: 11}}
metrics: {{accuracy: accuracy, median: "{recipe_job.__file__}:MedianScore"}}
optimizer: {{name: "{JOB}:Halting"}}
schedule: cosine
batch_size: 8
epochs: 5
clip_grad_norm: 1.0
logical_ranks: 4
sync_batchnorm: false
report: {{tensorboard: false, curves: false}}
"""


def start(folder, options, *overrides, faults=(), mpi="default", env=None, **others):
    (folder / "job.yaml").write_text(CONFIG)
    library = launch.launcher(2, mpi)[1].get("MPI4PY_LIBMPI")
    variables = {**({"MPI4PY_LIBMPI": library} if library else {}), **(env or {})}
    words = ["-m", "dpar.run", *options.split(), "-m", "dpar.train", "job.yaml", "output=healed"]
    variables["FAULTS"] = json.dumps(faults)
    return launch.Job(None, *words, *overrides, env=variables, cwd=folder, **others)


def heal(folder, ranks, faults, *overrides, **options):
    supervision = f"-n {ranks} --max-restarts {len(faults)}"
    with start(folder, supervision, *overrides, faults=faults, **options) as job:
        return job.finish(400).succeeded()


def unbroken(folder, *overrides, ranks=None, env=None):
    arguments = "-m", "dpar.train", "job.yaml", "output=unbroken", *overrides
    launch.run(ranks, *arguments, cwd=folder, env=env).succeeded()
    return folder / "unbroken"


def resumed_after(result):
    return list(map(int, re.findall(r"Resuming after step (\d+)", result.stdout)))


# An epoch has four steps, and ends with a save. With each fault, the step that is resumed.
DEATHS = [
    ([1, 2, "forward", "kill"], None),
    ([0, 5, "exchange", "kill"], 4),
    ([0, 8, "evaluation", "exit"], 6),
    ([2, 11, "update", "raise"], 9),
    ([0, 15, "save", "kill"], 12),
]


@pytest.mark.parametrize(
    "mpi",
    [
        pytest.param("default", marks=pytest.mark.lockstep),
        pytest.param("openmpi", marks=pytest.mark.integration),
    ],
)
def test_each_death_costs_only_the_steps_since_a_save_and_changes_no_bit(tmp_path, mpi):
    faults, expected = map(list, zip(*DEATHS, strict=True))
    result = heal(tmp_path, 3, faults, mpi=mpi)
    assert resumed_after(result) == list(filter(None, expected)), result
    history = json.loads((tmp_path / "healed/checkpoints/history.json").read_text())
    assert (history["failures"], history["is_running"]) == (len(faults), False)
    assert_same_bits(tmp_path / "healed", unbroken(tmp_path))


@pytest.mark.integration
def test_so_it_is_on_the_simulated_gpu_with_shards_and_dropout(tmp_path):
    settings = ["device=cuda", "backend=nccl", "precision=mixed16", "optimizer={name: AdamW}"]
    settings += ["logical_ranks=null", "sync_batchnorm=true", "shard=true"]
    faults, env = [[0, 7, "forward", "kill"]], simulated_gpu.environment()
    assert resumed_after(heal(tmp_path, 2, faults, *settings, env=env)) == [6]
    assert_same_bits(tmp_path / "healed", unbroken(tmp_path, *settings, ranks=2, env=env))


@pytest.mark.integration
def test_callbacks_and_averaged_weights_outlast_deaths_and_a_stall(tmp_path):
    settings = f"callbacks=['{JOB}:Shrinking']", "ema.decay=0.9", "timeout_s=8"
    faults = [[1, 7, "callback", "kill"], [1, 11, "forward", "freeze"]]
    assert resumed_after(heal(tmp_path, 2, faults, *settings)) == [6, 9]
    assert_same_bits(tmp_path / "healed", unbroken(tmp_path, *settings))


@pytest.mark.integration
@pytest.mark.parametrize("mpi", jobs.MPIS)
def test_four_ranks_lose_a_host_go_on_as_two_and_return_to_four(tmp_path, mpi):
    options = "--hosts host-a:2,host-b:2 --max-restarts 1 --min-ranks 2 --host-timeout 3"
    settings = ["epochs=40"]
    with jobs.two_hosts(mpi, STEP_S="0.15") as (hosts, others):
        faults = [[0, 8, "forward", "wait"]]
        with start(tmp_path, options, *settings, faults=faults, **others) as job:
            job.wait_for(lambda: "waiting" in job.output()[0], 240)
            hosts.cut(hosts[0])  # Rank 0's.
            job.wait_for(lambda: "begins step 10 on 2" in job.output()[0], 240)  # Not timeout_s.
            hosts.mend(hosts[0])
            result = job.finish(400).succeeded()
    begun = re.findall(r"begins step (\d+) on (\d)", result.stdout)
    assert re.fullmatch("4{8}2+4+", "".join(size for _, size in begun)), result
    assert [int(step) for step, _ in begun] == [*range(1, 9), *range(7, 161)]
    assert [row["step"] for row in rows(tmp_path / "healed")] == list(range(4, 161, 4))
    assert_same_bits(tmp_path / "healed", unbroken(tmp_path, *settings))


OWN_LOOP = """
    import os, signal, sys, time, torch, dpar
    from torch import nn
    from dpar.checkpoint.interval import SaveTimer

    SaveTimer.is_due = lambda _: sys.argv[1] != "unbroken" and step % 2 == 0
    comm, attempt = dpar.create_communicator(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(30, 4), torch.randn(30, 1))
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    first, second = (
        dpar.create_multi_node_optimizer(torch.optim.Adam(model[n].parameters()), comm, shard=not n)
        for n in (0, 2)
    )
    loader, weight = dpar.create_loader(data, comm, 10, shuffle=True), model[0].weight.data
    objects = dict(model=model, first=first, second=second, loader=loader)

    def meets(*where):
        return sys.argv[1] == "healed" and comm.rank == 1 and (attempt, step) == where

    with dpar.Checkpointer(sys.argv[1], comm, keep=1) as checkpointer:
        step = checkpointer.restore(**objects) or 0
        if step and not comm.rank:
            print(f"Resuming after step {step}", flush=True)
        while loader.epoch < 5:
            for x, y in loader:
                step += 1
                real = weight.clone()
                weight.copy_(real.sign())  # As BinaryConnect does, unseen by autograd.
                if meets(0, 4):
                    os.kill(os.getpid(), signal.SIGKILL)
                first.zero_grad(), second.zero_grad()
                x = x * torch.nan if meets(2, 10) else x
                dpar.global_mean((model(x) - y).square().sum(), len(y), comm).backward()
                weight.copy_(real)
                first.step()
                if meets(1, 7):
                    os.kill(os.getpid(), signal.SIGKILL)
                second.step()
                if meets(3, 11):
                    signal.raise_signal(signal.SIGTERM)
                checkpointer.mark(step, **objects)
                checkpointer.wait()
                comm.barrier()
                assert weight.isfinite().all()
    if comm.rank == 0:
        print([each.tolist() for each in model.state_dict().values()])
"""


@pytest.mark.integration
def test_a_loop_of_ones_own_outlasts_kills_a_nan_and_a_preemption(tmp_path):
    options = "-n", "2", "--max-restarts", "4", "--preload", "torch,torch._dynamo"
    healed = jobs.run(tmp_path, OWN_LOOP, *options, arguments=["healed"]).succeeded()
    assert resumed_after(healed) == [2, 6, 8, 11], healed
    expected = jobs.run(tmp_path, OWN_LOOP, "-n", "2", arguments=["unbroken"]).succeeded()
    assert healed.stdout.endswith(expected.stdout) and expected.stdout


ONLY_MARKS = """
    import itertools, time, dpar

    with dpar.Checkpointer("checkpoints", dpar.create_communicator()) as checkpointer:
        for step in itertools.count(1):
            print(f"finished {step}.", flush=True)
            checkpointer.mark(step, values={})
            time.sleep(0.02)
"""


@pytest.mark.integration
def test_sigterm_to_the_launcher_keeps_every_step_of_a_loop_that_only_marks(tmp_path):
    with jobs.start(tmp_path, ONLY_MARKS, "-n", "2", "--max-restarts", "3") as job:
        job.wait_for(lambda: "finished 3." in job.output()[0])
        job.process.send_signal(signal.SIGTERM)
        result = job.finish()
    last = max(map(int, re.findall(r"finished (\d+)", result.stdout)))
    assert result.code == 75 and list(tmp_path.glob(f"checkpoints/*-step-{last}")), result
