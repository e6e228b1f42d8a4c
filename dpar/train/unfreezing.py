"""Follows what callbacks do to the set of trained parameters, and repeats it on a resume.

A resumed job builds its model and optimizer as they were at step 0. The saved state of the
optimizer and the schedule fits them only once they have the same parameter groups again.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from dpar.train import components
from dpar.train.job import Job


class TrainedParameters:
    """`ever` holds those that the optimizer has been free to change at some step."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._by_name = dict(job.modules.named_parameters())
        self._names = {each: name for name, each in self._by_name.items()}
        self._first_groups = len(job.optimizer.param_groups)
        self._rates = list(job.first_rates)  # Each group's, before a schedule changed it.
        self._frozen_at_first = {each for each in self._names if not each.requires_grad}
        self._flags = self._current_flags()
        self.ever: set[Tensor] = set()

    def follow(self, step: int) -> bool:
        """Take in the changes since the last call. Return whether the groups changed. Collective.

        A parameter that was unfrozen, and is in no group, joins a new one.
        """
        job, flags = self._job, self._current_flags()
        has_changed = flags != self._flags or len(self._rates) != len(job.optimizer.param_groups)
        if not job.comm.allreduce(np.array(has_changed), "max"):
            return False
        job.comm.require_same(
            "what the callbacks have frozen",
            [f"{name} has requires_grad={p.requires_grad}" for name, p in self._by_name.items()],
            "Freeze and unfreeze on every rank.",
        )
        self._flags, members = flags, set(self._job.optimized_parameters)
        thawed = (p for p in self._names if p.requires_grad and p in self._frozen_at_first)
        if new := [each for each in thawed if each not in members]:
            job.optimizer.add_param_group({"params": self._as_the_optimizer_wants(new)})
        has_new_groups = len(self._rates) != len(job.optimizer.param_groups)
        if has_new_groups:
            self._extend_schedule(step)
            job.set_optimizer_mode(training=True)
        self.note_trained()
        return has_new_groups

    def note_trained(self) -> None:
        """The next step will train those that are not frozen now."""
        members = set(self._job.optimized_parameters)
        self._add([each for each in self._names if each.requires_grad and each in members])

    @contextmanager
    def kept_as_loaded(self) -> Iterator[None]:
        """For `on_start` on a resume. The checkpoint has what it froze or added, and all since."""
        optimizer, members = self._job.optimizer, set(self._job.optimized_parameters)
        own = {key: each for key, each in vars(optimizer).items() if key == "add_param_group"}
        add = optimizer.add_param_group

        def add_if_new(group: dict[str, Any]) -> None:
            given = [group["params"]] if isinstance(group["params"], Tensor) else [*group["params"]]
            if not members.issuperset(
                each[1] if isinstance(each, tuple) else each for each in given
            ):
                add({**group, "params": given})

        optimizer.add_param_group = add_if_new
        yield
        del optimizer.add_param_group
        vars(optimizer).update(own)
        self._apply_flags()

    def _apply_flags(self) -> None:
        for each, flag in zip(self._names, self._flags, strict=True):
            each.requires_grad_(flag)

    def frozen_in_loss(self) -> list[str]:
        """The names of the loss's parameters that it builds frozen."""
        of_loss = self._frozen_at_first.difference(self._job.model.parameters())
        return [name for name, each in self._by_name.items() if each in of_loss]

    def drop_groups_added_since(self, state: Mapping[str, Any]) -> None:
        """So that the optimizer can go back to the checkpoint that `state` is from."""
        del self._job.optimizer.param_groups[self._first_groups + len(state["groups"]) :]

    def state_dict(self) -> dict[str, Any]:
        added = self._job.optimizer.param_groups[self._first_groups :]
        if not all(each in self._names for group in added for each in group["params"]):
            raise self._job.config.error(
                "callbacks",
                "one gave the optimizer a parameter that the model did not have at the start, so "
                "the run could not resume. Build it into the model, frozen.",
            )
        return {
            "frozen": [name for name, each in self._by_name.items() if not each.requires_grad],
            "ever": [name for name, each in self._by_name.items() if each in self.ever],
            "groups": [[self._names[each] for each in group["params"]] for group in added],
            "rates": self._rates,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load this before the optimizer, the schedule and the average. Collective."""
        frozen, optimizer = set(state["frozen"]), self._job.optimizer
        self._flags = [name not in frozen for name in self._by_name]
        self._apply_flags()
        for names in state["groups"]:
            parameters = [self._by_name[name] for name in names]
            optimizer.add_param_group({"params": self._as_the_optimizer_wants(parameters)})
        self._rates = list(state["rates"])
        if state["groups"]:
            self._extend_schedule(0)
        self._add([self._by_name[name] for name in state["ever"]])

    def _add(self, parameters: list[Any]) -> None:
        self.ever.update(parameters)
        if self._job.average is not None:
            self._job.average.follow(parameters)

    def _extend_schedule(self, step: int) -> None:
        """A scheduler takes no new groups. So build it again, and run it up to `step`."""
        job, groups = self._job, self._job.optimizer.param_groups
        self._rates += map(components.rate_of, groups[len(self._rates) :])
        if job.schedule is None:
            return
        for group, rate in zip(groups, self._rates, strict=True):
            group.pop("initial_lr", None)
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        schedule: Any = components.build_schedule(job.config, job.optimizer, job.total_steps)
        for _ in range(step):
            schedule.step()
        vars(job.schedule).update(vars(schedule))  # In place, since a restore holds the object.

    def _as_the_optimizer_wants(self, parameters: list[Any]) -> list[Any]:
        has_names = "param_names" in self._job.optimizer.param_groups[0]
        return [(self._names[each], each) for each in parameters] if has_names else parameters

    def _current_flags(self) -> list[bool]:
        return [each.requires_grad for each in self._names]
