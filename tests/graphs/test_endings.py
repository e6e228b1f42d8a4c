"""A live graph never keeps a job from ending. `launch.run` fails if one hangs."""

import re

import pytest

from tests import simulated_gpu
from tests.monitor.test_faults import the_message
from tests.support import launch

on_both = pytest.mark.parametrize(
    "options",
    [
        pytest.param(
            {"env": simulated_gpu.environment()},
            marks=[pytest.mark.simulated, pytest.mark.lockstep],
            id="simulated",
        ),
        pytest.param({"share_gpu": True}, marks=pytest.mark.gpu, id="gpu"),
    ],
)


def run(ending, **options):
    result = launch.run(2, "-m", "tests.graphs.ending_job", ending, timeout=120, **options)
    assert "replayed on rank 1" in result.stdout, result.stderr
    return result


@on_both
def test_a_job_exits_without_closing(options):
    run("exit", **options).succeeded()


@on_both
def test_an_exception_ends_the_job(options):
    assert "KeyError: 'between replays'" in the_message(run("exception", **options))


@pytest.mark.simulated
@pytest.mark.lockstep
def test_a_stuck_replay_is_reported():
    message = the_message(run("stall", env=simulated_gpu.environment()))
    assert re.match(r"timed out .*graphed step for update 13.*transfer does not finish", message)
