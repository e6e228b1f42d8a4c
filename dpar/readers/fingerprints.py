"""Hashes of what data files hold, which are the same on every machine."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import xxhash

Item = TypeVar("Item")


def fingerprint(*contents: Iterable[Any]) -> str:
    """Of all the buffers that `contents` give. XXH3 keeps up with memory, unlike hashlib's."""
    digest = xxhash.xxh3_64()
    for content in contents:
        for buffer in content:
            digest.update(buffer)
    return digest.hexdigest()


def array_content(array: np.ndarray) -> Iterator[np.ndarray]:
    """The values in memory order and little-endian, in pieces so that no whole copy is made."""
    flags: Any = ["external_loop", "buffered", "grow_inner"]
    operand_flags: Any = ["readonly", "contig"]
    dtype = array.dtype.newbyteorder("<")
    with np.nditer(array, flags, operand_flags, [dtype], buffersize=2**16) as pieces:
        yield from (np.asarray(piece).view(np.uint8) for piece in pieces)


def evenly_spaced(items: Sequence[Item], most: int) -> Sequence[Item]:
    """All the `items`, or no more than `most` of them."""
    return items[:: -(-len(items) // most)]
