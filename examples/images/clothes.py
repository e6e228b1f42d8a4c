"""The data set and the transforms that config.yaml names."""

import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from dpar import InputError

CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag boot"
SIDE = 28


class Clothes(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: np.ndarray, targets: np.ndarray, augments: bool = False) -> None:
        self.images, self.augments = images, augments
        self.targets, self.classes = targets, CLASSES.split()  # The sampler reads `targets`.
        self.names: list[str] | None = None  # For the rows of predictions.

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = torch.tensor(self.images[index])[None] / 255
        return (augment(image) if self.augments else image) * 2 - 1, int(self.targets[index])


def augment(image: Tensor) -> Tensor:
    """Shift, flip and erase a patch. dpar seeds each sample, so any rank would draw the same."""
    top, left = torch.randint(3, (2,)).tolist()
    image = F.pad(image, [1] * 4)[:, top : top + SIDE, left : left + SIDE]
    if torch.rand(()) < 0.5:
        image = image.flip(2)
    if torch.rand(()) < 0.5:
        top, left = torch.randint(SIDE - 10, (2,)).tolist()
        image[:, top : top + 10, left : left + 10] = torch.rand(())
    return image


def data(path: Path, imbalance: float) -> tuple[Clothes, Clothes]:
    """The training classes thin out, until the last is `imbalance` times rarer than the first."""
    images, targets = _read(path, "train")
    members = (np.flatnonzero(targets == label) for label in range(10))
    kept = np.concatenate(
        [m[: round(len(m) / imbalance ** (i / 9))] for i, m in enumerate(members)]
    )
    return Clothes(images[kept], targets[kept], augments=True), Clothes(*_read(path, "t10k"))


def photos(path: Path) -> Clothes:
    """For dpar.predict: a folder of PNG files, light on dark."""
    files = sorted(path.glob("*.png"))
    images = np.array([Image.open(file).convert("L").resize((SIDE, SIDE)) for file in files])
    clothes = Clothes(images, np.zeros(len(files)))
    clothes.names = [file.name for file in files]
    return clothes


def _read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    def values(name: str, header: int) -> np.ndarray:
        if not (file := folder / f"{part}-{name}-ubyte.gz").is_file():
            raise InputError(f"there is no {file}. Set data.path to Fashion-MNIST's folder.")
        return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header)

    return values("images-idx3", 16).reshape(-1, SIDE, SIDE), values("labels-idx1", 8)
