"""Jobs that fail under dpar.run: what a survivor saves, and how they are started again."""

import json
import os
import re
import signal
import time
from contextlib import suppress

import psutil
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


def saved_steps(result):
    return list(map(int, re.findall(r"has saved step (\d+)", result.stderr)))


# An epoch has four steps. With each fault, the step that must be saved.
DEATHS = [
    ([1, 2, "forward", "kill"], 1),
    ([0, 3, "exchange", "kill"], 2),
    ([0, 4, "evaluation", "exit"], 4),
    ([0, 6, "update", "kill"], 6),
    ([2, 7, "forward", "raise"], None),  # The first step after a resume: nothing is unsaved.
    ([0, 9, "forward", "kill"], 8),
    ([1, 10, "update", "raise"], 10),
    ([0, 12, "save", "kill"], 12),
]


@pytest.mark.parametrize(
    "mpi",
    [
        pytest.param("default", marks=pytest.mark.lockstep),
        pytest.param("openmpi", marks=pytest.mark.integration),
    ],
)
def test_no_death_costs_a_finished_step_or_changes_a_bit(tmp_path, mpi):
    faults, expected = map(list, zip(*DEATHS, strict=True))
    result = heal(tmp_path, 3, faults, mpi=mpi)
    assert saved_steps(result) == list(filter(None, expected)), result.stderr
    assert result.stdout.count("begins step") == 20 + 4  # Four steps were cut short.
    assert re.search(r"rank 1 on \S+ was killed in step 2, by signal 9", result.stderr)
    assert "not saved" not in result.stderr and "for parts in loader" not in result.stderr
    assert result.stderr.count("ZeroDivisionError") == 2 and result.stderr.count("was killed") == 6
    assert_same_bits(tmp_path / "healed", unbroken(tmp_path))


@pytest.mark.integration
@pytest.mark.parametrize("optimizer", [f"'{JOB}:Halting'", "AdamW"], ids=["on the host", "fused"])
def test_nor_does_it_on_the_simulated_gpu(tmp_path, optimizer):
    settings = (
        "device=cuda",
        "backend=nccl",
        "precision=mixed16",
        f"optimizer={{name: {optimizer}}}",
    )
    faults = [[1, 2, "forward", "kill"], [0, 7, "exchange", "kill"], [1, 8, "evaluation", "raise"]]
    env = simulated_gpu.environment()
    with start(tmp_path, "-n 4", *settings, faults=faults, env=env) as job:
        assert saved_steps(job.finish()) == [1]
    with start(tmp_path, "-n 2 --max-restarts 1", *settings, faults=faults[1:], env=env) as job:
        assert saved_steps(job.finish()) == [6, 8]
    with start(tmp_path, "-n 4", *settings, env=env) as job:
        job.finish().succeeded()
    assert_same_bits(tmp_path / "healed", unbroken(tmp_path, *settings, env=env))


@pytest.mark.integration
def test_callbacks_and_averaged_weights_survive_deaths_and_a_stall(tmp_path):
    settings = f"callbacks=['{JOB}:Shrinking']", "ema.decay=0.9", "timeout_s=8"
    faults = [
        [0, 2, "update", "kill"],
        [1, 6, "callback", "kill"],
        [1, 8, "evaluation", "kill"],
        [1, 11, "forward", "freeze"],
    ]
    result = heal(tmp_path, 2, faults, *settings)
    assert saved_steps(result) == [2, 10], result.stderr
    assert result.stderr.count("in the middle of an update or a callback") == 1
    assert result.stdout.count("begins step 8 ") == 1  # It was saved before the evaluation.
    assert_same_bits(tmp_path / "healed", unbroken(tmp_path, *settings))


@pytest.mark.integration
def test_a_failure_in_the_first_step_saves_nothing_that_would_bind_the_config(tmp_path):
    with start(tmp_path, "-n 2", faults=[[1, 1, "forward", "raise"]]) as job:
        result = job.finish()
    assert result.code == 1 and "saved" not in result.stderr
    assert not list(tmp_path.glob("healed/checkpoints/*-step-*"))


PLAIN = "logical_ranks=null", "sync_batchnorm=true"
FALLBACKS = {
    "a shard of the optimizer's state is lost": ["shard=true", "optimizer={name: AdamW}"],
    "a rank's random stream is lost": PLAIN,
    "a rank's own model.norm.running_mean is lost": ["logical_ranks=null", "model.dropout=0"],
    "double_buffering had in flight": [*PLAIN, "model.dropout=0", "double_buffering=true"],
    "has saved step 6": [*PLAIN, "model.dropout=0", "model.norm=batch"],
}


@pytest.mark.integration
@pytest.mark.parametrize("message", FALLBACKS)
def test_what_cannot_be_saved_is_named_and_the_last_checkpoint_serves(tmp_path, message):
    settings = FALLBACKS[message]
    result = heal(tmp_path, 2, [[0, 7, "exchange", "kill"]], *settings)
    assert message in result.stderr
    assert result.stdout.count("begins step 5 ") == (1 if "has saved" in message else 2)
    assert_same_bits(tmp_path / "healed", unbroken(tmp_path, *settings, ranks=2))


@pytest.mark.integration
@pytest.mark.parametrize("mpi", jobs.MPIS)
def test_four_ranks_lose_a_host_go_on_as_two_and_return_to_four(tmp_path, mpi):
    options = "--hosts host-a:2,host-b:2 --max-restarts 1 --min-ranks 2 --host-timeout 3"
    settings = ["epochs=40"]
    with jobs.two_hosts(mpi, STEP_S="0.15") as (hosts, others):
        faults = [[0, 7, "forward", "wait"]]
        with start(tmp_path, options, *settings, faults=faults, **others) as job:
            job.wait_for(lambda: "waiting" in job.output()[0], 240)
            hosts.cut(hosts[0])  # Rank 0's.
            cut_at = time.monotonic()
            job.wait_for(lambda: "does not answer" in job.output()[1])
            assert time.monotonic() - cut_at < 60  # timeout_s is 600.
            job.wait_for(lambda: "begins step 10 on 2" in job.output()[0])
            hosts.mend(hosts[0])
            result = job.finish(400).succeeded()
    begun = re.findall(r"begins step (\d+) on (\d)", result.stdout)
    assert re.fullmatch("4{7}2+4+", "".join(size for _, size in begun)), result
    assert [int(step) for step, _ in begun] == [*range(1, 8), *range(7, 161)]
    assert [row["step"] for row in rows(tmp_path / "healed")] == list(range(4, 161, 4))
    assert_same_bits(tmp_path / "healed", unbroken(tmp_path, *settings))


def processes_on(host, job):
    found = []
    for process in job.processes():
        with suppress(OSError):
            if os.path.samefile(*(f"/proc/{each.pid}/ns/uts" for each in (process, host))):
                found.append(process)
    return found


def is_a_rank(process):
    return any("/libmpi." in each.path for each in process.memory_maps())


@pytest.mark.integration
@pytest.mark.parametrize("mpi", jobs.MPIS)
def test_a_death_on_another_host_and_the_end_of_all_its_processes_cost_no_step(tmp_path, mpi):
    """Unlike a cut link, these close the connections, which MPI and its launcher both notice.

    dpar.run is held up, so the survivor always runs into MPI's failure before it is told to save.
    """
    faults = [
        [1, 3, "exchange", "kill"],
        [0, 6, "forward", "wait"],
        [1, 7, "forward", "wait"],  # The survivor is inside a collective.
        [0, 8, "forward", "wait"],
        [1, 10, "forward", "crash"],
        [0, 11, "forward", "crash in MPI"],  # With no death before it, so it must be let go.
    ]
    with jobs.two_hosts(mpi, SAVE_S="2") as (hosts, others):
        options = "--hosts host-a:1,host-b:1 --max-restarts 6"
        with start(tmp_path, options, faults=faults, **others) as job:
            for step, is_killed in ((6, is_a_rank), (7, lambda _: True), (8, lambda _: True)):
                job.wait_for(lambda n=step: f"waiting in step {n}" in job.output()[0], 240)
                job.process.send_signal(signal.SIGSTOP)
                for process in processes_on(hosts[1], job):
                    with suppress(psutil.Error):
                        if is_killed(process):
                            process.kill()
                time.sleep(1)
                (tmp_path / f"go on {step}").touch()
                time.sleep(2)
                job.process.send_signal(signal.SIGCONT)
            result = job.finish().succeeded()
    assert saved_steps(result) == [2, 5, 6, 7, 9, 10], result.stderr
    assert ("MPI has also crashed on host-a" in result.stderr) == (mpi == "default")
    for frame, step in (("_crash", 10), ("wait_until", 11)):
        assert f"killed in step {step}, by signal 11" in result.stderr
        assert f" in {frame}\n" in result.stderr, result.stderr
    assert "Process received signal" not in result.stderr  # Open MPI's handler, which would wait.
    assert_same_bits(tmp_path / "healed", unbroken(tmp_path))


OWN_LOOP = """
    import os, signal, torch, dpar
    from torch import nn

    class Counter(nn.Identity):
        count = 0
        def get_extra_state(self): return torch.tensor(self.count)
        def set_extra_state(self, state): self.count = int(state)

    print(torch.rand(()).item(), file=open("first draws", "a"))
    comm = dpar.create_communicator(logical_ranks=3)
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(30, 4), torch.randn(30, 1))
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model.append(counter := Counter())
    optimizer = torch.optim.Adam(model.parameters())
    dpar.create_multi_node_optimizer(optimizer, comm, model=model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader, seen = dpar.create_loader(data, comm, 10, shuffle=True), {"losses": []}
    objects = dict(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, seen=seen)
    deaths = {(0, 0, 2), (1, 1, 4)} if comm.size > 1 else set()  # Attempt, rank and step.

    with dpar.Checkpointer(f"checkpoints-{comm.size}", comm) as checkpointer:
        step = checkpointer.restore(**objects) or 0
        while loader.epoch < 3:
            for parts in loader:
                step += 1
                optimizer.zero_grad()
                seen["losses"].append(None)
                counter.count += 1
                scale = 1 + torch.rand(())
                for x, y in parts:
                    total = (model(x * scale) - y).square().sum()
                    dpar.global_mean(total, len(y), comm).backward()
                    if (int(os.environ["TORCHELASTIC_RESTART_COUNT"]), comm.rank, step) in deaths:
                        os.kill(os.getpid(), signal.SIGKILL)
                optimizer.step()
                seen["losses"][-1] = parts.sums[0][0].item()
                checkpointer.mark(step, **objects)
            scheduler.step()
    if comm.rank == 0:
        print(seen, [each.tolist() for each in model.state_dict().values()])
"""


@pytest.mark.integration
def test_a_loop_of_ones_own_heals_too(tmp_path):
    options = "-n", "2", "--max-restarts", "2", "--preload", "torch,torch._dynamo"
    with jobs.start(tmp_path, OWN_LOOP, *options) as job:
        healed = job.finish().succeeded()
    assert saved_steps(healed) == [1, 3]
    assert len(set((tmp_path / "first draws").read_text().split())) == 6  # Each fork has its own.
    assert healed.stdout == jobs.run(tmp_path, OWN_LOOP, "-n", "1").succeeded().stdout


EXITING = """
    import os, signal, sys, time, torch, dpar
    from dpar.checkpoint import rescue

    rescue.PART_BYTES = 128  # More files than threads.
    if sys.argv[1:]:
        rescue.format.checksum = lambda path: open(sys.argv[1])
    comm = dpar.create_communicator()
    model = torch.nn.ParameterList(torch.zeros(2) for _ in range(50))
    with dpar.Checkpointer("checkpoints", comm) as checkpointer:
        if step := checkpointer.restore(model=model):
            print(step, sum(model).tolist())
            sys.exit()
        for each in model:
            torch.nn.init.ones_(each)
        checkpointer.mark(3, model=model)
        if comm.rank == 0:
            sys.exit(3)
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.integration
def test_a_survivor_saves_after_its_script_has_exited(tmp_path):
    result = jobs.run(tmp_path, EXITING, "-n", "2")
    assert result.code != 0 and saved_steps(result) == [3], result.stderr
    assert jobs.run(tmp_path, EXITING, "-n", "1").succeeded().stdout == "3 [50.0, 50.0]\n"


OWN_STATE = """
    import os, signal, sys, torch, dpar

    comm, values = dpar.create_communicator(), {"small": 0, "large": torch.zeros(1 << 17)}
    steady = {"constant": {"rank": comm.rank}} if "steady" in sys.argv else {}
    with dpar.Checkpointer("checkpoints", comm) as checkpointer:
        checkpointer.mark(1, steady, values=values)
        for name in values.keys() & sys.argv:
            values[name] += comm.rank
        checkpointer.mark(2, steady, values=values)
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()
"""


@pytest.mark.integration
@pytest.mark.parametrize("own", ["small", "large", "steady"])
def test_a_survivor_does_not_save_its_own_state_as_everyones(tmp_path, own):
    result = jobs.run(tmp_path, OWN_STATE, "-n", "2", arguments=[own])
    assert "a rank's own" in result.stderr, result.stderr
    assert not list(tmp_path.glob("checkpoints/*-step-*"))


EXITING_LATE = """
    import os, signal, sys, threading, time, torch, dpar
    from dpar.checkpoint import format, rescue

    def after_the_exit(call):
        def late(*arguments):
            if threading.current_thread().name == "dpar-checkpoint":
                raise OSError("the disk is away")
            if not may_exit.is_set():
                may_exit.set()
                time.sleep(1)
            call(*arguments)
        return late

    may_exit, format.write_part = threading.Event(), after_the_exit(format.write_part)
    torch.manual_seed(0)
    comm, model = dpar.create_communicator(), torch.nn.Linear(2, 1)
    with dpar.Checkpointer("checkpoints", comm) as checkpointer:
        checkpointer.mark(3, model=model)
        if "after a failed save" in sys.argv:
            checkpointer.save(2, model=model)
            rescue.Rescue.save = after_the_exit(rescue.Rescue.save)
        comm.barrier()
        if str(comm.rank) not in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        may_exit.wait()
        sys.exit()
"""


@pytest.mark.integration
@pytest.mark.parametrize("survivor", [["0"], ["1"], ["0", "after a failed save"]], ids=" ".join)
def test_a_survivor_may_exit_while_it_saves(tmp_path, survivor):
    result = jobs.run(tmp_path, EXITING_LATE, "-n", "2", arguments=survivor)
    assert saved_steps(result) == [3], result.stderr
    assert [each.name for each in tmp_path.glob("checkpoints/*-step-*")] == ["000001-step-3"]


@pytest.mark.integration
def test_a_rescue_that_cannot_read_its_files_back_says_so_and_adds_no_checkpoint(tmp_path):
    result = jobs.run(tmp_path, EXITING, "-n", "2", arguments=["absent"])
    assert "not saved: [Errno 2] No such file or directory: 'absent'" in result.stderr
    assert not saved_steps(result) and not list(tmp_path.glob("checkpoints/*-step-*"))
