"""A context costs about 0.5 GiB, which a rank must not take from the owner of GPU 0."""

from pathlib import Path

from tests import simulated_gpu
from tests.support import launch


def test_ranks_that_never_call_set_device_open_no_context_on_gpu_0(tmp_path):
    job = Path(__file__).with_name("context_job.py")
    launch.run(2, job, tmp_path, env=simulated_gpu.environment()).succeeded()
