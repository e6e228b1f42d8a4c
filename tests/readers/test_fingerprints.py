import shutil
import tracemalloc

import numpy as np
import pytest
from numpy.lib.format import open_memmap

from dpar.readers import READERS, images, source

TABLE = "a,b,label\n" + "".join(f"{n % 7}.5,{n % 3},{'xy'[n % 2]}\n" for n in range(1000))
NAMES = [f"{'ab'[n // 6]}/{n:02}.bmp" for n in range(12)]


def fingerprints(splits):
    return [splits[0].description.get(key) for key in ("fingerprint", "validation_fingerprint")]


def test_a_table_is_told_by_every_value_and_not_by_its_form(tmp_path):
    def of(train, validation=TABLE):
        (tmp_path / "t.csv").write_bytes(train.encode())
        (tmp_path / "v.csv").write_bytes(validation.encode())
        paths = {"path": tmp_path / "t.csv", "validation_path": tmp_path / "v.csv"}
        return fingerprints(READERS["csv"](**paths))

    train, validation = of(TABLE)
    assert train == "a5232ec97ea21b75"  # Checkpoints hold it, so it must be the same everywhere.
    spreadsheet = "Title\n" + TABLE.replace(",", ";").replace(".5", ",50") + "# By row\n"
    assert of(TABLE.replace("\n", "\r\n"), spreadsheet) == [train, validation]
    for row in ("5.5000001,0,y\n", "5.5,0,x\n"):
        changed = TABLE.removesuffix("5.5,0,y\n") + row
        assert of(changed)[0] != train and of(changed)[1] == validation
        assert of(TABLE, changed)[0] == train and of(TABLE, changed)[1] != validation


@pytest.mark.parametrize(
    ("dtype", "options"), [("f4", {}), (">f8", {}), ("u1", {"normalize": True})]
)
def test_one_value_of_an_array_that_is_read_anyway(
    read_arrays, pixels, monkeypatch, dtype, options
):
    monkeypatch.setattr(source, "_BLOCK_BYTES", 8)
    x = pixels(100, 90).astype(dtype)
    before = fingerprints(read_arrays(x, **options))
    assert fingerprints(read_arrays(x.astype(x.dtype.newbyteorder()), **options)) == before
    x[0, 50] = 255 - x[0, 50]
    assert fingerprints(read_arrays(x, **options)) != before


def test_one_pixel_of_an_archive_or_a_small_mapped_file(tmp_path, read_arrays, pixels, monkeypatch):
    def of(x):
        np.savez(tmp_path / "a.npz", x=x, y=np.arange(len(x)) % 2)
        with monkeypatch.context() as patch:
            patch.setattr(source, "_BLOCK_BYTES", 8)
            archive = fingerprints(READERS["npz"](path=tmp_path / "a.npz"))
        return archive, fingerprints(read_arrays(x))

    x = np.asfortranarray(pixels(50, 40, 40, 3))
    before = of(x)
    x[31, 7, 9, 1] ^= 1
    assert all(old != new for old, new in zip(before, of(x), strict=True))


@pytest.mark.parametrize("fortran_order", [False, True])
def test_a_huge_mapped_file_is_only_sampled(tmp_path, fortran_order):
    paths = {"path": tmp_path / "x.npy", "labels_path": tmp_path / "y.npy"}
    x = open_memmap(paths["path"], "w+", np.uint8, (100, 1000, 1000, 3), fortran_order)  # Sparse.
    np.save(paths["labels_path"], np.arange(100) % 2)
    tracemalloc.start()
    train, _ = READERS["npy"](**paths)
    read_bytes = sum(piece.nbytes for piece in train.source.content())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(read_bytes, peak_bytes) < x.nbytes / 10
    x[-1, -1, -1, -1] = 1
    assert fingerprints(READERS["npy"](**paths)) != fingerprints([train])


@pytest.mark.parametrize("reader", ["image_folder", "image_zip", "image_list"])
def test_images_are_told_by_content_and_not_by_place(tmp_path, save_image, pixels, reader):
    def of(folder):
        path = folder = tmp_path / folder
        if reader == "image_zip":
            path = type(path)(shutil.make_archive(folder, "zip", tmp_path, folder.name))
        elif reader == "image_list":
            path = tmp_path / "list.txt"
            path.write_text("".join(f"{f} {f.parent.name}\n" for f in sorted(folder.glob("*/*"))))
        return fingerprints(READERS[reader](path=path))

    for name in NAMES:
        save_image(f"first/{name}", pixels(4, 4))
    seen = [of("first")]
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    assert of("copy") == seen[0]
    save_image(f"copy/{NAMES[7]}", pixels(4, 4))  # Of the same size in bytes.
    seen.append(of("copy"))
    (tmp_path / "copy" / NAMES[5]).rename(tmp_path / "copy/b/05.bmp")
    assert of("copy") not in seen and seen[0] != seen[1]


def test_a_large_folder_is_told_by_names_and_sizes(tmp_path, save_image, pixels, monkeypatch):
    def of():
        return fingerprints(READERS["image_folder"](path=tmp_path, resize=4))

    monkeypatch.setattr(images, "_HASHED_FILES", 1)
    for name in NAMES:
        save_image(name, pixels(4, 4))
    before = of()
    save_image(NAMES[3], pixels(5, 5))
    resized = of()
    (tmp_path / NAMES[3]).rename(tmp_path / "a/03x.bmp")
    assert before != resized != of()
