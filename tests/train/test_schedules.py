import json

import pytest
import torch

from dpar import InputError
from dpar.train.components import build_schedule
from tests.support.configs import make_config


def start(folder, schedule, total_steps, **settings):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2.0)
    config = make_config(folder, schedule=schedule, **settings)
    return build_schedule(config, optimizer, total_steps)


def factors(schedule, steps):
    used = []
    for _ in range(steps):
        used.append(schedule.optimizer.param_groups[0]["lr"] / 2)
        schedule.optimizer.step()
        schedule.step()
    return used


@pytest.mark.parametrize(
    ("schedule", "total_steps", "expected"),
    [
        ("constant", None, [1, 1, 1]),
        ("{name: constant, warmup_steps: 4}", 9, [0.25, 0.5, 0.75, 1, 1]),
        ("linear", 4, [1, 0.75, 0.5, 0.25, 0, 0]),
        ("{name: linear, warmup_steps: 2, final_factor: 0.5}", 4, [0.5, 1, 1, 0.75, 0.5]),
        ("{name: linear, total_steps: 2}", 99, [1, 0.5, 0]),
        ("cosine", 3, [1, 0.75, 0.25, 0, 0]),
        ("{name: cosine, warmup_steps: 2}", 2, [0.5, 1, 1]),
        ("{name: step, every_steps: 2, factor: 0.5, warmup_steps: 2}", 9, [0.5, 1, 1, 1, 0.5]),
        ("{name: one_cycle, warmup_steps: 3, start_factor: 0}", 5, [0, 0.25, 0.75, 1, 0.5, 0]),
        ("one_cycle", 10, [0.04, 0.28, 0.76, 1]),
        ("one_cycle", 1, [1, 0]),
        ("{name: steplr, step_size: 2, gamma: 0.5}", 9, [1, 1, 0.5, 0.5, 0.25]),
    ],
)
def test_factors(tmp_path, schedule, total_steps, expected):
    assert factors(start(tmp_path, schedule, total_steps), len(expected)) == pytest.approx(expected)


@pytest.mark.parametrize("resumed_total", [10, 20])
@pytest.mark.parametrize("name", ["linear", "cosine", "one_cycle"])
def test_resuming_joins_the_curve_of_the_new_length(tmp_path, name, resumed_total):
    first = start(tmp_path, name, 10)
    factors(first, 7)
    resumed = start(tmp_path, name, resumed_total)
    resumed.optimizer.load_state_dict(first.optimizer.state_dict())
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    unbroken = factors(start(tmp_path, name, resumed_total), resumed_total)
    assert factors(resumed, resumed_total - 7) == unbroken[7:]


def test_the_state_keeps_the_form_that_checkpoints_hold(tmp_path):
    schedule = start(tmp_path, "linear", 8)
    schedule.load_state_dict({"last_epoch": 2, "base_lrs": [2.0]})
    assert schedule.get_last_lr() == [1.5]
    assert factors(schedule, 2) == [0.75, 0.625]
    assert schedule.state_dict() == {"last_epoch": 4, "base_lrs": [2.0]}


def test_total_steps_goes_to_those_that_name_it(tmp_path):
    assert start(tmp_path, "{name: OneCycleLR, max_lr: 1}", 17).total_steps == 17
    assert start(tmp_path, None, 17) is None
    with pytest.raises(InputError, match="cosine needs a value for total_steps"):
        start(tmp_path, "cosine", None)
