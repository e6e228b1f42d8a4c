"""The wording of warnings and verdicts."""

import math
import signal
from collections import defaultdict
from collections.abc import Iterator, Mapping
from textwrap import indent

from dpar.monitor.status import Exit, PendingWait, Status, Verdict
from dpar.util.text import listing, sides

SAME_ORDER = "Every rank must run the same collectives in the same order."
_SHM_MIB_A_RANK = 16  # MPICH on UCX takes up to 10 as it starts, and crashes without them.
_STACKS_SHOWN = 2
_DISTINCT_STACKS_SHOWN = 16

Statuses = Mapping[str, Status | None]  # By the rank's name. None if it does not answer.


def death(status: Status | None, ending: Exit) -> Verdict:
    """For a process that has ended while others may still need it."""
    name, code = status.name if status else f"a rank on {ending.host}", ending.code
    when = f" in step {ending.step}" if ending.step else ""
    if code is None:
        how = f"was killed{when}, by a signal, a crash or os._exit: see the launcher's report."
    elif code < 0:
        how = f"was killed{when}, by signal {-code} ({signal.strsignal(-code)})."
    elif status and status.size:
        how = f"was killed{when}, by an abrupt exit with code {code}, such as os._exit."
    else:
        how = f"exited with code {code} before start-up."
    if code in (None, -signal.SIGKILL, -signal.SIGTERM) and not (status and status.size):
        how += " MPI was not up yet. If another rank had failed, the launcher did this."
    elif code in (None, -signal.SIGKILL):
        how += " If nobody killed it, look in dmesg for lack of memory."
    if ending.collective:
        how += f" Its last collective was {ending.collective}."
    needed_mib = _SHM_MIB_A_RANK * ending.neighbours
    if ending.free_shm_mib in range(needed_mib) and code != -signal.SIGKILL:
        how += (
            f"\n/dev/shm has only {ending.free_shm_mib} MiB free there, and MPI can crash with "
            f"less than {needed_mib}. Enlarge it: --shm-size in Docker, a memory-backed emptyDir "
            "in Kubernetes."
        )
    exit_code = 128 - code if code and code < 0 else code or 1
    return Verdict(exit_code, f"{name} {how}", f"{name} {how.splitlines()[0]}", ending.step)


def start_up_timeout(status: Status) -> Verdict:
    """MPI's own start waits for ever for a rank that never comes."""
    text = (
        f"{status.name} timed out after {status.start_timeout_s:g} s in start-up: some rank exited "
        "or stalled before create_communicator(), or its host cannot be reached."
    )
    return Verdict(1, text)


def failed_exit(status: Status) -> Verdict:
    """For a rank that has exited with an error, while the others run on."""
    text = f"{status.name} exited with code {status.exit_code} {status.where}."
    return Verdict(status.exit_code or 1, text, f"exit code {status.exit_code}", status.step)


def left_warning(status: Status) -> str:
    """For a rank that has exited long ago, while the others run on."""
    return (
        f"{status.name} exited {status.timeout_s:g} s ago, {status.where}, but other ranks are "
        "still running. If they are waiting for it, stop the job."
    )


def departure(gone: Status, waiting: Status, wait: PendingWait) -> Verdict:
    """For a wait that cannot end."""
    text = (
        f"{gone.name} exited {gone.where}, while {waiting.name} waits for it in "
        f"{_place(waiting, wait)}.\nIt called sys.exit or left its loop early; every rank must run "
        "the same collectives."
    )
    return Verdict(1, text, "an early exit", gone.step)


def disagreements(waiting: Status, wait: PendingWait, statuses: Statuses) -> Iterator[Verdict]:
    """Both sides of each collective on which the ranks differ."""
    calls = {name: dict(s.calls.get(wait.communicator, ())) for name, s in statuses.items() if s}
    for number in sorted(set().union(*calls.values())):
        texts = {name: each[number] for name, each in calls.items() if number in each}
        if len(set(texts.values())) > 1:
            text = f"the ranks disagree on collective {number}:\n{sides(texts)}\n{SAME_ORDER}"
            yield Verdict(1, text, "a mismatch", waiting.step)


def wait_warning(waiting: Status, wait: PendingWait, statuses: Statuses) -> str:
    """For a wait that has gone on for long."""
    return (
        f"waited {wait.waited_s:.0f} s in {_place(waiting, wait)}. {_stall_cause(wait, statuses)} "
        f"The job ends after {wait.timeout_s:g} s."
    )


def timeout(waiting: Status, wait: PendingWait, statuses: Statuses) -> Verdict:
    """With the ranks' recent collectives, and the stacks of those that are late."""
    answers = {name: status for name, status in statuses.items() if status is not None}
    histories = {
        name: "".join(f"\n    {number}. {collective}" for number, collective in status.recent)
        for name, status in answers.items()
    }
    shown = (_late(wait, statuses) or list(answers.values()))[:_STACKS_SHOWN]
    lines = [
        f"timed out after {wait.timeout_s:g} s in {_place(waiting, wait)}. "
        + _stall_cause(wait, statuses),
        f"Recent collectives:\n{sides(histories)}",
        *(f"Python stack of {each.name}:\n{indent(each.stack, '  ')}" for each in shown),
        "If the wait was expected, raise the timeout.",
    ]
    return Verdict(1, "\n".join(lines), "a stall", waiting.step)


def no_progress(still_s: float, statuses: Statuses) -> str:
    """For a job in which no rank advances. Ranks with the same stack share an entry."""
    lines = [f"no progress for {still_s:.0f} s, and no rank is waiting for another."]
    lines += _no_answer(statuses)
    holders = defaultdict(list)
    for status in filter(None, statuses.values()):
        holders[status.where, status.stack].append(status.name)
    groups = list(holders.items())
    for (where, stack), names in groups[:_DISTINCT_STACKS_SHOWN]:
        lines.append(f"Python stack of {listing(names)}, {where}:\n{indent(stack, '  ')}")
    if rest := [name for _, names in groups[_DISTINCT_STACKS_SHOWN:] for name in names]:
        lines.append(f"Not shown: the stacks of {listing(rest)}.")
    return "\n".join(lines)


def timeout_notice(limit_s: float, *, has_ended: bool = False) -> str:
    """What follows `no_progress`."""
    if limit_s == math.inf:
        return "The job goes on, since it has no progress timeout."
    advice = (
        " Check what the stacks wait for, such as a file server. If the pause was expected, raise "
        "progress_timeout (progress_timeout_s in a config)."
    )
    return f"The job ends at its progress timeout of {limit_s:g} s.{advice * has_ended}"


def _place(waiting: Status, wait: PendingWait) -> str:
    step = f", in step {waiting.step}" if waiting.step else ""
    if wait.sequence is None:
        return f"{wait.label}, by {waiting.name}{step}"
    return f"collective {wait.sequence}, {wait.label}{step}"


def _late(wait: PendingWait, statuses: Statuses) -> list[Status]:
    answers = filter(None, statuses.values())
    if (sequence := wait.sequence) is None:
        return list(answers)
    return [each for each in answers if each.sequence_in(wait.communicator, 0) < sequence]


def _stall_cause(wait: PendingWait, statuses: Statuses) -> str:
    late = _late(wait, statuses)
    verb = "Waiting for" if wait.sequence is None else "Stalled before reaching it:"
    causes = [f"{verb} {listing([each.name for each in late])}."] if late else []
    causes += _no_answer(statuses)
    # Ranks that wait for each other in different groups are deadlocked, and not slow.
    for each in [each for each in late if each.waits][:_STACKS_SHOWN]:
        labels = " and ".join(own.label for own in each.waits)
        causes.append(f"{each.name} is itself waiting in {labels}.")
    return " ".join(causes) or (
        "Every rank reached it, but the transfer does not finish: check the network and the GPUs."
    )


def _no_answer(statuses: Statuses) -> list[str]:
    silent = [name for name, status in statuses.items() if status is None]
    why = "the link or host is down, or the process is stopped or blocked while it holds the GIL."
    return [f"No answer from {listing(silent)}: {why}"] if silent else []
