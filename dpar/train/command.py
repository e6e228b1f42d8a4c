"""What the commands share: arguments, start-up, and one message and exit code for each failure."""

import argparse
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from dpar import Communicator, InputError, JobError, create_communicator
from dpar.host import detect_launch
from dpar.util.text import say

if TYPE_CHECKING:
    from dpar.train.config import Config

_usual_format = warnings.formatwarning


def config_parser(command: str, description: str) -> argparse.ArgumentParser:
    """A parser for `python -m command`, with the config file and its overrides."""
    parser = argparse.ArgumentParser(f"mpiexec -n N python -m {command}", description=description)
    parser.add_argument("config", type=Path, help="a YAML file")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="dotted.key=value", help="replaces a value"
    )
    return parser


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Help and usage errors come once a host, rather than once a rank."""
    launch = detect_launch()
    if launch is None or launch.local_rank == 0:
        return parser.parse_intermixed_args()
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        try:
            return parser.parse_intermixed_args()
        except SystemExit as stop:
            time.sleep(2 if stop.code else 0)  # Or the launcher may kill the rank that speaks.
            raise


def run_command(
    main: Callable[[Communicator], int], progress_timeout: float | None = None
) -> NoReturn:
    """Run `main` with a plain communicator, on which the ranks can agree about their input."""
    # Leaving this block by sys.exit, as a user's model or data may, ends the job with that code.
    with create_communicator("mpi", device="cpu", progress_timeout=progress_timeout) as comm:
        if comm.rank != 0:
            warnings.simplefilter("ignore")  # Rank 0 has the same ones.
        warnings.formatwarning = _format_warning
        try:
            code = _without_secrets(lambda: main(comm))
        except (InputError, JobError) as error:
            if comm.size > 1 and not error.on_every_rank:
                raise  # The others may be anywhere, so the job has to be aborted.
            if comm.rank == 0:
                say(str(error))
            code = 1 if isinstance(error, JobError) else 2
        sys.exit(code)


def _without_secrets(main: Callable[[], int]) -> int:
    """Any library's error may quote an option, as a database driver's does its URL."""
    from dpar.train.config.secrets import scrubbed

    try:
        return main()
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        if scrubbed(text) == text:
            raise
        if isinstance(error, InputError | JobError):
            error.args = (scrubbed(str(error)),)
            raise error from None
        raise JobError(scrubbed(text)).with_traceback(error.__traceback__) from None


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: Any = None
) -> str:
    """A line of dpar's own code would tell the user nothing."""
    from dpar.train.config.secrets import scrubbed

    message = scrubbed(str(message))
    if Path(filename).is_relative_to(Path(__file__).parents[1]):
        return f"dpar: warning: {message}\n"
    return _usual_format(message, category, filename, lineno, line)


def agree_on_config(comm: Communicator, path: Path, overrides: list[str]) -> "Config":
    """Read the config on every rank, and require that all read the same. Collective."""
    from dpar.train.config import load_config
    from dpar.train.config.messages import flattened

    config = comm.together("reading the config", lambda: load_config(path, overrides))
    fix = "Give every rank the same file and arguments."
    settings = [f"{key} is {value!r}" for key, value in flattened(config.resolved())]
    comm.require_same("the config", settings, fix)
    return config


def connect(config: "Config", progress_timeout: float | None = None) -> Communicator:
    """The communicator that `config` asks for. Collective."""
    return create_communicator(
        config.backend,
        timeout=config.timeout_s,
        device=config.device,
        exclude_gpus=config.gpus.exclude,
        lock_gpus=config.gpus.lock,
        progress_timeout=progress_timeout,
        logical_ranks=config.logical_ranks,
    )
