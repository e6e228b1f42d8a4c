import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dpar import InputError
from dpar.readers import READERS, files, source

X = np.arange(12, dtype=np.float32).reshape(4, 3)
Y = np.array([0, 1, 1, 0])


@pytest.mark.parametrize("x", [X, X.astype(">f8"), X.astype("f2"), X.astype("u1"), X.T.copy().T])
def test_types_and_orders(read_arrays, collated, x):
    assert_array_equal(collated(read_arrays(x)[0])[0], X, strict=True)


def test_npy_is_mapped_and_pickles_without_its_data(tmp_path, read_arrays):
    train, _ = read_arrays(np.zeros((4, 10_000), np.float32))
    pickled = pickle.dumps(train)
    assert len(pickled) < 2000
    np.load(next(tmp_path.glob("*/x.npy")), mmap_mode="r+")[2] = 7
    assert train[2][0][0] == pickle.loads(pickled)[2][0][0] == 7


def test_layouts(read_arrays, pixels):
    images = pixels(2, 3, 5, 6)
    expected, last = images[1].astype(np.float32) / 255, images.transpose(0, 2, 3, 1)
    assert_array_equal(read_arrays(images)[0][1][0], expected)
    assert_array_equal(read_arrays(last)[0][1][0], expected)
    assert_array_equal(read_arrays(images[:, 0])[0][1][0], expected[:1])
    assert_array_equal(read_arrays(last / 255, layout="NHWC")[0][1][0], expected)
    assert_array_equal(read_arrays(last, layout="raw")[0][1][0], last[1])
    for doubtful in (last / 255, pixels(2, 3, 5, 3)):
        with pytest.raises(InputError, match="Set `layout`"):
            read_arrays(doubtful)


@pytest.mark.parametrize(
    ("y", "options", "targets", "classes"),
    [
        (Y[:, None].astype(float), {}, [0, 1, 1, 0], ["0", "1"]),
        (np.eye(2)[Y], {}, [0, 1, 1, 0], ["0", "1"]),
        (Y.astype(bool), {}, [0, 1, 1, 0], ["0", "1"]),
        (["é", "b", "b", "é"], {}, [1, 0, 0, 1], ["b", "é"]),
        ([b"b", b"a", b"a", b"b"], {"classes": ["b", "a"]}, [0, 1, 1, 0], ["b", "a"]),
        (Y, {"classes": ["no", "yes"]}, [0, 1, 1, 0], ["no", "yes"]),
        (2 * Y - 1, {"classes": [-1, 1]}, [0, 1, 1, 0], ["-1", "1"]),
        (20 * Y, {"classes": 21}, [0, 20, 20, 0], [str(index) for index in range(21)]),
        (Y / 2, {"task": "regression"}, [[0], [0.5], [0.5], [0]], None),
        (X, {"task": "regression"}, X.tolist(), None),
    ],
)
def test_labels(read_arrays, collated, y, options, targets, classes):
    train, _ = read_arrays(X, y, **options)
    expected = np.array(targets, np.int64 if classes else np.float32)
    assert_array_equal(collated(train)[1], expected, strict=True)
    assert train.description["classes"] == classes
    assert train.description["outputs"] == (len(classes) if classes else expected.shape[1])


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, Y / 2, {}, "sample 1: the label 0.5 is not a class index.*task: regression"),
        (X, Y - 1, {}, "sample 0: the label -1 is out of range"),
        (X, Y * 250_000, {}, "the label 250000 looks out of range"),
        (X, Y * 2, {"classes": 2}, "sample 1: the label 2 is out of range"),
        (X, [0, 1, np.nan, 0], {"task": "regression"}, "sample 2: the value is nan"),
        (X, list("abab"), {"task": "regression"}, "regression needs numbers"),
        (X, X, {}, "Give one class per sample"),
        (X, Y[:3], {}, "4 samples but 3 labels"),
        (X, Y, {"classes": ["a", "a"]}, "lists 'a' 2 times"),
        (X, Y, {"classes": 2, "task": "regression"}, "contradicts"),
        (X, Y.astype(object), {}, r"y\.npy holds Python objects"),
        (X.astype(object), Y, {}, r"x\.npy holds Python objects"),
        (X.astype(complex), Y, {}, "holds complex128"),
        (X[:0], Y, {}, "holds no samples"),
        (np.where(X == 7, np.inf, X), Y, {}, r"sample 2: the value at \[1\] is inf"),
    ],
)
def test_bad_arrays(read_arrays, x, y, options, message):
    with pytest.raises(InputError, match=message):
        read_arrays(x, y, **options)


def test_a_large_map_is_checked_as_it_is_read(read_arrays, monkeypatch):
    monkeypatch.setattr(source, "_SCAN_AT_START_BYTES", 8)
    train, _ = read_arrays(np.where(X == 7, np.nan, X))
    with pytest.raises(InputError, match="sample 2"):
        train.take_batch(np.array([3, 2]))


def test_validation_files_must_match(tmp_path, read_arrays, collated):
    x, y = tmp_path / "vx.npy", tmp_path / "vy.npy"
    np.save(x, X[2:])
    np.save(y, Y[2:])
    paths = {"validation_path": x, "validation_labels_path": y}
    assert_array_equal(collated(read_arrays(X, **paths)[1])[0], X[2:])
    with pytest.raises(InputError, match=r"shape \[3\], but .* shape \[2\]"):
        read_arrays(X[:, :2], **paths)
    with pytest.raises(InputError, match="numbers its classes"):
        read_arrays(X, list("abab"), **paths)
    with pytest.raises(InputError, match="not both"):
        read_arrays(X, validation_fraction=0.5, **paths)
    x.write_bytes(x.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"vx\.npy is truncated"):
        read_arrays(X, **paths)


@pytest.mark.parametrize(
    ("keys", "options", "held_out"),
    [
        ("x_train y_train x_test y_test", {}, True),
        ("x_train y_train x_test y_test", {"inputs_key": "x_train"}, True),
        ("train_images train_labels val_images val_labels", {}, True),
        ("X y x_test other", {}, False),
        ("X y x_val y_test", {}, False),
        ("a b c d", {"inputs_key": "a", "labels_key": "b"}, False),
        ("x y c d", {"validation_inputs_key": "c", "validation_labels_key": "d"}, True),
    ],
)
def test_npz_keys(tmp_path, collated, keys, options, held_out):
    arrays = dict(zip(keys.split(), (X, Y, -X[1:], Y[1:]), strict=True))
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    train, validation = READERS["npz"](path=tmp_path / "a.npz", **options)
    np.testing.assert_equal(collated(train), (X, Y))
    np.testing.assert_equal(
        validation and collated(validation), (-X[1:], Y[1:]) if held_out else None
    )


def test_npz_validation_file(tmp_path, collated):
    np.savez(tmp_path / "a.npz", X, Y)
    np.savez(tmp_path / "b.npz", -X, 1 - Y)
    _, validation = READERS["npz"](
        path=tmp_path / "a.npz",
        validation_path=tmp_path / "b.npz",
        inputs_key="arr_0",
        labels_key="arr_1",
    )
    np.testing.assert_equal(collated(validation), (-X, 1 - Y))


def test_bad_npz(tmp_path, monkeypatch):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, a=np.zeros((4, 1000)), y=Y, objects=X.astype(object))
    with pytest.raises(InputError, match=r"arrays a, y, objects\. Set `inputs_key`"):
        READERS["npz"](path=path)
    with pytest.raises(InputError, match=r"\[objects\] holds Python objects"):
        READERS["npz"](path=path, inputs_key="objects")
    with pytest.raises(InputError, match="Use the npz reader"):
        READERS["npy"](path=path, labels_path=path)
    monkeypatch.setattr(files, "MAX_ARRAY_BYTES", 10_000)
    with pytest.raises(InputError, match=r"\[a\] .* over the limit"):
        READERS["npz"](path=path, inputs_key="a")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"a\.npz is truncated"):
        READERS["npz"](path=path)
