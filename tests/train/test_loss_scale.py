"""The loss scale follows GradScaler's rule, and the two can load each other's state."""

import pytest
import torch

from dpar.train.loss_scale import LossScale


def test_it_goes_on_from_a_grad_scalers_state_as_that_does():
    theirs = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=3)
    ours = LossScale("cpu", enabled=True)
    assert ours.state_dict() == torch.amp.GradScaler("cpu").state_dict()
    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    for step, overflows in enumerate([False, False, False, False, True, True, False]):
        if step == 1:
            ours.load_state_dict(theirs.state_dict())
        optimizer.zero_grad()
        theirs.scale(weight * (torch.inf if overflows else 1)).backward()
        theirs.step(optimizer)
        theirs.update()
        if step >= 1:
            ours.update(overflows)
            assert ours.state_dict() == theirs.state_dict()
            assert ours.scale(weight) == theirs.scale(weight) == 1 / ours.inverse()
    assert ours.state_dict()["scale"] == 4


def test_only_a_disabled_one_has_an_empty_state():
    enabled, disabled = (LossScale("cpu", enabled=each) for each in (True, False))
    disabled.load_state_dict(enabled.state_dict())
    assert disabled.state_dict() == {} and disabled.scale(torch.ones(())) == 1
    with pytest.raises(ValueError, match="without loss scaling"):
        enabled.load_state_dict({})
