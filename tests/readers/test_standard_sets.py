import gzip
import json
import pickle
import struct
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.io import savemat

from dpar import InputError
from dpar.readers import READERS, files, read_inputs


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def scaled(images):
    return images.astype(np.float32) / 255


@pytest.fixture
def mnist(tmp_path, pixels):
    arrays = {
        "train-images-idx3-ubyte": pixels(12, 40, 50),
        "train-labels-idx1-ubyte": np.arange(12, dtype=np.uint8) % 3,
        "t10k-images-idx3-ubyte": pixels(3, 40, 50),
        "t10k-labels-idx1-ubyte": np.array([2, 0, 1], np.uint8),
    }
    for name, array in arrays.items():
        (tmp_path / name).write_bytes(idx_bytes(array))
    return list(arrays.values())


def test_digits_hold_out_a_fifth(collated):
    train, validation = READERS["digits"]()
    assert (len(train), len(validation)) == (1438, 359)
    x, y = collated(validation)
    assert (x.shape[1:], x.min(), x.max()) == ((1, 8, 8), 0, 1)
    assert set(np.bincount(y)) <= {34, 35, 36, 37}
    assert READERS["digits"](validation_fraction=0)[1] is None


def test_digits_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(InputError, match="`examples` extra"):
        READERS["digits"]()


@pytest.mark.parametrize("form", ["plain", "gzipped", "unpacked by a browser", "dotted"])
def test_idx(tmp_path, mnist, collated, form):
    for file in list(tmp_path.iterdir()):
        if form == "gzipped":
            file.write_bytes(gzip.compress(file.read_bytes()))
        name = {"plain": file.name, "dotted": file.name.replace("-idx", ".idx")}
        file = file.rename(tmp_path / name.get(form, f"{file.name}.gz"))
        (tmp_path / f"._{file.name}").write_bytes(b"macOS")
    train, validation = READERS["idx"](path=tmp_path)
    for dataset, images, labels in ((train, *mnist[:2]), (validation, *mnist[2:])):
        pickled = pickle.dumps(dataset)
        assert len(pickled) < 2000
        x, y = collated(pickle.loads(pickled))
        assert_array_equal(x, scaled(images[:, None]), strict=True)
        assert_array_equal(y, labels.astype(np.int64), strict=True)
    assert json.loads(json.dumps(train.description)) == train.description
    assert str(tmp_path) not in json.dumps(train.description)
    assert (train.description["input_shape"], train.description["outputs"]) == ([1, 40, 50], 3)
    inputs = read_inputs(next(tmp_path.glob("t10k-images*")), train.description)
    assert_array_equal(np.stack(list(inputs)), scaled(mnist[2][:, None]))


def test_a_fraction_replaces_the_test_files(tmp_path, mnist):
    assert [len(part) for part in READERS["idx"](path=tmp_path, validation_fraction=0.5)] == [6, 6]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("train-images", lambda data: data[:-1], "train-images-idx3-ubyte is truncated"),
        ("train-images", lambda data: gzip.compress(data)[:-20], "is truncated"),
        ("train-images", lambda data: data + b"\0", "is too long"),
        ("train-images", lambda data: b"<html>", "does not start with an IDX header"),
        ("train-images", lambda data: data[:4] + b"\x7f" + data[5:], "over the limit of 8 GiB"),
        ("train-labels", lambda data: data[:-1] + b"\xc8", "sample 11: the label 200"),
        ("t10k-labels", lambda data: data[:-1] + b"\x03", "sample 2: the label 3 is out of range"),
        ("t10k-labels", lambda data: idx_bytes(np.zeros(2, np.uint8)), "3 samples but 2 labels"),
    ],
)
def test_bad_idx(tmp_path, mnist, name, change, message):
    file = next(tmp_path.glob(f"{name}*"))
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        READERS["idx"](path=tmp_path)


def test_missing_idx_file(tmp_path, mnist):
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(InputError, match="has no t10k-labels-idx1-ubyte"):
        READERS["idx"](path=tmp_path)


def write_cifar(path, images, *labels):
    path.parent.mkdir(exist_ok=True)
    np.column_stack([*labels, images.reshape(len(images), -1)]).astype(np.uint8).tofile(path)


def test_cifar10(tmp_path, pixels, collated):
    folder, images = tmp_path / "cifar-10-batches-bin", pixels(6, 3, 32, 32)
    write_cifar(folder / "data_batch_1.bin", images[:2], [3, 9])
    write_cifar(folder / "data_batch_2.bin", images[2:4], [0, 1])
    write_cifar(folder / "test_batch.bin", images[4:], [7, 2])
    (folder / "batches.meta.txt").write_text("\n".join("jihgfedcba") + "\n\n")
    train, validation = READERS["cifar"](path=tmp_path)
    assert_array_equal(collated(train)[0], scaled(images[:4]))
    assert (collated(train)[1].tolist(), collated(validation)[1].tolist()) == ([3, 9, 0, 1], [7, 2])
    assert train.description["classes"] == list("jihgfedcba")
    assert_array_equal(
        read_inputs(folder / "test_batch.bin", train.description)[1], validation[1][0]
    )

    write_cifar(folder / "data_batch_2.bin", images[2:4], [0, 10])
    with pytest.raises(InputError, match=r"data_batch_2\.bin, sample 1: the label 10 is out of"):
        READERS["cifar"](path=folder)
    (folder / "data_batch_2.bin").write_bytes(bytes(4000))
    with pytest.raises(InputError, match=r"data_batch_2\.bin is truncated"):
        READERS["cifar"](path=folder)


@pytest.mark.parametrize(
    ("label", "y", "outputs"), [("fine", [99, 4], 100), ("coarse", [19, 0], 20)]
)
def test_cifar100(tmp_path, pixels, collated, label, y, outputs):
    images = pixels(2, 3, 32, 32)
    write_cifar(tmp_path / "train.bin", images, [19, 0], [99, 4])
    train, _ = READERS["cifar"](path=tmp_path, label=label)
    assert_array_equal(collated(train)[0], scaled(images))
    assert (collated(train)[1].tolist(), train.description["outputs"]) == (y, outputs)


def test_pickled_cifar_is_refused(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({}))
    with pytest.raises(InputError, match="Download the binary version"):
        READERS["cifar"](path=tmp_path)


def test_svhn(tmp_path, pixels, collated, monkeypatch):
    images = pixels(32, 32, 3, 5)
    savemat(tmp_path / "train_32x32.mat", {"X": images[..., :2], "y": [[10], [1]]})
    savemat(tmp_path / "extra_32x32.mat", {"X": images[..., 2], "y": [[9.0]]})
    test = tmp_path / "test_32x32.mat"
    savemat(test, {"X": images[..., 3:], "y": [[5], [10]]}, do_compression=True)
    train, validation = READERS["svhn"](path=tmp_path, extra=True)
    x, y = collated(train)
    assert_array_equal(x[1, 2], scaled(images[:, :, 2, 1]))
    assert_array_equal(x[2, 0], scaled(images[:, :, 0, 2]))
    assert (y.tolist(), collated(validation)[1].tolist()) == ([0, 1, 9], [5, 0])
    assert len(READERS["svhn"](path=tmp_path)[0]) == 2
    assert_array_equal(read_inputs(test, train.description)[1], validation[1][0])

    test.write_bytes(test.read_bytes()[:3000])
    with pytest.raises(InputError, match=r"test_32x32\.mat is truncated"):
        READERS["svhn"](path=tmp_path)
    monkeypatch.setattr(files, "MAX_ARRAY_BYTES", 6000)
    with pytest.raises(InputError, match=r"train_32x32\.mat\[X\] .* over the limit"):
        READERS["svhn"](path=tmp_path)
