"""The wording of reports about several ranks."""

from collections import defaultdict
from collections.abc import Mapping
from textwrap import indent
from typing import NamedTuple

from dpar.util.text import listing

_STACKS_SHOWN = 2


class Status(NamedTuple):
    """One rank's answer to a watchdog's question."""

    sequence: int
    recent: tuple[tuple[int, str], ...]
    stack: str


def sides(texts: Mapping[str, str]) -> str:
    """One entry for each distinct text, after the names of the ranks that hold it."""
    holders = defaultdict(list)
    for name, text in texts.items():
        holders[text].append(name)
    return "\n".join(
        f"  {listing(names)}: {text}".replace(" \n", "\n") for text, names in holders.items()
    )


def stall_cause(sequence: int, statuses: Mapping[str, Status | None]) -> str:
    """Which ranks hold up collective number `sequence`, given their answers by name."""
    silent = [name for name, status in statuses.items() if status is None]
    late = [name for name, status in statuses.items() if status and status.sequence < sequence]
    causes = []
    if late:
        causes.append(f"Stalled before reaching it: {listing(late)}.")
    if silent:
        causes.append(
            f"No answer from {listing(silent)}: the link or host is down, or the process is "
            "stopped or holds the GIL."
        )
    return " ".join(causes) or (
        "Every rank reached it, but the transfer does not finish: check the network and the GPUs."
    )


def stall_details(sequence: int, statuses: Mapping[str, Status | None]) -> str:
    """The ranks' recent collectives, and the stacks of those that are late."""
    answers = {name: status for name, status in statuses.items() if status is not None}
    histories = {
        name: "".join(f"\n    {number}. {collective}" for number, collective in status.recent)
        for name, status in answers.items()
    }
    late = [(name, status) for name, status in answers.items() if status.sequence < sequence]
    stacks = [
        f"Python stack of {name}:\n{indent(status.stack.rstrip(), '  ')}"
        for name, status in (late or list(answers.items()))[:_STACKS_SHOWN]
    ]
    return "\n".join(["Recent collectives:", sides(histories), *stacks])
