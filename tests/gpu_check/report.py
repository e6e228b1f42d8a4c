"""What the stages found, and its Markdown."""

import os
import re
from dataclasses import dataclass, field

from tests import simulated_gpu

PASSED, FAILED, CUT_SHORT, REFUSED = "passed", "FAILED", "CUT SHORT", "fell back"
RUNNING, NOT_RUN = "not finished", "not run"

_TAIL_LINES, _LINE_LENGTH = 60, 400
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH|PROXY|INDEX_URL", re.IGNORECASE)


@dataclass
class Result:
    status: str
    summary: str = ""
    details: list[str] = field(default_factory=list)  # Blocks of Markdown.
    seconds: float | None = None


@dataclass
class Report:
    started: str
    budget: float
    results: dict[str, Result]
    facts: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    @property
    def not_passed(self):
        return [name for name, each in self.results.items() if each.status not in (PASSED, REFUSED)]

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(_without_secrets(self._markdown()), encoding="utf-8")
        draft.replace(path)

    def _markdown(self):
        blocks = ["# dpar GPU check"]
        if simulated_gpu.is_on():
            blocks.append("**The GPU is simulated. No timing in this report means anything.**")
        bad = self.not_passed
        verdict = f"Not passed: {', '.join(bad)}." if bad else "No stage failed."
        blocks.append(f"**{verdict}** Started {self.started}, with {self.budget:.0f} s to spend.")
        blocks += self.notices
        rows = [
            (name, each.status, "" if each.seconds is None else f"{each.seconds:.0f}", each.summary)
            for name, each in self.results.items()
        ]
        blocks.append(_table(("Stage", "Result", "Seconds", "Summary"), rows))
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
