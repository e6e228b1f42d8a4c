"""curves.png: the loss and each metric, by epoch or by step."""

import math
import time
from contextlib import suppress

from dpar import JobError
from dpar.train.output import CURVES, Folder, replace_file
from dpar.train.progress import Progress, Row
from dpar.train.report.view import View

# Drawing holds up every rank, so frequent evaluations do not each get a picture.
_EVERY_S = 120


class Curves(View):
    """Plots the loss and the metrics."""

    def __init__(self, folder: Folder, progress: Progress, names: list[str], by_step: bool) -> None:
        self._axis = "step" if by_step else "epoch"
        self._folder, self._progress, self._names = folder, progress, names
        self._drawn_at = time.monotonic()

    def row(self, row: Row) -> None:
        if time.monotonic() - self._drawn_at >= _EVERY_S:
            self._draw()

    def end(self, state: str, text: str) -> None:
        if state == "finished":
            self._draw()

    def _draw(self) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        rows, columns = self._progress.rows, min(3, len(self._names))
        lines = math.ceil(len(self._names) / columns)
        figure = Figure(figsize=(4.8 * columns, 3.6 * lines), layout="constrained")
        for index, name in enumerate(self._names, 1):
            axes = figure.add_subplot(lines, columns, index)
            for prefix, label in (("train_", "training"), ("val_", "validation")):
                if points := [
                    (r[self._axis], v) for r in rows if (v := r.get(prefix + name)) is not None
                ]:
                    times, values = zip(*points, strict=True)
                    axes.plot(times, values, marker=".", label=f"{label}: {values[-1]:.4g}")
            axes.set_title(name, parse_math=False)
            axes.set_xlabel(self._axis)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend()
        with suppress(JobError):  # A full disk or a lost folder is the next checkpoint's to report.
            file = self._folder.file(CURVES)
            replace_file(file, lambda path: figure.savefig(path, dpi=110), durable=False)
        self._drawn_at = time.monotonic()
