"""The command line, which the launcher and each rank both read."""

import argparse
import importlib.util
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dpar.adapters.job import START_UP_S

_FOR_TRAINING = ["dpar.train.loop", "dpar.train.check", "tensorboardX"]
_HOST = re.compile(r"(\w[\w.@-]*)(?::([1-9]\d*))?", re.ASCII)


class Host(NamedTuple):
    """One entry of --hosts. Without `slots`, it gets an equal share of the ranks."""

    name: str
    slots: int | None


def make_parser() -> argparse.ArgumentParser:
    """Options come before the script, and all that follows it is the script's."""
    parser = argparse.ArgumentParser(
        "python -m dpar.run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENTS ...]",
        description="Run a torchrun, Horovod or dpar script on several ranks. Under srun or "
        "mpiexec, leave out -n.",
        epilog="The exit code is the job's. SIGQUIT (Ctrl-\\) prints every rank's stack.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-n", "-np", dest="ranks", type=_count, metavar="N", help="start this many ranks in all")
    add("--hosts", type=_hosts, default=[], metavar="A[:SLOTS],B", help="default: this host")
    add(
        "--max-restarts",
        type=_rank,
        default=0,
        metavar="K",
        help="start the job again after up to this many failures (default: 0)",
    )
    add(
        "--min-ranks",
        type=_count,
        metavar="M",
        help="go on without hosts that do not answer, if that leaves this many ranks",
    )
    add(
        "--host-timeout",
        type=_seconds,
        default=10,
        metavar="S",
        help="seconds of silence after which a host is lost (default: 10)",
    )
    add(
        "--preload",
        type=lambda text: text.replace(",", " ").split(),
        metavar="MODULE,...",
        help="import these once on each host, so that a restart need not",
    )
    add(
        "--backend",
        choices=["dpar", "torch"],
        default="dpar",
        help='what serves init_process_group("gloo") and "nccl" (default: dpar)',
    )
    add("--label", action="store_true", help="begin each line of output with its rank")
    add("--log-dir", type=Path, metavar="DIR", help="also append output to DIR/rank-N.log")
    add(
        "--debug-rank",
        type=_rank,
        default=0,
        metavar="R",
        help="the rank that stops at breakpoint(), and reads the terminal (default: 0)",
    )
    add(
        "--grace",
        type=_seconds,
        default=60,
        metavar="S",
        help="seconds to save in after Ctrl-C or SIGTERM (default: 60)",
    )
    add(
        "--start-timeout",
        type=_seconds,
        default=START_UP_S,
        metavar="S",
        help=f"seconds to wait for all ranks to start (default: {START_UP_S})",
    )
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Exits with 2 and a message if `words` are wrong."""
    parser = make_parser()
    options, unknown = parser.parse_known_args(words)
    if unknown:
        parser.error(
            f"unknown option {unknown[0]}. In place of torchrun's or horovodrun's options, give "
            "-n, the number of ranks in all, and --hosts."
        )
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("name a script, or a module after -m")
    if not options.is_module and not Path(options.command[0]).exists():
        parser.error(f"there is no script {options.command[0]} in {Path.cwd()}")
    try:
        options.all_hosts = _with_slots(options.hosts, options.ranks)
    except ValueError as error:
        parser.error(str(error))
    if options.hosts:
        options.ranks = options.ranks or sum(host.slots for host in options.all_hosts)
        options.hosts = fill(options.all_hosts, options.ranks)
    if problem := _supervision_problem(options):
        parser.error(problem)
    for name in options.preload or []:
        if not importlib.util.find_spec(name.partition(".")[0] or "?"):
            parser.error(f"--preload names {name}, which is not installed")
    if options.preload is None:
        trains = options.is_module and options.command[0] == "dpar.train"
        options.preload = _FOR_TRAINING if trains and options.max_restarts else []
    if options.ranks is not None and options.debug_rank >= options.ranks:
        parser.error(f"--debug-rank must be below the number of ranks, {options.ranks}")
    return options


def fill(hosts: Sequence[Host], ranks: int) -> list[Host]:
    """The hosts that get some of up to `ranks` ranks, each with its number, in order."""
    placed = []
    for host in hosts:
        if taken := min(host.slots or 0, ranks):
            placed.append(Host(host.name, taken))
            ranks -= taken
    return placed


def _with_slots(hosts: Sequence[Host], ranks: int | None) -> list[Host]:
    slots = [host.slots for host in hosts if host.slots is not None]
    if not slots and ranks is not None:
        slots = [len(range(index, ranks, len(hosts))) for index in range(len(hosts))]
    if len(slots) < len(hosts):
        raise ValueError("give every host its slots, as in --hosts a:4,b:4, or give none and -n")
    if hosts and (ranks or 0) > sum(slots):
        raise ValueError(f"-n is {ranks}, but --hosts has only {sum(slots)} slots")
    return [Host(host.name, count) for host, count in zip(hosts, slots, strict=True) if count]


def _supervision_problem(options: argparse.Namespace) -> str | None:
    if options.min_ranks and not (options.hosts and options.max_restarts):
        return "--min-ranks needs --hosts and --max-restarts"
    if options.min_ranks and options.min_ranks > options.ranks:
        return f"--min-ranks cannot exceed the number of ranks, {options.ranks}"
    return None


def _hosts(text: str) -> list[Host]:
    hosts = []
    for entry in filter(None, map(str.strip, text.split(","))):
        if not (match := _HOST.fullmatch(entry)):
            raise argparse.ArgumentTypeError(f"{entry!r} is not a HOST or HOST:SLOTS")
        hosts.append(Host(match[1], int(match[2]) if match[2] else None))
    if not hosts:
        raise argparse.ArgumentTypeError("name at least one host")
    return hosts


def _rank(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not _rank(text):
        raise argparse.ArgumentTypeError("a job needs at least one rank")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
    return seconds
