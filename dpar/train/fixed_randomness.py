"""Replaces a forward pass's noise with constants, so that it is the same in any size of batch.

A seed is not enough: a sample's dropout mask depends on its place in the batch.
"""

from typing import Any

from dpar.util.torch_private import DispatchMode, argument_names

_CONSTANTS = {"bernoulli": 1.0} | dict.fromkeys(
    ["rand", "rand_like", "uniform", "randn", "randn_like", "normal"], 0.5
)
_MOST_CONSTANTS = 10_000  # Or a loop that draws until it is content would never end.


class FixedRandomness(DispatchMode):
    """Inside it, dropout keeps everything and noise is constant. Other draws stay random."""

    _constants = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.__name__.partition(".")[0].rstrip("_"), kwargs or {}
        if name == "native_dropout":
            return op(args[0], 0.0, True)
        # A GPU's attention and recurrent kernels draw their masks themselves.
        for index, argument in enumerate(argument_names(op)[: len(args)]):
            if argument in ("dropout_p", "dropout"):
                args = (*args[:index], 0.0, *args[index + 1 :])
        result = op(*args, **kwargs)
        if name in _CONSTANTS and self._constants < _MOST_CONSTANTS:
            self._constants += 1
            result.fill_(_CONSTANTS[name])
        return result
