"""A run from start to end: resuming, training, evaluating, saving and stopping."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import dpar
from dpar import Communicator, InputError, JobError
from dpar.train import evaluation, output
from dpar.train.best import settle_best
from dpar.train.config import Config
from dpar.train.exactness import require_exactness
from dpar.train.hooks import Hooks
from dpar.train.job import Job
from dpar.train.progress import Row
from dpar.train.report.profiler import profiled
from dpar.train.report.reporter import Reporter, open_reporter
from dpar.train.state import RunState
from dpar.train.step import Stepper
from dpar.train.streams import StreamLoader
from dpar.train.tally import means
from dpar.train.timing import Stopwatch
from dpar.util.drift_schedule import is_drift_check_due

STOPPED = 75  # EX_TEMPFAIL: run the same command again.
_TIMING_EVERY_STEPS = 100
_CATCH_UP_EVERY_STEPS = 20


class _StopRequestedError(Exception):
    pass


def train(config: Config, comm: Communicator) -> int:
    """Run or resume the job that `config` describes, and return the exit code. Collective."""
    job = Job(config, comm)
    comm.together("checking the config", lambda: settle_best(job))
    require_exactness(job)
    with dpar.Checkpointer(
        config.output / output.CHECKPOINTS,
        comm,
        keep=config.checkpoint.keep,
        best=job.config.best.mode,
        window_mib=config.checkpoint.window_mib,
        from_rank_0=config.checkpoint.from_rank_0,
    ) as checkpointer:
        state = RunState(job, checkpointer)
        with closing(open_reporter(job, state.progress, state.folder)) as reporter:
            return _Loop(job, state, checkpointer, reporter).complete()


class _Loop:
    """Trains and evaluates in turn. What comes next follows from the saved state alone."""

    def __init__(
        self, job: Job, state: RunState, checkpointer: dpar.Checkpointer, reporter: Reporter
    ) -> None:
        self._job, self._config, self._comm = job, job.config, job.comm
        self._state, self._progress = state, state.progress
        self._checkpointer, self._reporter = checkpointer, reporter
        self._stepper, self._stopwatch = Stepper(job), Stopwatch(job.comm)
        self._hooks = Hooks(job, state, self._stepper)
        self._batches: Iterator[Any] | None = None  # The running epoch's.
        self._failure: JobError | None = None

    def complete(self) -> int:
        config, progress = self._config, self._progress
        rows_before = len(progress.rows)
        self._job.model.train()
        self._hooks.start()  # First, since a callback may set the sampler up.
        if not progress.steps and self._job.train_loader.epoch > progress.epoch:
            progress.start_epoch(self._job.train_loader.epoch)  # Saved after its last evaluation.
        try:
            with profiled(self._job, self._state.folder) as self._profiler_step:
                while self._is_evaluation_due() or not self._is_over():
                    if self._is_evaluation_due():
                        self._evaluate()
                    else:
                        self._train()
        except _StopRequestedError:
            self._state.save_for_stop()
            text = f"Stopped at step {progress.step}. Run it again to resume."
            self._reporter.end("stopped", text)
            return STOPPED
        finally:
            self._batches = None  # Lets go of the loader's workers.

        self._require_a_result()
        best_step = self._state.export()
        self._hooks.at_end()
        weights = "The weights" if best_step is None else f"The best weights, of step {best_step},"
        ending = "Finished" if progress.is_at_limit(config) else "Stopped early"
        if rows_before and len(progress.rows) == rows_before:
            ending = "This run had already ended, so nothing was trained"
        self._reporter.end("finished", f"{ending}. {weights} are in {config.output / output.MODEL}")
        return 0

    def _require_a_result(self) -> None:
        rows, config = self._progress.rows, self._config
        if rows and sum(row["skipped_steps"] for row in rows) == self._progress.step:
            problem = "no step had a finite gradient, so nothing was trained"
        elif (
            config.early_stopping and rows and all(r.get(config.best.metric) is None for r in rows)
        ):
            problem = f"{config.best.metric} was never finite, so no weights are the best"
        else:
            return
        fix = "Check the data for NaN, or lower the learning rate, and set a new output."
        raise JobError(f"{problem}. {fix}", on_every_rank=True)

    def _is_over(self) -> bool:
        progress, config = self._progress, self._config
        is_cut_short = progress.is_stopped_by_callback or progress.has_stalled(config)
        return is_cut_short or progress.is_at_limit(config)

    def _is_evaluation_due(self) -> bool:
        progress = self._progress
        has_ended_epoch = self._job.train_loader.epoch > progress.epoch
        return progress.steps > 0 and (has_ended_epoch or self._evaluates_after(progress.step))

    def _evaluates_after(self, step: int) -> bool:
        is_last = step == self._config.max_steps or self._progress.is_stopped_by_callback
        return is_last or _is_due(step, self._config.eval_every_steps)

    def _train(self) -> None:
        """Up to the next evaluation, or the end of the epoch."""
        job, progress, config = self._job, self._progress, self._config
        self._stopwatch = stopwatch = Stopwatch(self._comm)
        self._batches = self._batches or self._open_epoch()
        for parts in stopwatch.timed(self._batches):
            step = progress.step + self._stepper.unread + 1
            self._comm.set_step(step)
            self._stepper.step(parts)
            stopwatch.step_done()
            self._profiler_step()
            if job.callbacks.have("on_step"):
                self._hooks.after_step(step)
            checks_drift = is_drift_check_due(step, config.checks.drift_every_steps)
            saves = _is_due(step, config.checkpoint.every_steps)
            evaluates = self._evaluates_after(step)
            # On the CPU nothing is queued, so there is no reason to put this off.
            waits = job.device_type == "cpu" or _is_due(step, _CATCH_UP_EVERY_STEPS)
            if waits or checks_drift or saves or evaluates:
                self._catch_up()
            else:
                self._record()
            if checks_drift:
                job.optimizer.check_drift()
            if _is_due(stopwatch.steps, _TIMING_EVERY_STEPS):
                self._reporter.timing(stopwatch.split())
            if self._checkpointer.stop_requested():
                self._catch_up()
                raise _StopRequestedError
            if evaluates:
                return
            if saves:
                self._state.save()
            elif self._checkpointer.is_save_due and config.checkpoint.every_steps is None:
                self._catch_up()
                self._state.save_automatically()
                # This reads what the mark found, so it needs no check between the ranks.
                if self._checkpointer.stop_requested():
                    raise _StopRequestedError
        self._end_epoch()

    def _open_epoch(self) -> Iterator[Any]:
        loader, progress = self._job.train_loader, self._progress
        if isinstance(loader, StreamLoader) and loader.start_again_if_cut_otherwise():
            self._reporter.notice(
                f"The streams are cut for other ranks now, so this epoch starts again, and its "
                f"first {progress.epoch_samples} samples are trained on twice."
            )
            progress.start_epoch(progress.epoch)
            progress.restart_row()
            self._job.train_metrics.reset()
        return self._job.batches(loader)

    def _end_epoch(self) -> None:
        progress, self._batches = self._progress, None
        self._catch_up()
        if not progress.epoch_steps:
            source = "sampler" if self._job.has_sampler else "data stream"
            raise InputError(
                f"the {source} gave no batch in epoch {progress.epoch + 1}. It must start from "
                "the beginning each time, and with loader.drop_last fill at least one batch.",
                on_every_rank=True,
            )
        if not progress.steps:  # Its last step has been evaluated already.
            progress.start_epoch(self._job.train_loader.epoch)
            self._state.save()

    def _evaluate(self) -> None:
        """Add a row to the metrics, and save a checkpoint that it ranks."""
        job, progress = self._job, self._progress
        self._check_drift_if_last()
        with evaluation.evaluating(job):
            if (validation := evaluation.validate(job, self._goes_on)) is not None:
                row = self._row(validation)
                progress.add_row(row)
                job.train_metrics.reset()
                self._hooks.in_evaluation(progress.rows[-1])
        if validation is None:
            raise _StopRequestedError
        self._hooks.take_in_changes()
        if job.train_loader.epoch > progress.epoch:
            progress.start_epoch(job.train_loader.epoch)
        metric = progress.rows[-1].get(self._config.best.metric)
        self._state.save(metric)
        if self._comm.rank == 0:
            self._state.folder.write_text(output.METRICS, progress.metrics)
        self._reporter.row(progress.rows[-1])

    def _goes_on(self) -> bool:
        self._reporter.evaluating()
        return not self._checkpointer.stop_requested()

    def _row(self, validation: dict[str, float | None]) -> Row:
        job, progress, stopwatch = self._job, self._progress, self._stopwatch
        sums = progress.sums or [0.0] * (2 * len(job.measure_names))
        computed = job.train_metrics.compute(may_be_too_few=True)
        row: Row = {
            "epoch": progress.epoch + 1,
            "step": progress.step,
            **means(job.measure_names, sums, "train_", computed),
            **validation,
            "lr": float(job.optimizer.param_groups[0].get("lr", "nan")),
            "skipped_steps": progress.skipped,
        }
        self._reporter.timing(split := stopwatch.split())
        if stopwatch.steps:
            samples_per_step = stopwatch.samples / stopwatch.steps
            row["samples_per_s"] = round(1000 * samples_per_step / split.step_ms, 1)
            for name in ("data_ms", "compute_ms", "communication_ms"):
                row[name] = round(getattr(split, name), 3)
        return row

    def _check_drift_if_last(self) -> None:
        config = self._config
        is_last = self._job.train_loader.epoch == config.epochs or self._is_over()
        if config.checks.drift_every_steps and is_last:
            self._job.optimizer.check_drift()

    def _catch_up(self) -> None:
        """Record every step so far. Only then do all ranks know the same, and can fail together."""
        with self._stopwatch.computing():
            self._stepper.wait()
        self._record()
        if self._failure is not None:
            raise self._failure

    def _record(self) -> None:
        """Record the steps that the device has finished, without waiting for the others."""
        for result in self._stepper.results():
            self._stopwatch.samples += result.samples
            self._progress.add(result)
            self._reporter.step(result)
            if not result.applied:
                self._note_skipped_step()

    def _note_skipped_step(self) -> None:
        progress = self._progress
        self._reporter.notice(f"Skipped step {progress.step}: the gradient is not finite.")
        too_many = progress.skipped_in_a_row >= self._config.checks.max_nonfinite_steps
        if too_many and self._failure is None:
            self._failure = JobError(
                f"the gradient was not finite in {progress.skipped_in_a_row} steps in a row, up to "
                f"step {progress.step}. Check the data for NaN, or lower the learning rate "
                "and set a new output.",
                on_every_rank=True,
            )


def _is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
