"""The errors whose message is meant to be read without a traceback."""


class _Explained(Exception):
    def __init__(self, *args: object, on_every_rank: bool = False) -> None:
        super().__init__(*args)
        self.on_every_rank = on_every_rank


class InputError(_Explained, ValueError):
    """A config, a data file or a checkpoint is unusable. Left uncaught, the job exits with 2.

    Pass `on_every_rank=True` if all ranks raise it at once. It is then shown without a rank's name.
    """


class JobError(_Explained, RuntimeError):
    """The job cannot start or go on. Left uncaught, the job exits with 1.

    It takes `on_every_rank` as InputError does.
    """


class RetryableError(InputError, JobError):
    """Input is unusable for a reason that may pass, so the job exits with 1 and can be retried."""


class MismatchError(JobError):
    """The ranks did different things. Every rank raises it, before any data is mixed."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args, on_every_rank=True)
