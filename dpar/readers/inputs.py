"""New inputs for a trained model, preprocessed as its validation samples were."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from dpar import InputError
from dpar.readers.cifar import load_cifar_images
from dpar.readers.csv import load_table_inputs
from dpar.readers.idx import is_idx, load_idx
from dpar.readers.image_folder import scan_folder
from dpar.readers.image_list import names_an_image, scan_list
from dpar.readers.image_zip import scan_zip
from dpar.readers.images import Folder, ImageSource, Store, is_image
from dpar.readers.npy import map_npy
from dpar.readers.npz import load_npz, prediction_key
from dpar.readers.source import ArraySource, Layout, Source, chunks
from dpar.readers.svhn import load_svhn_images
from dpar.readers.text import find_encoding, read_lines
from dpar.readers.transform import Transform

_AXES: dict[Layout, tuple[int, ...]] = {"NCHW": (1, 2, 3), "NHWC": (3, 1, 2), "NHW": (1, 2)}


@dataclass(eq=False, repr=False)
class InputDataset(Dataset[torch.Tensor]):
    """Preprocessed samples without labels. `names` identifies each in the predictions."""

    source: Source
    transform: Transform
    names: Sequence[str | int]

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(self.source.take(np.array([index])))[0]


def read_inputs(path: Path, description: dict[str, Any]) -> InputDataset:
    """The samples at `path`, in order and without labels, for the data set described."""
    if "sample_shape" not in description:
        raise InputError(
            f"{path} cannot be preprocessed: the run's data did not come from a built-in reader. "
            "Load the model in your own script."
        )
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the path of the inputs.")
    transform = Transform.from_description(description)
    if images := _find_images(path, description):
        store, names = images
        shape = description["sample_shape"]
        if transform.divisor == 1 or shape[0] not in (1, 3):
            raise InputError(
                f"{path} holds images, but the model was not trained on 8-bit grey or RGB images. "
                f"Give a table or an array with samples of shape {shape}."
            )
        pixels = ImageSource(store, names, "L" if shape[0] == 1 else "RGB", shape[1:])
        return InputDataset(
            pixels, Transform.from_description(description | {"divisor": 255}), names
        )
    load = _array_loader(path, description)
    if load is None:
        array, numbers = load_table_inputs(path, description)
        return InputDataset(_fit(array, path, description, None), transform, numbers.tolist())
    source = _fit(load(), path, description, load)
    return InputDataset(source, transform, range(len(source)))


def _find_images(path: Path, description: dict[str, Any]) -> tuple[Store, list[str]] | None:
    if path.is_dir():
        return scan_folder(path)
    if is_image(path.name):
        return Folder(path.parent), [path.name]
    if path.suffix.lower() == ".zip":
        return scan_zip(path)
    binary = path.suffix.lower() in (".npy", ".npz", ".mat", ".bin") or is_idx(path)
    # A table of features may name an image in each row too.
    if binary or "features" in description:
        return None
    encoding = find_encoding(path, trained=description.get("encoding"))
    if any(map(names_an_image, islice(read_lines(path, encoding), 100))):
        return Folder(path.parent), scan_list(path, path.parent, encoding).names
    return None


def _array_loader(path: Path, description: dict[str, Any]) -> Callable[[], np.ndarray] | None:
    path, suffix = path.absolute(), path.suffix.lower()
    if suffix == ".npy":
        return partial(map_npy, path)
    if suffix == ".npz":
        return partial(load_npz, path, prediction_key(path, description.get("inputs_key")))
    if suffix == ".mat":
        return partial(load_svhn_images, [path])
    if suffix == ".bin" and ("label_bytes" in description or not is_idx(path)):
        return partial(load_cifar_images, [path], description.get("label_bytes", 1))
    return partial(load_idx, path) if is_idx(path) else None


def _fit(
    array: np.ndarray,
    path: Path,
    description: dict[str, Any],
    load: Callable[[], np.ndarray] | None,
) -> ArraySource:
    layout, shape = _arrangement(array.shape, path, description)
    reload = partial(_reshaped, load, shape) if load else None
    source = ArraySource(array.reshape(shape), str(path), layout=layout, reload=reload)
    white = description["divisor"]
    if white != 1 and (array.dtype != np.uint8 or white != 255):
        # Pixels that are already scaled would otherwise be scaled twice.
        for rows in chunks(np.arange(len(source)), source.shape):
            x = source.take(rows).reshape(len(rows), -1)
            wrong = np.argwhere((x < 0) | (x > white) | (x != np.trunc(x)))
            if len(wrong):
                raise InputError(
                    f"{path}, sample {rows[wrong[0, 0]]} holds {x[tuple(wrong[0])]}, but the model "
                    f"was trained on whole pixel values from 0 to {white:g}. Save them unscaled."
                )
    return source


def _reshaped(load: Callable[[], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    return load().reshape(shape)


def _arrangement(
    stored: tuple[int, ...], path: Path, description: dict[str, Any]
) -> tuple[Layout, tuple[int, ...]]:
    """The layout and shape that make the array a batch of the model's samples."""
    sample, trained = tuple(description["sample_shape"]), description["layout"]
    # The training files' own layout settles shapes that fit several.
    layouts = sorted(_AXES, key=lambda layout: layout != trained) if len(sample) == 3 else []
    for exact in (True, False) if description["resize"] else (True,):
        for shape in (stored, (1, *stored)):
            for layout in layouts:
                if len(shape) == len(layout):
                    found = (1, *(shape[axis] for axis in _AXES[layout]))[-3:]
                    if found == sample or (not exact and found[0] == sample[0]):
                        return layout, shape
            if not layouts and (shape[1:] or (1,)) == sample:
                return "raw", shape
            # Rows of pixels, unless the order of their channels would be a guess.
            if shape[1:] == (prod(sample),) and (not layouts or sample[0] == 1):
                return "raw", (shape[0], *sample)
    raise InputError(
        f"{path} has shape {list(stored)}, but the model takes samples of shape {list(sample)}. "
        "Save the inputs as the training data was saved."
    )
