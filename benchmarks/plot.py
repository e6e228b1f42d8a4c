"""One picture of the results."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.running import Row

_COLOURS = {"dpar": "tab:blue", "DDP": "tab:orange", "gloo": "tab:orange", "plain": "tab:green"}


def draw(results: dict[str, list[Row]], path: Path) -> None:
    panels = [name for name in results if name.startswith(("allreduce", "steps", "network"))]
    if not panels:
        return
    figure = Figure(figsize=(5.5 * len(panels), 6), layout="constrained")
    for index, name in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), index)
        if name == "allreduce":
            _allreduce(axes, results[name])
        else:
            _steps(axes, results[name])
            axes.set_title(
                "Steps on one host" if name == "steps" else name.replace("network", "Two hosts")
            )
    figure.savefig(path, dpi=100)


def _allreduce(axes: Axes, rows: list[Row]) -> None:
    for name in dict.fromkeys(row["contender"] for row in rows):
        own = [row for row in rows if row["contender"] == name]
        sizes, colour = [row["bytes"] for row in own], _colour(name)
        axes.loglog(sizes, [row["ms"] for row in own], ".-", color=colour, label=name)
        low, high = np.transpose([row["quartiles_ms"] for row in own])
        axes.fill_between(sizes, low, high, color=colour, alpha=0.2)
    axes.set(title="Allreduce", xlabel="bytes", ylabel="ms (median and quartiles)")
    axes.legend()


def _steps(axes: Axes, rows: list[Row]) -> None:
    shown = [row for row in rows if row["best_ddp"] or not row["contender"].startswith("DDP view")]
    shown = [row for row in shown if row["best_ddp"] or row["contender"] != "DDP"]
    names = ["best DDP" if row["best_ddp"] else row["contender"] for row in shown]
    times = np.array([row["ms"] for row in shown])
    spread = np.abs(np.transpose([row["quartiles_ms"] for row in shown]) - times)
    labels = [f"{row['workload']}: {name}" for row, name in zip(shown, names, strict=True)]
    axes.barh(labels, times, xerr=spread, color=[_colour(row["contender"]) for row in shown])
    axes.invert_yaxis()
    axes.tick_params(axis="y", labelsize=8)
    axes.set_xlabel("ms a step (median and quartiles)")


def _colour(contender: str) -> str:
    return _COLOURS.get(contender.split()[0].rstrip(","), "tab:gray")
