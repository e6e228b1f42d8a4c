"""What the stages found, and its Markdown."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks import running
from tests import simulated_gpu

PASSED, FAILED, REFUSED, NOT_NEEDED = "passed", "FAILED", "fell back", "left out"
RUNNING, CUT_SHORT, NOT_REACHED = "not finished", "cut short", "not reached"

_TAIL_LINES, _LINE_LENGTH = 60, 400
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH|PROXY|INDEX_URL", re.IGNORECASE)


@dataclass
class Result:
    status: str
    summary: str = ""
    details: list[str] = field(default_factory=list)  # Blocks of Markdown.
    seconds: float | None = None
    targets: list[dict] = field(default_factory=list)
    is_partial: bool = False  # A stage that failed may have lacked time too.


@dataclass
class Report:
    started: str
    budget: float
    results: dict[str, Result]
    command_for: Callable
    facts: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    @property
    def failed(self):
        return [name for name, each in self.results.items() if each.status == FAILED]

    @property
    def incomplete(self):
        return [
            name
            for name, each in self.results.items()
            if each.is_partial or each.status in (RUNNING, CUT_SHORT, NOT_REACHED)
        ]

    def verdict(self):
        lines = [f"Failed: {', '.join(self.failed)}." if self.failed else "No stage failed."]
        if rest := self.incomplete:
            lines.append(f"Not reached, in whole or in part: {', '.join(rest)}. To run the rest:")
            lines.append(f"    {self.command_for(rest)}")
        return lines

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(_without_secrets(self._markdown()), encoding="utf-8")
        draft.replace(path)

    def _markdown(self):
        blocks = ["# dpar GPU check"]
        if simulated_gpu.is_on():
            blocks.append("**The GPU is simulated. No timing in this report means anything.**")
        verdict, *rest = self.verdict()
        blocks.append(f"**{verdict}** Started {self.started}, with {self.budget:.0f} s to spend.")
        blocks += [*rest, *self.notices]
        rows = [
            (name, each.status, "" if each.seconds is None else f"{each.seconds:.0f}", each.summary)
            for name, each in self.results.items()
        ]
        blocks.append(_table(("Stage", "Result", "Seconds", "Summary"), rows))
        if targets := [row for each in self.results.values() for row in each.targets]:
            title = "A workload that is not listed was not measured."
            blocks += ["## Targets", fenced(running.table(title, targets))]
        blocks += ["## Hardware and versions", _table(("Item", "Found"), self.facts.items())]
        for name, result in self.results.items():
            if result.details:
                blocks += [f"## Stage: {name}", *result.details]
        return "\n\n".join(blocks) + "\n"


def fenced(text):
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.strip()}\n{fence}"


def tail(output):
    # Before lines are cut, which could leave half of a secret.
    lines = re.sub(r"\x1b\[[\d;]*\w", "", _without_secrets(output)).strip().splitlines()
    return fenced("\n".join(line[:_LINE_LENGTH] for line in lines[-_TAIL_LINES:]) or "(no output)")


def _table(header, rows):
    lines = [header, ["-"] * len(header), *rows]
    cells = ([" ".join(cell.replace("|", r"\|").split()) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _without_secrets(text):
    """The report lists no variables, but a failing program's output may."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, f"<{name}>")
    return text
