import numpy as np
import pytest


@pytest.fixture
def pixels():
    """Makes seeded uint8 arrays of any shape."""
    generator = np.random.default_rng(0)
    return lambda *shape: generator.integers(0, 256, shape, dtype=np.uint8)


@pytest.fixture
def collated():
    """A whole data set as two arrays, taken sample by sample."""

    def collate(dataset):
        samples = [dataset[index] for index in range(len(dataset))]
        return tuple(np.stack(column) for column in zip(*samples, strict=True))

    return collate


@pytest.fixture
def read_arrays(tmp_path):
    """Saves inputs and labels, and reads them with the npy reader."""
    from dpar.readers import READERS

    def read(x, y=None, **options):
        folder = tmp_path / f"arrays{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        np.save(folder / "x.npy", x)
        np.save(folder / "y.npy", np.arange(len(x)) % 2 if y is None else y)
        return READERS["npy"](path=folder / "x.npy", labels_path=folder / "y.npy", **options)

    return read


@pytest.fixture
def save_image(tmp_path):
    """Saves an array or a Pillow image under tmp_path."""
    from PIL import Image

    def save(name, image, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
        return path

    return save
