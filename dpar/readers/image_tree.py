"""Images sorted into one folder a class, on disk or in an archive."""

from collections.abc import Callable
from pathlib import Path

from dpar import InputError
from dpar.readers.dataset import Part, Splits, assemble, wants_test_files
from dpar.readers.images import ImageSource, Mode, Store
from dpar.readers.labels import Labels
from dpar.readers.options import ImageOptions
from dpar.readers.text import clean

_TRAIN = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing")


def read_tree(
    reader: str,
    scan: Callable[[Path], tuple[Store, list[str]]],
    path: Path,
    validation_path: Path | None,
    classes: list[str | int] | None,
    mode: Mode,
    options: ImageOptions,
) -> Splits:
    """Read a tree of class folders for the named `reader`. `scan` lists the images at a path."""

    def part(store: Store, names: list[str], depth: int) -> Part:
        for name in names:
            if name.count("/") <= depth:
                raise InputError(
                    f"{store.where(name)} is not in a class's folder. Move it into one, or use "
                    "the image_list reader."
                )
        folders = [clean(name.split("/")[depth]) for name in names]
        labels = Labels(folders, lambda row: store.where(names[row]))
        source = ImageSource(store, names, mode, options.get("resize"))
        return Part(store.where("/".join(names[0].split("/")[:depth])), source, labels)

    store, names = scan(path)
    depth, held_out = _wrapping_depth(names), []
    folders: dict[str, list[str]] = {}
    for name in names:
        folders.setdefault(name.split("/")[depth].lower(), []).append(name)
    training = next((folders[name] for name in _TRAIN if name in folders), None)
    if training and folders.keys() & _HELD_OUT:
        names, depth = training, depth + 1
        # A test folder without classes is for prediction.
        splits = (folders[name] for name in _HELD_OUT if name in folders)
        held_out = next((s for s in splits if any(n.count("/") > depth for n in s)), [])
    train, validation = part(store, names, depth), None
    if classes is None and len(set(train.labels.values)) == 1:
        raise InputError(
            f"{path} has only one class, {train.labels.values[0]!r}. "
            "Give each class its own folder, with no images beside these folders."
        )
    if validation_path is not None:
        store, names = scan(validation_path)
        validation = part(store, names, _wrapping_depth(names))
    elif held_out and wants_test_files(options):
        validation = part(store, held_out, depth)
    return assemble(reader, train, validation, options, classes=classes, mode=mode)


def _wrapping_depth(names: list[str]) -> int:
    """How many lone folders wrap the classes, as zipping a folder adds one."""
    depth, deepest = 0, min(name.count("/") for name in names) - 1
    # The names are sorted, so a folder that holds the first and the last holds them all.
    first, last = names[0].split("/"), names[-1].split("/")
    while depth < deepest and first[depth] == last[depth]:
        depth += 1
    return depth
