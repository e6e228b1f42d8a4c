"""Calls the callbacks at each point of a run, and takes in what they have done."""

from contextlib import nullcontext

from dpar.train.callbacks import Run
from dpar.train.job import Job
from dpar.train.progress import Row
from dpar.train.state import RunState
from dpar.train.step import Stepper


class Hooks:
    """The points at which callbacks run. Every method is collective."""

    def __init__(self, job: Job, state: RunState, stepper: Stepper) -> None:
        self._job, self._state, self._stepper = job, state, stepper
        self._watch = job.data.watch()
        self._run = Run(
            step=0,
            epoch=1,
            model=job.model,
            optimizer=job.optimizer,
            comm=job.comm,
            output=job.config.output,
            config=job.config.resolved(),
            stop=job.callbacks.ask_to_stop,
        )

    def start(self) -> None:
        state, progress = self._state, self._state.progress
        if not self._job.config.callbacks:
            return
        was_stopped = progress.is_stopped_by_callback
        with state.trained.kept_as_loaded() if state.is_resumed else nullcontext():
            self._call("on_start", progress.step, progress.epoch_of_last_step)
        self._job.model.train()
        self.take_in_changes()
        state.trained.note_trained()
        self._stepper.follow_optimizer()  # It may have step hooks now.
        if progress.is_before_on_step:
            self.after_step(progress.step)
        if progress.is_stopped_by_callback and not was_stopped:
            state.save()

    def after_step(self, step: int) -> None:
        self._state.progress.is_before_on_step = False
        self._call("on_step", step, self._state.progress.epoch + 1)
        self.take_in_changes()
        self._job.model.train()  # As after a resume.

    def in_evaluation(self, row: Row) -> None:
        """Call `take_in_changes` once the model has training's weights again."""
        self._call("on_evaluation", row["step"], row["epoch"], row)

    def at_end(self) -> None:
        self._call("on_end", self._state.progress.step, self._state.progress.epoch_of_last_step)

    def take_in_changes(self) -> None:
        if self._job.config.callbacks and self._state.trained.follow(self._run.step):
            self._stepper.follow_optimizer()

    def _call(self, hook: str, step: int, epoch: int, *arguments: Row) -> None:
        callbacks, run = self._job.callbacks, self._run
        run.step, run.epoch = step, epoch
        if not callbacks.have(hook):
            return
        with self._watch.passing_changes_on() if self._watch else nullcontext():
            is_stopping = callbacks.call(hook, run, *arguments)
        if is_stopping and hook != "on_end":
            self._state.progress.is_stopped_by_callback = True
