"""One run's life on a cluster, driven by the manifests' own commands and the image's own files."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.launch.pods import Pod, manifest, wait_until
from tests.support import launch
from tests.support.hosts import HostsUnavailableError, make_hosts

CONFIG = {
    "config.yaml": """
        model: job.py:model
        data: job.py:data
        batch_size: 14
        epochs: 8
        optimizer: {name: SGD, lr: 0.05, momentum: 0.9}
        dtype: float64
        device: cpu
        report: {tensorboard: false, curves: false}
    """,
    "job.py": Path(__file__).with_name("job.py").read_text(),
}
IDLE_WORKER = ["dpar-sshd", "sleep", "sshd"]


class Cluster:
    """The MPIJob on two workers with two slots each, and a node for the plain Job."""

    def __init__(self, stack, folder):
        workers = [f"dpar-worker-{number}.dpar.default.svc" for number in range(2)]
        self.hosts = stack.enter_context(make_hosts([*workers, "dpar-launcher", "dpar-job"]))
        self.volume = folder / "volume"
        self.volume.mkdir()
        self.output = self.volume / "run"

        spec = manifest("mpijob.yaml")["spec"]
        key = folder / "key"
        subprocess.run(["ssh-keygen", "-qt", "ecdsa", "-b", "521", "-N", "", "-f", key], check=True)
        secret = {
            f"{spec['sshAuthMountPath']}/id_rsa": key.read_text(),
            f"{spec['sshAuthMountPath']}/authorized_keys": key.with_suffix(".pub").read_text(),
        }
        hostfiles = {
            "/etc/mpi/hostfile": "".join(f"{name}:2\n" for name in workers),
            "/etc/mpi/one-slot-each": "".join(f"{name}:1\n" for name in workers),
            "/etc/mpi/one-worker": f"{workers[0]}:2\n",
        }

        def pod(host, owner, files):
            spec, layer = owner["template"]["spec"], folder / host.name
            return Pod(host, spec, layer, claim=self.volume, config=CONFIG, files=files)

        roles = spec["mpiReplicaSpecs"]
        # The workers cannot look up the launcher's name.
        names = {"/etc/hosts": self.hosts[0].run("grep", "-v", "dpar-launcher", "/etc/hosts")}
        self.workers = [pod(host, roles["Worker"], secret | names) for host in self.hosts[:2]]
        self.launcher = pod(self.hosts[2], roles["Launcher"], secret | hostfiles)
        self.job = pod(self.hosts[3], manifest("job.yaml")["spec"], {})

    def launch(self, *command, hostfile="hostfile", **env):
        (self.output / "status.json").unlink(missing_ok=True)
        self.launcher.start(*command, HYDRA_HOST_FILE=f"/etc/mpi/{hostfile}", SLOW="1", **env)

    def status(self):
        path = self.output / "status.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def wait_for_a_step(self):
        self.launcher.wait_for(lambda: self.status().get("state") == "training")

    def wait_for_a_restart(self, pod, step, times=1):
        """Until `pod` has resumed after `step`, and has trained on."""
        pod.wait_for(lambda: pod.log().count(f"Resuming after step {step}.") >= times)
        pod.wait_for(lambda: self.status()["state"] == "training" and self.status()["step"] > step)

    def kill_rank(self, pod, rank):
        pid = (self.volume / f"rank-{rank}.pid").read_text()
        pod.host.run("bash", "-c", f"kill -KILL {pid}")

    def saved_step(self):
        return int(max((self.output / "checkpoints").glob("*-step-*")).name.rpartition("-")[2])


@pytest.fixture
def cluster(tmp_path):
    for tool in ("/usr/sbin/sshd", "ssh", "ssh-keygen", "pgrep"):
        if shutil.which(tool) is None:
            pytest.skip(f"{tool} is missing; install openssh-server and procps")
    if not Path(launch.find_mpiexec() or "/").with_name("hydra_pmi_proxy").exists():
        pytest.skip("the images use MPICH, which is not installed")
    with ExitStack() as stack:
        try:
            yield Cluster(stack, tmp_path)
        except HostsUnavailableError as error:
            pytest.skip(str(error))


def train_alone(folder):
    for name, text in CONFIG.items():
        (folder / name).write_text(text)
    launch.run(None, "-m", "dpar.train", "config.yaml", "output=alone", cwd=folder).succeeded()
    return load_file(folder / "alone" / "model.safetensors")


@pytest.mark.integration
def test_a_run_outlives_preemptions_and_a_lost_host(cluster, tmp_path):
    launcher, (first, second) = cluster.launcher, cluster.workers

    # The launcher waits for a late worker.
    first.start()
    cluster.launch()
    launcher.wait_for(lambda: f"waiting for {second.host.name}" in launcher.log())
    assert launcher.is_alive()
    second.start()
    cluster.wait_for_a_step()
    assert launcher.is_alive()
    for rank in range(4):
        assert json.loads((cluster.volume / f"rank-{rank}.json").read_text()) == {
            "host": f"dpar-worker-{rank // 2}",
            "user": 1000,
            "cores": len(os.sched_getaffinity(0)),
            "nccl_debug": "WARN",
        }
    second_launcher = "exec 3< <(exec dpar-mpiexec true 2>&1); head -n 1 <&3; kill $!"
    assert "an earlier attempt is running" in launcher.run("bash", "-c", second_launcher).stdout

    # The worker without rank 0 is preempted. Once its hook returns, nothing in it may matter.
    second.pre_stop()
    preempted_at = cluster.saved_step()
    second.kill()
    assert (cluster.status()["state"], cluster.status()["step"]) == ("stopped", preempted_at)

    # The same launcher waits for its replacement, and resumes.
    waiting = f"waiting up to 900 s for {second.host.name}"
    launcher.wait_for(lambda: waiting in launcher.log())
    second.start()
    cluster.wait_for_a_restart(launcher, preempted_at)

    # A worker's container dies with no warning, and is restarted.
    second.kill()
    launcher.wait_for(lambda: launcher.log().count(waiting) >= 2)
    last_saved = cluster.saved_step()
    second.start()
    cluster.wait_for_a_restart(launcher, last_saved, times=1 + (last_saved == preempted_at))

    # That worker's link is lost, and the launcher is deleted while it waits.
    cluster.hosts.cut(second.host)
    expected = train_alone(tmp_path)  # Meanwhile, since the cut takes a while to be noticed.
    launcher.wait_for(lambda: "the host dpar-worker-1 does not answer" in launcher.log())
    launcher.pre_stop()
    assert launcher.exit_code() not in (0, 2), launcher.log()

    # It resumes on one host, and this time the launcher is preempted.
    last_saved = cluster.saved_step()
    cluster.launch(hostfile="one-worker")
    cluster.wait_for_a_step()
    assert f"Resuming after step {last_saved}." in launcher.log()
    launcher.pre_stop()
    assert cluster.saved_step() > last_saved
    assert launcher.exit_code() == 75, launcher.log()

    for worker in cluster.workers:  # Ranks that lived on would keep their GPUs.
        wait_until(lambda pod=worker: sorted(pod.processes()) == IDLE_WORKER, worker.processes)

    # The plain Job is preempted too.
    job, last_saved = cluster.job, cluster.saved_step()
    job.start(RANKS="2", SLOW="1")
    cluster.wait_for_a_restart(job, last_saved)
    job.pre_stop()
    assert job.exit_code() == 75, job.log()
    assert cluster.saved_step() > last_saved

    # Its next pod loses a rank, and still finishes the run.
    last_saved = cluster.saved_step()
    job.start(RANKS="2", SLOW="1")
    cluster.wait_for_a_restart(job, last_saved)
    cluster.kill_rank(job, 0)
    job.wait_for(lambda: job.log().count("Resuming after step") == 2)
    (cluster.volume / "hurry").touch()
    assert job.exit_code() == 0, job.log()
    weights = load_file(cluster.output / "model.safetensors")
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)


@pytest.mark.integration
def test_a_killed_rank_costs_the_mpijob_no_pod(cluster):
    launcher = cluster.launcher
    for worker in cluster.workers:
        worker.start()
    cluster.launch(hostfile="one-slot-each")
    cluster.wait_for_a_step()
    cluster.kill_rank(cluster.workers[1], 1)
    launcher.wait_for(lambda: "starting the job again" in launcher.log())
    (cluster.volume / "hurry").touch()
    assert launcher.exit_code() == 0, launcher.log()


@pytest.mark.integration
def test_bad_input_ends_the_jobs_pod_at_once(cluster):
    cluster.job.start(*cluster.job.container["args"], "epochs=many", RANKS="2")
    assert cluster.job.exit_code() == 2, cluster.job.log()
    assert "starting the job again" not in cluster.job.log()


@pytest.mark.integration
def test_a_launcher_can_do_without_restarts(cluster):
    launcher, worker = cluster.launcher, cluster.workers[0]
    worker.start()
    train = ["python", "-m", "dpar.train", "/etc/dpar/config.yaml", "output=$(OUTPUT)"]
    address = launcher.host.address
    cluster.launch("dpar-mpiexec", "-localhost", address, *train, hostfile="one-worker")
    cluster.wait_for_a_step()
    launcher.pre_stop()
    assert launcher.exit_code() == 75, launcher.log()


@pytest.mark.integration
def test_a_worker_that_is_never_replaced_ends_the_wait_and_frees_the_other(cluster):
    launcher, (first, second) = cluster.launcher, cluster.workers
    idle_s = 6
    second.start()
    first.start(DPAR_WORKER_IDLE_S=str(idle_s))
    cluster.launch(hostfile="one-slot-each", DPAR_WORKER_WAIT_S="15")
    cluster.wait_for_a_step()
    time.sleep(idle_s + 2)
    assert first.process.poll() is None, "a worker with ranks is not idle"

    # A node shuts down in good order, and the operator leaves its worker as it is.
    second.pre_stop()
    second.kill()
    assert launcher.exit_code() == 1, launcher.log()
    assert re.search(f"no answer from .*{second.host.name}", launcher.log())

    cluster.launch(hostfile="one-slot-each", DPAR_WORKER_WAIT_S="2")
    assert launcher.exit_code() == 1, launcher.log()
    assert re.search(r"gave up on dpar-worker-\S+ after 2 s", launcher.log())

    # With any other code, the kubelet would restart it, and the pod would keep its GPUs.
    assert first.exit_code() == 0, first.log()
    assert f"no attempt has run here for {idle_s} s" in first.log()
    wait_until(lambda: first.processes() == [], first.processes)
