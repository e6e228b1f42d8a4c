"""The errors whose message is meant to be read without a traceback."""

from typing import TypeVar

Error = TypeVar("Error", "InputError", "JobError")


class InputError(ValueError):
    """A config, a data file or a checkpoint is unusable. Commands exit with code 2."""

    on_every_rank = False


class JobError(RuntimeError):
    """The job cannot start or go on. Commands exit with code 1."""

    on_every_rank = False


class MismatchError(JobError):
    """The ranks did different things. Every rank raises it, before any data is mixed."""

    on_every_rank = True


def on_every_rank(error: Error) -> Error:
    """Mark an error that all ranks raise at once, so that it is shown without a rank's name."""
    error.on_every_rank = True
    return error
