"""Python imports this as it starts, in every process that has this folder on its path.

Each part of the simulator loads only when a program asks for the thing that it replaces.
"""

import ctypes
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder


def _part(name):
    return importlib.import_module(f"tests.simulated_gpu.{name}")


class _Libraries(ctypes.CDLL):
    def __new__(cls, name, *arguments, **options):
        return _part("driver") if name == "libcuda.so.1" else super().__new__(cls)


class _Imports:
    def find_spec(self, name, path=None, target=None):
        if name == "cupy":
            return ModuleSpec(name, self)
        if name != "torch" or (spec := PathFinder.find_spec(name)) is None:
            return None
        load_torch = spec.loader.exec_module

        def load_and_add_gpus(module):
            load_torch(module)
            _part("pytorch").install()

        spec.loader.exec_module = load_and_add_gpus
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        sys.modules.update(_part("cupy").modules())


ctypes.CDLL = _Libraries
sys.meta_path.insert(0, _Imports())
