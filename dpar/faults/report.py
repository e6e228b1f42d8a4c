"""The wording of reports about several ranks."""

import math
from collections import defaultdict
from collections.abc import Mapping
from textwrap import indent
from typing import NamedTuple

from dpar.util.text import listing

SAME_ORDER = "Every rank must run the same collectives in the same order."
_STACKS_SHOWN = 2
_DISTINCT_STACKS_SHOWN = 16


class Status(NamedTuple):
    """One rank's answer to a watchdog's question."""

    sequence: int
    recent: tuple[tuple[int, str], ...]
    stack: str
    waits: tuple[str, ...]  # What it is waiting in, on any communicator.
    calls: dict[int, str]  # By number: its latest collective, and any that no check has compared.


class Stillness(NamedTuple):
    """One rank's answer to the question whether the job stands still."""

    count_s: float  # What counts towards the limit, which is less if the rank has been working.
    since_s: float  # The whole time since it advanced.
    has_left: bool
    where: str
    stack: str


def sides(texts: Mapping[str, str]) -> str:
    """One entry for each distinct text, after the names of the ranks that hold it."""
    holders = defaultdict(list)
    for name, text in texts.items():
        holders[text].append(name)
    return "\n".join(
        f"  {listing(names)}: {text}".replace(" \n", "\n") for text, names in holders.items()
    )


def disagreement(statuses: Mapping[str, Status | None]) -> str:
    """Both sides of the first collective on which the ranks differ, or "" if there is none."""
    calls = {name: status.calls for name, status in statuses.items() if status is not None}
    for number in sorted(set().union(*calls.values())):
        texts = {name: each[number] for name, each in calls.items() if number in each}
        if len(set(texts.values())) > 1:
            return f"the ranks disagree on collective {number}:\n{sides(texts)}\n{SAME_ORDER}"
    return ""


def stall_cause(sequence: int, statuses: Mapping[str, Status | None]) -> str:
    """Which ranks hold up collective number `sequence`, given their answers by name."""
    silent = [name for name, status in statuses.items() if status is None]
    late = [name for name, status in statuses.items() if status and status.sequence < sequence]
    causes = []
    if late:
        causes.append(f"Stalled before reaching it: {listing(late)}.")
    if silent:
        causes.append(_no_answer(silent))
    causes += _own_waits({name: statuses[name] for name in late})
    return " ".join(causes) or (
        "Every rank reached it, but the transfer does not finish: check the network and the GPUs."
    )


def message_stall_cause(statuses: Mapping[str, Status | None]) -> str:
    """Why a message does not move, given the answers of the ranks at its other end."""
    silent = [name for name, status in statuses.items() if status is None]
    causes = [f"Waiting for {listing(list(statuses))}.", *_own_waits(statuses)]
    return " ".join([*causes, _no_answer(silent)] if silent else causes)


def _own_waits(statuses: Mapping[str, Status | None]) -> list[str]:
    """Ranks that wait for each other in different groups are deadlocked, and not slow."""
    return [
        f"{name} is itself waiting in {' and '.join(status.waits)}."
        for name, status in statuses.items()
        if status and status.waits
    ][:_STACKS_SHOWN]


def stall_details(sequence: float, statuses: Mapping[str, Status | None]) -> str:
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


def standstill_warning(answers: Mapping[str, Stillness | None], limit_s: float) -> str:
    """The report on a job that makes no progress, given its ranks' answers by name."""
    outlook = (
        f"The job ends at the progress timeout of {limit_s:g} s."
        if limit_s < math.inf
        else "The job goes on, since it has no progress timeout."
    )
    return f"warning: {_standstill(answers)}\n{outlook}"


def standstill_error(answers: Mapping[str, Stillness | None], limit_s: float) -> str:
    """As `standstill_warning`, when the job ends."""
    return (
        f"{_standstill(answers)}\nThe job ends at its progress timeout of {limit_s:g} s. Check "
        "what the stacks wait for, such as a file server. If the pause was expected, raise "
        "progress_timeout (progress_timeout_s in a config)."
    )


def _standstill(answers: Mapping[str, Stillness | None]) -> str:
    since_s = min((each.since_s for each in answers.values() if each), default=0)
    lines = [f"no progress for {since_s:.0f} s, and no rank is waiting for another."]
    if silent := [name for name, answer in answers.items() if answer is None]:
        lines.append(_no_answer(silent))
    holders = defaultdict(list)
    for name, answer in answers.items():
        if answer is not None:
            holders[answer.where, answer.stack].append(name)
    groups = list(holders.items())
    for (where, stack), names in groups[:_DISTINCT_STACKS_SHOWN]:
        lines.append(f"Python stack of {listing(names)}, {where}:\n{indent(stack, '  ')}")
    if rest := [name for _, names in groups[_DISTINCT_STACKS_SHOWN:] for name in names]:
        lines.append(f"Not shown: the stacks of {listing(rest)}.")
    return "\n".join(lines)


def _no_answer(names: list[str]) -> str:
    return (
        f"No answer from {listing(names)}: the link or host is down, or the process is "
        "stopped or holds the GIL."
    )
