import json
import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dpar import InputError
from dpar.readers import READERS, read_inputs


def predicted(path, dataset):
    inputs = read_inputs(path, json.loads(json.dumps(dataset.description)))
    inputs = pickle.loads(pickle.dumps(inputs))
    return np.stack([inputs[index] for index in range(len(inputs))]), [str(n) for n in inputs.names]


def test_every_format_gives_the_validation_samples(
    tmp_path, read_arrays, pixels, save_image, collated
):
    images, new = pixels(3, 5, 6), tmp_path / "new"
    files = ["a.png", "b c.png", "sub/d.png"]
    for name, image in zip(files, images, strict=True):
        save_image(f"new/{name}", image)
    np.save(new / "x.npy", images)
    np.save(new / "y.npy", [0, 1, 0])
    np.save(new / "channels.npy", images[..., None].astype(float))
    np.save(new / "single.npy", images[0])
    np.savez(new / "x.npz", images=images[:, None], labels=[0, 1, 0])
    rows = images.reshape(3, -1)
    np.savetxt(new / "x.csv", rows, "%d", ",")
    header = ";".join(["label", *(f"pixel{index}" for index in range(30))])
    np.savetxt(new / "named.csv", np.c_[[0, 1, 0], rows], "%d", ";", header=header, comments="")
    (new / "list.txt").write_text("a.png\nb c.png 1\nsub/d.png\n")
    shutil.make_archive(tmp_path / "new", "zip", new)
    train, validation = read_arrays(
        pixels(4, 5, 6),
        validation_path=new / "x.npy",
        validation_labels_path=new / "y.npy",
        **{"normalize": True, "resize": 8, "crop": 7, "flip": True},
    )
    expected = collated(validation)[0]
    names = {
        **dict.fromkeys(["x.npy", "channels.npy", "x.npz"], ("0", "1", "2")),
        **dict.fromkeys([".", "list.txt", "../new.zip"], files),
        "x.csv": ["1", "2", "3"],
        "named.csv": ["2", "3", "4"],
        "single.npy": ["0"],
        "a.png": ["a.png"],
    }
    for name, expected_names in names.items():
        x, found_names = predicted(new / name, train)
        assert found_names == list(expected_names), name
        assert_array_equal(x, expected[: len(expected_names)], name, strict=True)


def test_images_are_brought_to_the_training_size_and_mode(read_arrays, pixels, save_image):
    train, _ = read_arrays(pixels(2, 5, 6))
    x, _ = predicted(save_image("big.png", np.full((50, 40, 3), 51, np.uint8)), train)
    assert_array_equal(x, np.full((1, 1, 5, 6), 0.2, np.float32), strict=True)


def test_digits_take_their_own_range_in_arrays_and_white_in_images(tmp_path, save_image):
    train, _ = READERS["digits"]()
    np.save(tmp_path / "x.npy", np.full((1, 64), 16.0))
    for path in (tmp_path / "x.npy", save_image("x.png", np.full((8, 8), 255, np.uint8))):
        assert_array_equal(predicted(path, train)[0], np.ones((1, 1, 8, 8)))


@pytest.fixture
def table(tmp_path):
    (tmp_path / "train.csv").write_text("a;label;b\n1,5;x;2\n3,5;y;6\n")
    return READERS["csv"](path=tmp_path / "train.csv", normalize=True)[0]


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("a,b\n3.5,2\n", "2"),
        ("New rows\n\nfile;b;label;a\nx.png;2;;3,5\n", "4"),
        ("a;b\n3,500;2\n", "2"),
        ("a,b\n3.500,2\n", "2"),
        ("3.5,2\n", "1"),
    ],
)
def test_table_columns_are_matched_by_name(tmp_path, table, content, row):
    (tmp_path / "new.csv").write_text(content)
    x, names = predicted(tmp_path / "new.csv", table)
    assert (x.tolist(), names) == ([[1, -1]], [row])


@pytest.mark.parametrize("content", ["7,1,2\n", "1,2\n"])
def test_tables_without_a_header_may_keep_their_label(tmp_path, content):
    (tmp_path / "train.csv").write_text("0,5,6\n1,7,8\n")
    train, _ = READERS["csv"](path=tmp_path / "train.csv", header=False, label=1)
    (tmp_path / "new.csv").write_text(content)
    assert predicted(tmp_path / "new.csv", train)[0].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,c\n1,2\n", "has no column 'b'"),
        ("1,2,3\n", "3 columns of inputs, but the model takes 2"),
        (",2\n1,2\n", "row 1, column '1': the value is missing"),
    ],
)
def test_tables_that_do_not_fit(tmp_path, table, content, message):
    (tmp_path / "new.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        predicted(tmp_path / "new.csv", table)


def test_other_inputs_that_do_not_fit(tmp_path, table, read_arrays, pixels, save_image):
    np.save(tmp_path / "x.npy", pixels(2, 5, 6) / 255)
    with pytest.raises(InputError, match="whole pixel values from 0 to 255"):
        predicted(tmp_path / "x.npy", read_arrays(pixels(2, 5, 6))[0])
    with pytest.raises(InputError, match=r"shape \[2, 5, 6\], but .* shape \[2\]"):
        predicted(tmp_path / "x.npy", table)
    with pytest.raises(InputError, match="holds images, but"):
        predicted(save_image("x.png", pixels(2, 2)), table)
    with pytest.raises(InputError, match="does not exist"):
        predicted(tmp_path / "gone.npy", table)
    with pytest.raises(InputError, match="built-in reader"):
        read_inputs(tmp_path / "x.npy", {})
