"""The errors whose message is meant to be read without a traceback."""


class InputError(ValueError):
    """A config, a data file or a checkpoint is unusable. Commands exit with code 2."""

    on_every_rank = False


class JobError(RuntimeError):
    """The job cannot start or go on. Commands exit with code 1."""

    on_every_rank = False


class MismatchError(JobError):
    """The ranks did different things. Every rank raises it, before any data is mixed."""

    on_every_rank = True
