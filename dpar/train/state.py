"""All that a run keeps: its checkpoints, its output folder and its final weights."""

from typing import Any

import numpy as np
from torch import nn

from dpar import Checkpointer, copy_from_rank_0
from dpar.train import adapter, evaluation, identity, output, probabilities, weights
from dpar.train.finite import FiniteCheck
from dpar.train.job import Job
from dpar.train.loss_state import SavedLoss
from dpar.train.progress import Progress
from dpar.train.unfreezing import TrainedParameters


class RunState:
    """Takes up the newest checkpoint, if there is one. Every method is collective."""

    def __init__(self, job: Job, checkpointer: Checkpointer) -> None:
        self._job, self._checkpointer = job, checkpointer
        config, comm = job.config, job.comm
        self._identity = identity.of(job)
        self.progress, self.folder = Progress(), output.Folder(config.output, checkpointer)
        self.trained = TrainedParameters(job)
        if not config.callbacks:
            self.trained.note_trained()
        loss = job.objective.loss_module
        self._loss = None if loss is None else SavedLoss(loss)
        self._finite = FiniteCheck(job.modules)
        self._objects = {  # They load in this order.
            "model": job.model,
            "loss": loss,
            "trained": self.trained if config.callbacks else None,
            "optimizer": job.optimizer,
            "scheduler": job.schedule,
            "scaler": job.scaler,
            "ema": job.average,
            "loader": job.train_loader,
            "metrics": job.train_metrics if job.objective.stateful else None,
            "callbacks": job.callbacks if config.callbacks else None,
            "progress": self.progress,
        }
        self._saved_step: int | None = None
        self.is_resumed = checkpointer.restore(self._check, **self._objects) is not None
        job.set_optimizer_mode(training=True)
        comm.on_rank_0("preparing the output", self._prepare_output)

    def save(self, metric: float | None = None) -> None:
        step = self._saved_step = self.progress.step
        if self._job.config.checks.drift_every_steps:  # Or a resume would carry on from rank 0's.
            self._job.optimizer.check_drift()
        self._checkpointer.save(step, metric=metric, run=self._identity, **self._objects_to_save())

    def save_automatically(self) -> None:
        """For a save that is due. It has no drift check, since mending would change the run."""
        step = self._saved_step = self.progress.step
        self._checkpointer.mark(step, run=self._identity, **self._objects_to_save())

    def save_for_stop(self) -> None:
        """Return once this step is on the disk."""
        if self._saved_step != self.progress.step:
            self.save()
        self._checkpointer.wait()

    def _objects_to_save(self) -> dict[str, Any]:
        """Where only rank 0's counts, only that is saved, so that the run resumes at any size."""
        job, comm, objects = self._job, self._job.comm, dict(self._objects)
        if comm.rank > 0:  # Only rank 0 updates them.
            objects["metrics"] = None
        if job.average is not None and (
            job.config.checks.local_buffers or not job.config.sync_batchnorm
        ):
            copy_from_rank_0(job.average.statistics(), comm)
        if self._loss and not comm.allreduce(np.array(self._loss.is_worth_saving()), "max"):
            del objects["loss"]
        return objects

    def export(self) -> int | None:
        """Leave the final weights in the model, and write them. Return their step, if the best."""
        job, config = self._job, self._job.config
        self._checkpointer.wait()
        step = None if config.early_stopping is None else self._restore_best()
        self.trained.note_trained()
        evaluation.use_final_weights(job)
        # As it was validated. The mode matters to a layer whose eval() merges its weights.
        _set_mode(job.model, training=job.validation_loader is None)
        job.comm.together("checking the weights", self._finite.require)
        only = self.trained.ever if config.export == "trained" else None
        state = job.model.state_dict()  # On every rank, since the user's may be collective.

        def write() -> None:
            weights.export(job.model, state, self.folder, only)
            if self._loss is not None:
                self._loss.export(self.folder, self.trained.ever, only is not None)
            adapter.export(job, self.trained.ever, self.folder)

        job.comm.on_rank_0("saving the model", write)
        job.model.eval()
        return step

    def _restore_best(self) -> int | None:
        job = self._job
        optimizer = job.optimizer if job.optimizer_has_modes else None

        def check(states: dict[str, Any]) -> None:
            self._take_saved_mode(states)
            self._fill_in_loss(states, optimizer)
            if optimizer is not None and "trained" in states:
                self.trained.drop_groups_added_since(states["trained"])

        objects = {name: self._objects[name] for name in ("model", "loss", "ema")}
        return self._checkpointer.restore(check, best=True, **objects, optimizer=optimizer)

    def _check(self, states: dict[str, Any]) -> None:
        if "run" in states:
            probabilities.add_options(states["run"]["config"], self._job.config)
        identity.require_same_run(self._job, self._identity, states)
        self._take_saved_mode(states)
        self._fill_in_loss(states, self._job.optimizer)
        states.setdefault("metrics", {})  # An earlier release took every metric for a mean.

    def _fill_in_loss(self, states: dict[str, Any], optimizer: Any) -> None:
        if self._loss is not None and "loss" not in states:
            self._loss.fill_in(states, optimizer)
            if "trained" in states:
                states["trained"]["frozen"] += self.trained.frozen_in_loss()

    def _take_saved_mode(self, states: dict[str, Any]) -> None:
        """The release whose progress has no `epoch` saved in eval mode, once it validated."""
        progress, has_validated = states["progress"], False
        if "epoch" not in progress and self._job.validation_loader is not None:
            is_evaluating = states["loader"]["epoch"] > progress["metrics"].count("\n")
            has_validated = is_evaluating or not progress["steps"]
        _set_mode(self._job.model, training=not has_validated)

    def _prepare_output(self) -> None:
        job, config = self._job, self._job.config
        if not self.is_resumed:
            output.require_unused(config.output, *[output.ADAPTER] * adapter.is_exported(job))
            adapter.try_export(job)
        self.folder.write_description(config, self._identity["data"])
        self.folder.write_text(output.METRICS, self.progress.metrics)


def _set_mode(model: nn.Module, *, training: bool) -> None:
    """By the method of that name, since a model may override either."""
    if model.training != training:
        (model.train if training else model.eval)()
