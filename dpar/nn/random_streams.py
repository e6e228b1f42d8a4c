"""Gives each rank its own stream of torch's random numbers, once training starts.

One `torch.manual_seed(0)` on every rank would give them all the same dropout masks and noise.
Rank 0 keeps its stream, and each other rank takes a seed that follows from the stream and its rank.
That needs no collective. NumPy's and Python's generators are left alone, for shared decisions.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dpar.comm.group import Group
from dpar.util.seeding import derive_seed, seed_gpu

# torch seeds the CPU from a seed's low 32 bits. The high ones say which rank's own stream it is,
# and they travel with the generator's state, so a restored stream is not separated again.
_MARK = 0x64 << 24


class RandomStreams:
    """Get it with `group.shared`. It does nothing until an optimizer has been wrapped."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._device = "cpu"
        self._is_active = False
        self._own_seed: int | None = None  # The latest that is known to be this rank's alone.
        self._before: list[torch.Tensor] = []  # The states around the latest separation.
        self._after: list[torch.Tensor] = []

    def compare(self) -> int:
        """Note whether the program has seeded each rank by itself. Collective.

        Returns rank 0's seed.
        """
        seed = torch.initial_seed()
        seeds = self._group.allgather_object(seed, "comparing the random seeds")
        self._own_seed = seed if seeds.count(seed) == 1 else None
        return int(seeds[0])

    def begin(self, device: str) -> int:
        """As `compare`, in a program that trains."""
        self._device = device
        # Logical ranks seed each part of a batch instead.
        self._is_active = self._group.rank > 0 and not self._group.logical_ranks
        return self.compare()

    def separate(self) -> bool:
        """Training goes on from here. Returns whether this rank had to take a new stream.

        It is called again and again, since a program may seed the ranks alike for each epoch.
        """
        if not self._is_active or (seed := torch.initial_seed()) == self._own_seed:
            return False
        mark, self._own_seed = _MARK | self._group.rank, seed
        if seed >> 32 == mark:
            return False
        self._before = self._states()
        self._own_seed = mark << 32 | derive_seed(self._before[0].numpy().tobytes(), mark)
        self._seed(self._own_seed)
        self._after = self._states()
        return True

    def rejoin(self) -> None:
        """Training had not started after all. Go back, unless the new stream has been used."""
        if all(map(torch.equal, self._states(), self._after)):
            self._set_states(self._before)

    @contextmanager
    def alike(self, seed: int) -> Iterator[None]:
        """A block in which all ranks draw the same numbers."""
        states = self._states()
        self._seed(seed)
        try:
            yield
        finally:
            self._set_states(states)

    def _seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._device != "cpu":
            seed_gpu(self._device, seed)

    def _states(self) -> list[torch.Tensor]:
        on_gpu = [] if self._device == "cpu" else [torch.cuda.get_rng_state(self._device)]
        return [torch.get_rng_state(), *on_gpu]

    def _set_states(self, states: list[torch.Tensor]) -> None:
        torch.set_rng_state(states[0])
        for state in states[1:]:
            torch.cuda.set_rng_state(state, self._device)
