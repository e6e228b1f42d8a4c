"""convert_batchnorm: synchronises the batch-norm layers of an existing model."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from dpar.comm.group import Group
from dpar.communicator import Communicator
from dpar.nn.batch_norm import MultiNodeBatchNormalization, name_layers
from dpar.nn.batch_norm_function import global_batch_norm
from dpar.util.torch_private import BatchNorm

Model = TypeVar("Model", bound=nn.Module)


def convert_batchnorm(model: Model, comm: Communicator) -> Model:
    """Make every batch-norm layer a MultiNodeBatchNormalization, in place, and return `model`.

    The layers share statistics over `comm`. Each stays the same object and an instance of its old
    class, so its parameters, hooks, mode and overridden methods all carry on.
    """
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, LazyModuleMixin) and "BatchNorm" in type(module).__name__:
            raise ValueError(f"{name!r} is lazy; run the model once before convert_batchnorm")
        if "BatchNorm" in getattr(module, "original_name", ""):
            raise ValueError(f"{name!r} is TorchScript; train the unscripted model")
        if isinstance(module, BatchNorm):
            layers[name] = module
    for layer in layers.values():
        if not isinstance(layer, MultiNodeBatchNormalization):
            layer.__class__ = _synchronised_class(cast(Any, type(layer)))
        vars(layer)["_comm"] = comm
    name_layers(model)
    return model


@cache
def _synchronised_class(original: Any) -> type[BatchNorm]:
    def redirected_forward(self: MultiNodeBatchNormalization, *args: Any, **kwargs: Any) -> Any:
        # A subclass may reach F.batch_norm through super() or call it directly.
        group = self._training_group()
        if group is None:
            return original.forward(self, *args, **kwargs)
        with _Redirect(group, self._name):
            return original.forward(self, *args, **kwargs)

    def reduce(self: MultiNodeBatchNormalization, protocol: int) -> tuple[Any, ...]:
        return _new_layer, (original,), self.__getstate__()

    stock = original.forward in (BatchNorm.forward, nn.SyncBatchNorm.forward)
    members = {
        "forward": MultiNodeBatchNormalization.forward if stock else redirected_forward,
        "__reduce_ex__": reduce,
        "__module__": __name__,
    }
    bases = (original, MultiNodeBatchNormalization)
    return type(
        f"MultiNode{original.__name__}", bases[1:] if original is BatchNorm else bases, members
    )


def _new_layer(original: Any) -> BatchNorm:
    """Pickled models refer to this function by name."""
    return object.__new__(_synchronised_class(original))


class _Redirect(TorchFunctionMode):
    """Turns training-mode calls of `F.batch_norm` into `global_batch_norm`."""

    def __init__(self, group: Group, name: str) -> None:
        super().__init__()
        self._group, self._name = group, name

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        tensors = (input, running_mean, running_var, weight, bias)
        if not training:
            return F.batch_norm(*tensors, False, momentum, eps)
        return global_batch_norm(self._group, self._name, *tensors, momentum, eps)
