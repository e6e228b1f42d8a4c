"""mpiexec -n N python -m dpar.predict RUN INPUT"""

import argparse
import csv
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dpar import Communicator, InputError, JobError
from dpar.train import command, components, objectives, output, weights
from dpar.train.config import Component, Config, load_config
from dpar.train.measures import widen
from dpar.train.prediction_inputs import OwnInputs, ReaderInputs, ReadyInputs
from dpar.train.probabilities import OPTION, SOFTMAX_LOSSES, TAKES_LOGITS, kind_of_loss
from dpar.util.batches import map_batch, tensors_in
from dpar.util.files import way_to_write
from dpar.util.seeding import seed_all

Row = Sequence[str | float]

_OUR_HEADER = re.compile(rb'"name",("class","probability"\n|"predicted_)')
# A spreadsheet would run such a cell. An apostrophe is doubled, so that the change can be undone.
_FORMULA = re.compile(r"(?![-+][0-9]+(\.[0-9]+)?\Z)\s*[-+=@']")


class Predictor:
    """Runs the model of the finished `run` on the samples at `path`, and words its rows."""

    def __init__(self, config: Config, run: Path, path: Path, device: str) -> None:
        self._path, self._device, self._seed = path, device, config.seed
        self._data = data = _read_description(run / output.DATA)
        self._inputs: OwnInputs | ReaderInputs | ReadyInputs
        if config.inputs is not None:
            self._inputs = OwnInputs(config.inputs, path, config.seed)
        elif "sample_shape" in data:
            self._inputs = ReaderInputs(path, data)
        else:
            self._inputs = ReadyInputs(path, data.get("input_shape"))
            data["input_shape"] = self._inputs.shape
        self.samples = len(self._inputs.names)
        # The built-in readers fix the order of the samples, but a user's code may not.
        is_named = config.inputs is not None and not isinstance(self._inputs.names, range)
        self.order = [str(name) for name in self._inputs.names] if is_named else []

        seed_all(device, config.seed)  # As in training, which may have left random weights frozen.
        torch.manual_seed(config.seed)
        self._model = components.build_model(config, SimpleNamespace(description=data))
        self._model.to(device, config.dtype and getattr(torch, config.dtype)).eval()
        if config.init_weights is not None and weights.is_partial(run / output.MODEL):
            weights.load_initial_weights(self._model, config.init_weights, checks_frozen=False)
        weights.load_weights(self._model, run / output.MODEL, checks_frozen=True)
        dtypes = (each.dtype for each in self._model.parameters() if each.is_floating_point())
        self._dtype = next(dtypes, torch.float32)
        self._loss, task = kind_of_loss(config.loss.name), data.get("task")
        self._classifies = task == "classification" if task else self._loss in SOFTMAX_LOSSES
        self._from_logits = TAKES_LOGITS.get(self._loss or "")
        for metric in (config.metrics or {}).values():  # It may tell what a user's loss does not.
            if metric.name.lower() == "accuracy":
                self._classifies |= config.inputs is not None and not task
                self._from_logits = metric.options.get(OPTION, self._from_logits)
        # Then it is the loss that turns the output, such as an embedding, into classes.
        self._classifies &= not (run / output.LOSS).exists()

    def header(self, row: Row) -> Row:
        if isinstance(row[1], str):
            return ["name", "class", "probability"]
        labels, width = self._data.get("labels") or [], len(row) - 1
        columns = labels if len(labels) == width else range(width)
        return ["name", *(f"predicted_{column}" for column in columns)]

    def rows(self, indices: range) -> list[Row]:
        if not indices:
            return []
        names, scores = [str(self._inputs.names[index]) for index in indices], self._run(indices)
        if (probabilities := self._probabilities(scores)) is None:
            return [[name, *_shortest(row)] for name, row in zip(names, scores, strict=True)]
        best, chosen = probabilities.max(1)
        if best.isnan().any():
            raise JobError(
                f"the model's scores for sample {names[int(best.isnan().nonzero()[0])]} are not "
                "finite. Check the sample's scale, and the run's losses."
            )
        known = dict(enumerate(self._data.get("classes") or []))
        classes = [str(known.get(index, index)) for index in chosen.tolist()]
        return list(zip(names, classes, _shortest(best), strict=True))

    def _probabilities(self, scores: Tensor) -> Tensor | None:
        """Of each class, or None if the run does not show how the scores give them."""
        width = scores.shape[1]
        if not self._classifies or (width == 1 and self._from_logits is None):
            return None
        if width == 1:
            second = scores.sigmoid() if self._from_logits else scores
            return torch.cat([1 - second, second], 1)
        classes = len(self._data.get("classes") or []) or self._data.get("outputs", width)
        if width != classes and self._loss not in SOFTMAX_LOSSES:
            return None
        return scores if self._from_logits is False else scores.softmax(1)

    def _run(self, indices: range) -> Tensor:
        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)

        batch, count = map_batch(place, self._inputs.batch(indices)), len(indices)
        torch.manual_seed(self._seed + indices.start)  # Some models draw numbers in eval mode too.
        try:
            scores = objectives.predict(self._model, batch)
        except torch.OutOfMemoryError:
            raise JobError(f"{self._device} is out of memory. Lower --batch-size.") from None
        except (IndexError, RuntimeError, TypeError) as error:
            if isinstance(self._inputs, ReaderInputs):
                raise
            if isinstance(self._inputs, OwnInputs):
                shapes = [list(each.shape) for each in tensors_in(batch)]
                raise InputError(
                    f"the model fails on inputs of shape {shapes} ({error}). The samples of "
                    "`inputs` must be like the validation set's: a tuple ends with a target."
                ) from None
            raise InputError(
                f"the model fails on the {batch.dtype} samples of {self._path} ({error}). Save "
                "them as the training data gave them. A model of several inputs needs --inputs."
            ) from None
        if scores.shape[:1] != (count,) or (self._classifies and scores.dim() > 2):
            raise InputError(
                f"the model's output for {count} samples has shape {list(scores.shape)}, "
                "which is not one prediction a sample. Load the model in your own script."
            )
        return widen(scores).reshape(count, -1).cpu()


class PredictionFile:
    """Rows wait in a file with no name, so a job that is killed leaves nothing behind."""

    def __init__(self, path: Path, source: Path) -> None:
        self._path = Path(os.path.realpath(path))
        try:
            if self._path.exists():
                self._require_replaceable(source)
            self._spool = tempfile.TemporaryFile(  # noqa: SIM115
                "w+", encoding="utf-8", errors="backslashreplace", newline="", dir=self._path.parent
            )
        except OSError as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}. Choose another --output."
            ) from None
        self._writer = csv.writer(self._spool, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")

    def add(self, rows: Iterable[Row]) -> None:
        try:
            self._writer.writerows(map(_as_text, row) for row in rows)
            self._spool.flush()
        except OSError as error:
            way_on = f"{way_to_write(str(error))}, then run it again."
            raise JobError(f"cannot write {self._path}: {error.strerror}. {way_on}") from None

    def finish(self) -> None:
        def copy(target: Path) -> None:
            with self._spool, target.open("w", encoding="utf-8", newline="") as file:
                self._spool.seek(0)
                shutil.copyfileobj(self._spool, file)

        output.replace_file(self._path, copy)

    def _require_replaceable(self, source: Path) -> None:
        if source.exists() and self._path.samefile(source):
            raise InputError(f"{self._path} is the input. Choose another --output.")
        if self._path.is_file():
            with self._path.open("rb") as file:
                if not (start := file.read(64)) or _OUR_HEADER.match(start):
                    return
        raise InputError(
            f"{self._path} exists and is not a file of predictions. Choose another --output."
        )


def _as_text(cell: str | float) -> str | float:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _shortest(values: Tensor) -> list[float]:
    """Floats that print with no more digits than their dtype holds."""
    return [float(str(value)) for value in values.numpy()]


def _read_description(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {path} ({error}). Copy it from the run again.") from None


def _read_config(run: Path, device: str | None, inputs: str | None) -> Config:
    for name in (output.CONFIG, output.DATA, output.MODEL):
        if not (run / name).is_file():
            raise InputError(f"{run} has no {name}. Give the output folder of a finished run.")
    config = load_config(run / output.CONFIG, [f"inputs={inputs}"] if inputs else [])
    changes: dict[str, Any] = {"model": _relocated(config.model, config, run)}
    if config.inputs is not None and not inputs:
        changes["inputs"] = _relocated(config.inputs, config, run)
    if config.init_weights is not None:
        changes["init_weights"] = _find(config.init_weights, config, run) or config.init_weights
    device = device or ("cpu" if config.device == "cpu" else "auto")
    # Only rows of text pass between the ranks, and this back end lets them share a GPU.
    changes |= {"device": device, "backend": "mpi", "logical_ranks": None}
    return config.model_copy(update=changes)


def _relocated(component: Component, config: Config, run: Path) -> Component:
    file, _, attribute = component.name.rpartition(":")
    if not file.endswith(".py"):
        return component
    if (found := _find(Path(file), config, run)) is None:
        owner = "model's" if component.key == "model" else "inputs'"
        raise InputError(f"the {owner} code was in {file}. Copy that file into {run}.")
    return replace(component, name=f"{found}:{attribute}")


def _find(file: Path, config: Config, run: Path) -> Path | None:
    """A file may have stayed, moved along with the run, or been copied into it."""
    moved = Path(os.path.normpath(run.resolve() / os.path.relpath(file, config.output)))
    places = file, moved, run.resolve() / file.name
    return next((place for place in places if place.is_file()), None)


def predict(comm: Communicator, arguments: argparse.Namespace) -> int:
    """Write the predictions that the command line asks for, and return 0. Collective."""
    run, path, size = arguments.run, arguments.input, arguments.batch_size
    read_config = partial(_read_config, run, arguments.device, arguments.inputs)
    config = comm.together("reading the run", read_config)
    file = comm.on_rank_0("opening the output", lambda: PredictionFile(arguments.output, path))
    device = command.connect(config).device
    predictor = comm.together("loading", lambda: Predictor(config, run, path, device))
    fix = "Give every rank the same one. In your own `inputs`, sort any set or list of files."
    comm.require_same(
        "the input", [f"{predictor.samples} samples by {size}", *predictor.order], fix
    )

    def write(rows: list[Row], start: int) -> None:
        if file is not None:
            file.add([predictor.header(rows[0]), *rows] if start == 0 else rows)

    # Ranks take whole batches in turn, because a sample's last digits can depend on its batch.
    for start in range(0, predictor.samples, size * comm.size):
        mine = range(start + comm.rank * size, predictor.samples)[:size]
        parts = comm.allgather_object(comm.together("predicting", partial(predictor.rows, mine)))
        comm.together("writing", partial(write, [row for part in parts for row in part], start))
    comm.together("writing", file.finish if file else lambda: None)
    if comm.rank == 0:
        print(f"Wrote {predictor.samples:,} predictions to {arguments.output}")
    return 0


def main() -> None:
    """Read the command line, predict, and exit with the result's code."""
    parser = argparse.ArgumentParser(
        "mpiexec -n N python -m dpar.predict",
        description="Write a trained model's predictions as CSV, in the order of the inputs.",
        epilog="exit codes: 0 finished, 1 failed, 2 bad run, input or output",
    )
    add = parser.add_argument
    add("run", type=Path, help="the output folder of a finished run")
    add("input", type=Path, help="a table, an array, an image, or a folder, zip or list of images")
    add("--output", type=Path, default="predictions.csv", help="default: %(default)s")
    add(
        "--inputs", metavar="FILE.py:CALLABLE", help="makes a data set of the input, with your code"
    )
    add("--batch-size", type=_positive, default=64, help="samples at once on a rank; default: 64")
    add("--device", choices=("auto", "cpu", "cuda"), help="default: cpu if the run's was, or auto")
    arguments = command.parse_arguments(parser)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # Sums depend on the number of threads, and that on the ranks.
    command.run_command(lambda comm: predict(comm, arguments))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1 up, not {text!r}")
    return int(text)


if __name__ == "__main__":
    main()
