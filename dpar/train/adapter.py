"""Exports a PEFT model's adapter, such that PEFT alone loads the run's model from it.

PEFT saves its own weights, and trusts that loading the base again gives all the rest. So we do load
the base again, and add to the adapter each tensor that comes out different: one that was filled at
random, trained, updated by forward or set by `init_weights`. PEFT loads those too.
"""

import copy
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dpar import InputError
from dpar.train import components, weights
from dpar.train.job import Job
from dpar.train.output import ADAPTER, Folder, cannot_write, replace_file
from dpar.util.files import save_tensors
from dpar.util.seeding import random_state_kept, seed_all
from dpar.util.text import listing

_WEIGHTS = "adapter_model.safetensors"


def is_exported(job: Job) -> bool:
    """Whether the run writes one. Once it has, that one is kept up to date."""
    is_wanted = job.config.export == "trained" or weights.has_adapter(job.config.output)
    return is_wanted and weights.find_peft_model(job.model) is not None


def try_export(job: Job) -> None:
    """Raise before training what `export` would raise after it."""
    if is_exported(job):
        with tempfile.TemporaryDirectory() as scratch:
            trained = {each for each in job.optimized_parameters if each.requires_grad}
            _write(job, trained, Path(scratch))


def export(job: Job, trained: Collection[Tensor], folder: Folder) -> None:
    """Write the adapter, if the run has one."""
    if not is_exported(job):
        return
    target = folder.file(ADAPTER)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
            _write(job, trained, Path(scratch))
            for file in filter(Path.is_file, sorted(Path(scratch).rglob("*"))):
                final = target / file.relative_to(scratch)
                final.parent.mkdir(parents=True, exist_ok=True)
                replace_file(final, file.replace)
    except (OSError, SafetensorError) as error:
        raise cannot_write(target, str(error)) from None


def _write(job: Job, trained: Collection[Tensor], root: Path) -> None:
    model = weights.find_peft_model(job.model)
    inside = set(model.parameters())
    if outside := [n for n, p in job.model.named_parameters() if p in trained and p not in inside]:
        raise _cannot_hold(job, outside, "which are trained outside the PEFT model")
    for name, path in _save(model, root).items():
        _complete(job, model, name, path)


def _base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _save(model: Any, root: Path) -> dict[str, Path]:
    """Save what PEFT would, and return the folder of each of the model's adapters."""
    import peft

    folders = {name: root if name == "default" else root / name for name in model.peft_config}
    if isinstance(model, peft.PeftModel):
        model.save_pretrained(root)
        return folders
    # Its layers were injected, so its own save_pretrained may not know of them.
    folders = folders if len(folders) > 1 else dict.fromkeys(folders, root)
    for name, path in folders.items():
        config = copy.copy(model.peft_config[name])
        config.base_model_name_or_path = getattr(model, "name_or_path", None) or None
        config.save_pretrained(str(path))
        state = peft.get_peft_model_state_dict(model, adapter_name=name)
        state = {f"base_model.model.{key}": each for key, each in state.items()}
        save_tensors(state, path / _WEIGHTS)
    return folders


def _complete(job: Job, model: Any, name: str, path: Path) -> None:
    """Add to the adapter in `path` what it lacks, and see that it then loads."""
    import peft

    with random_state_kept(job.comm.device):
        seed_all(job.comm.device, job.config.seed, "adapter")  # Not as the run's base was filled.
        loaded = _load_again(job, model, name, path)
    ours, theirs = _base_tensors(model), _base_tensors(loaded)
    differing = {
        place: tensor
        for place, (_, tensor) in ours.items()
        if place not in theirs or not _is_cast_of(tensor, theirs[place][1])
    }
    lacking = {
        key: differing[place]
        for place, (key, tensor) in theirs.items()
        if place in differing and differing[place].shape == tensor.shape
    }
    if lacking:
        completed = path / f"new-{_WEIGHTS}"  # The old file may still be mapped.
        save_tensors(load_file(path / _WEIGHTS) | lacking, completed)
        peft.set_peft_model_state_dict(loaded, load_file(completed.replace(path / _WEIGHTS)), name)
        theirs = _base_tensors(loaded)
    if wrong := [
        place
        for place, tensor in differing.items()
        if place not in theirs or not _is_cast_of(theirs[place][1], tensor)
    ]:
        raise _cannot_hold(job, wrong, "which do not fit the base model as it is loaded")


def _load_again(job: Job, model: Any, name: str, path: Path) -> Any:
    """A new base with the adapter. It is the one that the adapter names, or else the config's."""
    import peft

    base, config = _base_of(model), model.peft_config[name]
    if getattr(base, "name_or_path", None) and not getattr(base, "is_quantized", False):
        # A base that fails to load like this fails for the user too, who then builds it by hand.
        with suppress(Exception):
            fresh = type(base).from_pretrained(
                config.base_model_name_or_path or base.name_or_path,
                revision=config.revision,
                config=copy.deepcopy(base.config),
                ignore_mismatched_sizes=True,
            )
            return peft.PeftModel.from_pretrained(fresh, path, name, torch_device="cpu")
    loaded = weights.find_peft_model(components.build_model(job.config, job.train_data))
    peft.set_peft_model_state_dict(loaded, load_file(path / _WEIGHTS), name)
    return loaded


def _base_tensors(model: Any) -> dict[str, tuple[str, Tensor]]:
    """By its name in the plain base, each tensor's key in an adapter's file, and the tensor.

    It leaves out an adapter's own weights, and those that `modules_to_save` has replaced.
    """
    base, found = _base_of(model), {}
    prefix = next(name for name, each in model.named_modules() if each is base)
    for key, tensor in base.state_dict().items():
        parts = key.split(".")
        if isinstance(tensor, Tensor) and not {*model.peft_config, "original_module"} & {*parts}:
            place = ".".join(part for part in parts if part != "base_layer")
            found[place] = f"{prefix or 'base_model.model'}.{key}", tensor
    return found


def _is_cast_of(tensor: Tensor, source: Tensor) -> bool:
    """Whether it is `source` in another dtype. A base is often loaded in 16 bits, then widened."""
    tensor, source = tensor.cpu(), source.cpu()
    narrow = [torch.bfloat16, torch.float16] if source.is_floating_point() else []
    casts = (source.to(each).to(tensor.dtype) for each in [tensor.dtype, *narrow])
    return any(torch.equal(tensor, each) for each in casts)


def _cannot_hold(job: Job, names: list[str], why: str) -> InputError:
    folder = job.config.output / ADAPTER
    return job.config.error(
        "export",
        f"a PEFT adapter cannot hold {listing(names)}, {why}. Make them part of the model that "
        "peft.get_peft_model is given and from_pretrained builds, or go without an adapter: set "
        f"`export: all`{f', and move {folder} away' * folder.exists()}.",
    )
