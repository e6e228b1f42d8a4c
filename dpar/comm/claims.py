"""Facts that ride on the next collective's check, so that stating one waits for no other rank."""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from dpar.errors import InputError


class Claim(NamedTuple):
    """Something that should be the same on every rank that states it."""

    fact: object  # Its `==` may allow for rounding, and its `str` is shown.
    fix: str = ""


# One rank's, by what they are about.
Claims = dict[Hashable, Claim]
# A rank that makes this many between two collectives states none, so that they cannot pile up.
MOST_CLAIMS = 256


def digest_of(claims: Sequence[Claim]) -> int:
    """The same on two ranks if their claims are."""
    return zlib.crc32(ascii(claims).encode())


def in_conflict(everyone: Sequence[Sequence[Claim]]) -> list[list[Claim]]:
    """Each rank's claims that not all share, or nothing if some ranks have merely claimed more."""
    stated = [each for each in everyone if each]
    shared = [claim for each in stated[:1] for claim in each if all(claim in s for s in stated)]
    if not stated or any(all(claim in shared for claim in each) for each in stated):
        return []
    return [[claim for claim in each if claim not in shared] for each in everyone]


def require_two_values(everyone: Sequence[Mapping[tuple[int, str], int]]) -> None:
    """Given what each rank told `Group.count_values`. A rank with more values told it nothing."""
    for call in everyone[0]:
        if sum(counts.get(call, 2) for counts in everyone) == 1:
            raise InputError(
                f"Expected more than 1 value per channel when training, but {call[1]} got one on "
                "all ranks together. Drop a last batch of one sample with drop_last.",
                on_every_rank=True,
            )
