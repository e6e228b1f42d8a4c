"""The epochs of a run: resuming, training, evaluating, saving and stopping."""

from contextlib import closing
from functools import partial

import torch

import dpar
from dpar import Communicator, InputError, JobError
from dpar.train import identity, output
from dpar.train.config import Config
from dpar.train.job import Job
from dpar.train.progress import Progress, Row
from dpar.train.report.profiler import profiled
from dpar.train.report.reporter import Reporter, open_reporter
from dpar.train.step import Stepper
from dpar.train.tally import Tally, means
from dpar.train.timing import Stopwatch
from dpar.util.seeding import random_state_kept

STOPPED = 75  # EX_TEMPFAIL: run the same command again.
_TIMING_EVERY_STEPS = 100
_CATCH_UP_EVERY_STEPS = 20


class _StopRequestedError(Exception):
    pass


def train(config: Config, comm: Communicator) -> int:
    """Run or resume the job that `config` describes, and return the exit code. Collective."""
    job = Job(config, comm)
    comm.together("checking the config", lambda: check_best_metric(job))
    with dpar.Checkpointer(
        config.output / output.CHECKPOINTS,
        comm,
        keep=config.checkpoint.keep,
        best=config.best.mode,
        window_mib=config.checkpoint.window_mib,
    ) as checkpointer:
        run = _Run(job, checkpointer)
        with closing(open_reporter(job, run.progress, run.folder)) as reporter:
            return run.complete(reporter)


def check_best_metric(job: Job) -> None:
    """Refuse a config whose `best.metric` is needed, but is not among the run's metrics."""
    config, prefixes = job.config, ["train_"] + ["val_"] * (job.validation_loader is not None)
    known = [prefix + name for prefix in prefixes for name in job.measure_names]
    wanted = config.early_stopping is not None or config.best.metric != "val_loss"
    if wanted and config.best.metric not in known:
        raise config.error(
            "best.metric", f"this run has no {config.best.metric}. Choose from {', '.join(known)}."
        )


class _Run:
    def __init__(self, job: Job, checkpointer: dpar.Checkpointer) -> None:
        """Takes up the newest checkpoint, if there is one."""
        self._job, self._config, self._checkpointer = job, job.config, checkpointer
        self._comm = job.comm
        self._identity = self._comm.together("reading the data", lambda: identity.of(job))
        self.progress, self.folder = Progress(), output.Folder(job.config.output, checkpointer)
        self._objects = {
            "model": job.model,
            "optimizer": job.optimizer,
            "scheduler": job.schedule,
            "scaler": job.scaler,
            "loader": job.train_loader,
            "progress": self.progress,
        }
        check = partial(identity.require_same_run, job, self._identity)
        resumed = checkpointer.restore(check, **self._objects) is not None
        self._stepper = Stepper(job)
        self._failure: JobError | None = None

        def prepare_output() -> None:
            if not resumed:
                output.require_unused(self._config.output)
            self.folder.write_description(self._config, self._identity["data"])
            self.folder.write_text(output.METRICS, self.progress.metrics)

        self._comm.on_rank_0("preparing the output", prepare_output)

    def complete(self, reporter: Reporter) -> int:
        config, progress = self._config, self.progress
        epochs_before = progress.epoch
        try:
            with profiled(self._job, self.folder) as self._profiler_step:
                while progress.epoch < config.epochs and not progress.has_stalled(config):
                    self._epoch(reporter)
        except _StopRequestedError:
            self._save()
            self._checkpointer.wait()
            reporter.end("stopped", f"Stopped at step {progress.step}. Run it again to resume.")
            return STOPPED

        self._checkpointer.wait()
        weights = "The weights"
        if config.early_stopping is not None:
            step = self._checkpointer.restore(best=True, model=self._job.model)
            weights = weights if step is None else f"The best weights, of step {step},"
        state = self._job.model.state_dict()
        self._comm.on_rank_0("saving the model", lambda: self.folder.write_model(state))
        ending = "Finished" if progress.epoch == config.epochs else "Stopped early"
        if progress.epoch == epochs_before:
            ending = "This run had already ended, so nothing was trained"
        reporter.end("finished", f"{ending}. {weights} are in {config.output / output.MODEL}")
        return 0

    def _epoch(self, reporter: Reporter) -> None:
        job, progress, stopwatch = self._job, self.progress, Stopwatch(self._job.comm)
        if job.train_loader.epoch == progress.epoch:  # Else the job was stopped while evaluating.
            self._train(reporter, stopwatch)
        # Evaluation that draws random numbers must not shift those of a run stopped during it.
        with random_state_kept(job.comm.device):
            validation = self._evaluate(reporter)
        sums = progress.sums or [0.0] * (2 * len(job.measure_names))
        row: Row = {
            "epoch": progress.epoch + 1,
            "step": progress.step,
            **means(job.measure_names, sums, "train_"),
            **validation,
            "lr": float(job.optimizer.param_groups[0].get("lr", "nan")),
            "skipped_steps": progress.skipped,
        }
        split = stopwatch.split()
        if stopwatch.steps:
            row["samples_per_s"] = round(
                1000 * stopwatch.samples / stopwatch.steps / split.step_ms, 1
            )
            for name in ("data_ms", "compute_ms", "communication_ms"):
                row[name] = round(getattr(split, name), 3)
        progress.finish_epoch(row)
        self._save(row.get(self._config.best.metric))
        if self._comm.rank == 0:
            self.folder.write_text(output.METRICS, progress.metrics)
        reporter.timing(split)
        reporter.epoch(row)

    def _train(self, reporter: Reporter, stopwatch: Stopwatch) -> None:
        job, progress, config = self._job, self.progress, self._config
        job.model.train()
        if progress.steps and not job.train_loader.state_dict()["batches_done"]:
            reporter.notice(
                f"The streams are cut for other ranks now, so this epoch starts again, and its "
                f"first {progress.samples} samples are trained on twice. A stream of samples "
                "(`loader.stream: samples`) resumes on any number of ranks."
            )
            progress.restart_epoch()
        for parts in stopwatch.timed(job.train_loader.steps(self._config.micro_batches)):
            step = progress.step + self._stepper.unread + 1
            self._comm.set_step(step)
            self._stepper.step(parts)
            stopwatch.step_done()
            self._profiler_step()
            checks_drift = _is_due(step, config.checks.drift_every_steps)
            saves = _is_due(step, config.checkpoint.every_steps)
            # On the CPU nothing is queued, so there is no reason to put this off.
            on_cpu = job.device_type == "cpu"
            if on_cpu or checks_drift or saves or _is_due(step, _CATCH_UP_EVERY_STEPS):
                self._catch_up(reporter, stopwatch)
            else:
                self._record_results(reporter, stopwatch)
            if checks_drift:
                job.optimizer.check_drift()
            if _is_due(stopwatch.steps, _TIMING_EVERY_STEPS):
                reporter.timing(stopwatch.split())
            if self._checkpointer.stop_requested():
                self._catch_up(reporter, stopwatch)
                raise _StopRequestedError
            if saves:
                self._save()
        self._catch_up(reporter, stopwatch)
        if not progress.steps:
            raise InputError(
                f"the data stream gave no batch in epoch {progress.epoch + 1}. It must start from "
                "the beginning each time, and with loader.drop_last fill at least one batch.",
                on_every_rank=True,
            )
        if config.checks.drift_every_steps and progress.epoch + 1 == config.epochs:
            job.optimizer.check_drift()

    @torch.no_grad()
    def _evaluate(self, reporter: Reporter) -> dict[str, float | None]:
        job, tally = self._job, Tally()
        if job.validation_loader is None:
            return {}
        job.optimizer.wait_for_parameters()  # Evaluation may read them without waiting.
        if job.comm.size > 1:  # Unsynchronised statistics differ, and rank 0's are what is saved.
            dpar.copy_from_rank_0(dict(job.model.named_buffers()), job.comm)
        job.model.eval()
        job.validation_loader.epoch = 0
        for parts in job.validation_loader.steps(self._config.micro_batches):
            for batch, samples in parts:
                if samples:
                    tally.add(job.measure(batch))
            reporter.evaluating()
            if self._checkpointer.stop_requested():
                raise _StopRequestedError
        return means(job.measure_names, tally.over_ranks(job).tolist(), "val_")

    def _save(self, metric: float | None = None) -> None:
        self._checkpointer.save(
            self.progress.step, metric=metric, run=self._identity, **self._objects
        )

    def _catch_up(self, reporter: Reporter, stopwatch: Stopwatch) -> None:
        """Record every step so far. Only then do all ranks know the same, and can fail together."""
        with stopwatch.computing():
            self._stepper.wait()
        self._record_results(reporter, stopwatch)
        if self._failure is not None:
            raise self._failure

    def _record_results(self, reporter: Reporter, stopwatch: Stopwatch) -> None:
        """Record the steps that the device has finished, without waiting for the others."""
        for result in self._stepper.results():
            stopwatch.samples += result.samples
            self.progress.add(result)
            reporter.step(result)
            if not result.applied:
                self._note_skipped_step(reporter)

    def _note_skipped_step(self, reporter: Reporter) -> None:
        progress = self.progress
        reporter.notice(f"Skipped step {progress.step}: the gradient is not finite.")
        too_many = progress.skipped_in_a_row >= self._config.checks.max_nonfinite_steps
        if too_many and self._failure is None:
            self._failure = JobError(
                f"the gradient was not finite in {progress.skipped_in_a_row} steps in a row, up to "
                f"step {progress.step}. Check the data for NaN, or lower the learning rate "
                "and set a new output.",
                on_every_rank=True,
            )


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
