import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader

from dpar import InputError
from dpar.readers import READERS, image_zip, images

NAMES = ["big cat/a 1.PNG", "big cat/more/b.bmp", "élan/c.png", "élan/d.tif"]


@pytest.fixture
def tree(tmp_path, pixels, save_image):
    """Four images in set/, among stray files. Returns the samples expected."""
    arrays = pixels(4, 5, 6, 3)
    for name, array in zip(NAMES, arrays, strict=True):
        save_image(f"set/{name}", array)
    for name in (".DS_Store", "élan/._c.png", "élan/Thumbs.db", "__MACOSX/élan/c.png", "README"):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_bytes(b"not an image")
    return arrays.transpose(0, 3, 1, 2).astype(np.float32) / 255, np.array([0, 0, 1, 1])


def zipped(tmp_path, inside="set"):
    shutil.make_archive(
        tmp_path / "set", "zip", tmp_path if inside == "set" else tmp_path / "set", inside
    )
    return tmp_path / "set.zip"


def test_folder(tmp_path, tree, collated):
    (tmp_path / "set/élan/loop").symlink_to(tmp_path / "set")
    train, validation = READERS["image_folder"](path=tmp_path / "set")
    np.testing.assert_equal(collated(train), tree)
    assert train.description["classes"] == ["big cat", "élan"]
    assert validation is None and train.take_batch is None


@pytest.mark.parametrize("inside", ["set", "."])
def test_zip_with_and_without_a_wrapping_folder(tmp_path, tree, collated, inside):
    train, _ = READERS["image_zip"](path=zipped(tmp_path, inside))
    np.testing.assert_equal(collated(pickle.loads(pickle.dumps(train))), tree)
    assert train.description["classes"] == ["big cat", "élan"]


def test_zip_names_from_other_systems(tmp_path, tree):
    path = tmp_path / "other.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("XXlan/a.png", "cat\\b.png"):
            archive.writestr(name, (tmp_path / "set" / NAMES[0]).read_bytes())
    path.write_bytes(path.read_bytes().replace(b"XXlan", "élan".encode()))  # Without the flag.
    assert READERS["image_zip"](path=path)[0].description["classes"] == ["cat", "élan"]


def test_train_and_val_folders(tmp_path, save_image, pixels, collated):
    for name in ("train/2/a", "train/10/a", "val/10/a", "test/unlabelled"):
        save_image(f"set/{name}.png", pixels(2, 2))
    for train, validation in (
        READERS["image_folder"](path=tmp_path / "set"),
        READERS["image_zip"](path=zipped(tmp_path)),
        READERS["image_folder"](path=tmp_path / "set/train", validation_path=tmp_path / "set/val"),
    ):
        assert train.description["classes"] == ["2", "10"]
        assert (len(train), collated(validation)[1].tolist()) == (2, [1])


@pytest.mark.parametrize(
    "line",
    ["{} {}\n", "{}\t{}\r\n", "{},{}\n\n", '"{}";"{}"\n', "  ./{}   {}  \n# a remark\n"],
)
@pytest.mark.parametrize("heading", ["", "\ufeffMy images\npath,label\n"])
def test_list(tmp_path, tree, collated, line, heading):
    labels = ["big cat", "big cat", "elk", "elk"]
    content = heading + "".join(map(line.format, NAMES, labels)).replace("more/", "more\\")
    (tmp_path / "list.txt").write_bytes(content.encode())
    train, _ = READERS["image_list"](path=tmp_path / "list.txt", root=tmp_path / "set")
    np.testing.assert_equal(collated(train), tree)
    assert train.description["classes"] == ["big cat", "elk"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gone.png 0\nélan/c.png 1\n", "line 1: there is no image 'gone.png'"),
        ("élan/c.png 0\nélan/d.tif\n", "line 2: the label is missing"),
        ("élan/c.png 0\n\nélan/d.tif 2\n", "line 3: the label 2 is out of range"),
        ("élan/c.png 0 1\n", "line 1: '0 1' is more than one label"),
        ("", "lists no images"),
    ],
)
def test_bad_lists(tmp_path, tree, content, message):
    (tmp_path / "set/list.txt").write_bytes(content.encode())
    with pytest.raises(InputError, match=message):
        READERS["image_list"](path=tmp_path / "set/list.txt", classes=2)


@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("L", 1)])
def test_mixed_modes_and_sizes(tmp_path, save_image, collated, mode, channels):
    grey = Image.new("L", (7, 9), 51)
    for index, source_mode in enumerate(["L", "LA", "P", "RGB", "RGBA", "CMYK"]):
        save_image(f"a/{index}.tif", grey.convert(source_mode).resize((3 + index, 9)))
    save_image("a/deep.png", np.full((3, 3), 51 * 257, np.uint16))
    save_image("b/clear.png", Image.new("RGBA", (2, 2), (9, 9, 9, 0)))
    with pytest.raises(InputError, match=r"1\.tif has height and width \[9, 4\].*`resize`"):
        READERS["image_folder"](path=tmp_path, mode=mode)
    x, _ = collated(READERS["image_folder"](path=tmp_path, mode=mode, resize=[4, 5])[0])
    assert x.shape == (8, channels, 4, 5)
    assert (x[:7] == np.float32(0.2)).all() and (x[7] == 1).all()


@pytest.mark.parametrize("extension", ["png", "tif", "JPG"])
def test_exif_rotation(tmp_path, save_image, extension):
    upright = np.kron(np.uint8([[0, 255, 255], [0, 0, 255]]), np.ones((8, 8), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    save_image(f"a/turned.{extension}", np.rot90(upright), exif=exif)
    save_image("b/upright.png", upright)
    train, _ = READERS["image_folder"](path=tmp_path)
    assert_array_equal(train[0][0].round(), train[1][0])


def test_images_load_lazily_and_a_truncated_one_is_named(tmp_path, tree, save_image, pixels):
    path = save_image("set/élan/e.jpg", pixels(64, 64, 3))
    path.write_bytes(path.read_bytes()[:1500])
    for name, where in (("image_folder", tmp_path / "set"), ("image_zip", zipped(tmp_path))):
        train, _ = READERS[name](path=where, resize=4)
        with pytest.raises(InputError, match=r"élan/e\.jpg is truncated"):
            train[4]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("loose.png", r"loose\.png is not in a class's folder"),
        ("élan/photo.HEIC", r"photo\.HEIC is an image in a format"),
        ("élan/empty.png", r"empty\.png is truncated or not an image"),
    ],
)
def test_bad_folders(tmp_path, tree, name, message):
    (tmp_path / "set" / name).touch()
    with pytest.raises(InputError, match=message):
        READERS["image_folder"](path=tmp_path / "set")


def test_limits(tmp_path, tree, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 29)
    with pytest.raises(InputError, match="over the limit of 29 pixels"):
        READERS["image_folder"](path=tmp_path / "set")
    monkeypatch.setattr(image_zip, "MAX_IMAGE_BYTES", 50)
    with pytest.raises(InputError, match=r"a 1\.PNG holds .* over the limit"):
        READERS["image_zip"](path=zipped(tmp_path))


def test_normalisation(tmp_path, tree):
    train, _ = READERS["image_folder"](path=tmp_path / "set", normalize=True)
    np.testing.assert_allclose(train.description["mean"], tree[0].mean((0, 2, 3)), rtol=1e-6)


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_read_archives_and_maps(tmp_path, tree, read_arrays, method, workers):
    archive, mapped = READERS["image_zip"](path=zipped(tmp_path))[0], read_arrays(*tree)[0]
    dataset = ConcatDataset([archive, mapped] * 20)
    for x, y in DataLoader(dataset, 4, num_workers=workers, multiprocessing_context=method):
        torch.testing.assert_close((x, y), tuple(map(torch.from_numpy, tree)), rtol=0, atol=0)


def test_a_list_of_images_does_not_guess_how_a_class_is_spelled(tmp_path, save_image, pixels):
    save_image("a.png", pixels(2, 2))
    (path := tmp_path / "list.txt").write_text("a.png cat\na.png kočka\n", "cp1250")
    with pytest.raises(InputError, match=r"'koèka'.*`encoding`"):
        READERS["image_list"](path=path)
    train, _ = READERS["image_list"](path=path, encoding="cp1250")
    assert train.description["classes"] == ["cat", "kočka"]
