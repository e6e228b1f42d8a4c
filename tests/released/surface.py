"""Lists what a program or a config can rely on, as lines that compare as text.

    python -m tests.released.surface > tests/released/surface.txt

Run that at a release, and only then: the file holds what every later version must still offer.
"""

import argparse
import importlib
import inspect
from unittest import mock

import torch

import dpar
from dpar.readers import READERS
from dpar.train.config import Config
from dpar.train.config.signatures import parameters_of
from dpar.train.measures import MEASURES
from dpar.train.models import MODELS
from dpar.train.schedules import SCHEDULES

COMMANDS = ["dpar.train.__main__", "dpar.verify", "dpar.predict", "dpar.doctor.__main__"]


def parameters(owner, function):
    """A line for each parameter, with its place if that matters, and one for the required ones."""
    found = {name: each for name, each in parameters_of(function).items() if name != "self"}
    named = [p for p in found.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{owner} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, each in enumerate(found.values()):
        at = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        default = "" if each.default is each.empty else f" = {each.default!r}"
        bare = each.replace(annotation=each.empty, default=each.empty)
        yield f"{owner} takes {bare}{default}{at}"


def members(owner, instance, base=object):
    for name in sorted(set(dir(instance)) - set(dir(base))):
        if not name.startswith("_") or name in ("__enter__", "__iter__", "__len__"):
            yield f"{owner} has {name}"
            if inspect.isroutine(member := getattr(instance, name)):
                yield from parameters(f"{owner}.{name}", member)


def api(folder):
    for name in dpar.__all__:
        if name in ("Communicator", "Loader"):  # Only dpar calls these classes.
            continue
        yield from parameters(f"dpar.{name}", getattr(dpar, name))
    comm = dpar.create_communicator(device="cpu")
    yield from members("communicator", comm)
    yield from members("loader", dpar.create_loader([0], comm, 1))
    with dpar.Checkpointer(folder, comm) as checkpointer:
        yield from members("checkpointer", checkpointer)
    plain, wrapped = (torch.optim.SGD([torch.zeros(1)]) for _ in range(2))
    added = set(dir(dpar.create_multi_node_optimizer(wrapped, comm))) - set(dir(plain))
    yield from (f"optimizer has {name}" for name in sorted(added))


def config_keys():
    schema = Config.model_json_schema()
    for section, keys in {"Config": schema, **schema["$defs"]}.items():
        yield f"config {section} requires ({', '.join(keys.get('required', []))})"
        for name, key in keys.get("properties", {}).items():
            default = key.get("default")
            yield f"config {section}.{name}{'' if isinstance(default, dict) else f' = {default!r}'}"
            for branch in [key, *key.get("anyOf", [])]:
                for choice in branch.get("enum", [branch["const"]] if "const" in branch else []):
                    yield f"config {section}.{name} may be {choice!r}"
    built_in = {"data": READERS, "model": MODELS, "schedule": SCHEDULES, "measure": MEASURES}
    for key, factories in built_in.items():
        for name, factory in factories.items():
            yield from parameters(f"config {key} {name}", factory)


def flags():
    for command in COMMANDS:
        parse = mock.patch.object(
            argparse.ArgumentParser, "parse_intermixed_args", autospec=True, side_effect=EOFError
        )
        with parse as called:
            try:
                importlib.import_module(command).main()
            except EOFError:
                actions = called.call_args.args[0]._actions
        name = command.removesuffix(".__main__")
        positional = [each.dest for each in actions if not each.option_strings]
        yield f"{name} takes ({', '.join(positional)})"
        for action in actions:
            for flag in action.option_strings:
                yield f"{name} {flag} = {action.default!r}"
                yield from (f"{name} {flag} may be {each!r}" for each in action.choices or ())


def surface(folder):
    return [*api(folder), *config_keys(), *flags()]


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as scratch:
        print(*surface(scratch), sep="\n")
