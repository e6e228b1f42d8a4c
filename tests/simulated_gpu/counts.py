"""What each training step costs. The counts do not depend on timing, so tests can assert them."""

import atexit
import dataclasses
import json
import os
from pathlib import Path


@dataclasses.dataclass
class Counts:
    operations: int = 0  # Kernels, copies and NCCL calls. One torch operation counts once.
    host_synchronisations: int = 0
    bytes_sent: int = 0  # By this rank, if NCCL uses a ring.
    peak_memory: int = 0  # Allocated bytes, torch's and CuPy's together.
    buckets: int = 0  # Reductions that backward starts from hooks, rather than from a layer.
    early_buckets: int = 0  # Those after which backward still launched a layer's kernel.
    events_created: int = 0  # Through CuPy's and torch.cuda's classes.
    streams_created: int = 0  # Likewise. Wrapping a handle creates none.
    uploads: int = 0  # Copies from the host to the device.
    cupy_blocks: int = 0  # Entries into the `with` block of a CuPy Stream or Device.


steps = []
current = Counts()
allocated = 0
_buckets_since_a_layer = 0


def place_in_backward():
    """Replaced once torch is loaded. Gives "layer", "hook", or None outside backward."""


def add_operation(is_reduction=False):
    global _buckets_since_a_layer
    current.operations += 1
    place = place_in_backward()
    if place == "layer":
        current.early_buckets += _buckets_since_a_layer
    if place != "hook":
        _buckets_since_a_layer = 0
    elif is_reduction:
        current.buckets += 1
        _buckets_since_a_layer += 1


def add_memory(nbytes):
    global allocated
    allocated += nbytes
    current.peak_memory = max(current.peak_memory, allocated)


def end_step():
    """Called as an optimizer's step returns."""
    global current, _buckets_since_a_layer
    steps.append(current)
    current = Counts(peak_memory=allocated)
    _buckets_since_a_layer = 0


@atexit.register
def _write():
    if steps and (folder := os.environ.get("DPAR_SIMULATED_GPU_COUNTS")):
        rank = os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK", "0")
        Path(folder).mkdir(parents=True, exist_ok=True)
        rows = "".join(json.dumps(dataclasses.asdict(step)) + "\n" for step in steps)
        Path(folder, f"rank-{rank}.jsonl").write_text(rows)
