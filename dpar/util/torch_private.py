"""Uses of torch's private API, to check at each release. The adapters have a file of their own."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, TypeVar

import torch
from torch._utils import ExceptionWrapper
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode,
    _get_current_function_mode_stack,
)
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from dpar.util.uncompiled import uncompiled

Function = TypeVar("Function", bound=Callable[..., Any])

BatchNorm = _BatchNorm
DispatchMode = TorchDispatchMode
leaves_of, unseen_by_modes = tree_leaves, _disable_current_modes
# GradScaler always calls the `step()` of an optimizer with this, having set its `found_inf`.
HANDLES_LOSS_SCALING = {"_step_supports_amp_scaling": True}
_splitters: list["_GraphSplitter"] = []  # One for each open communicator that overlaps.
_undo_sparing = ExitStack()
_probes = itertools.count()
current_backward_id: Callable[[], int] = torch._C._current_graph_task_id
# The handle of a GPU's current stream, at a fraction of the cost of `torch.cuda.current_stream`.
current_stream_id: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", int)
version: Callable[[torch.Tensor], int] = attrgetter("_version")  # Each in-place change raises it.
# An autograd node's is greater than those of the nodes that its inputs come from, except a leaf's.
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")


def argument_names(operation: Any) -> list[str]:
    """Of an operation that a `DispatchMode` is given."""
    return [each.name for each in operation._schema.arguments]


def written_arguments(operation: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Likewise. Batch norm's schemas do not say that it writes its running statistics."""
    declared = operation._schema.arguments if hasattr(operation, "_schema") else []
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return tensors_among(
        [
            given.get(each.name)
            for each in declared
            if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
        ]
    )


def never_traced(function: Function) -> Function:
    """torch.compiler.disable at no cost a call, for a function that only autograd calls."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    # The second action is for the functions that it calls.
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def after_outermost_backward(callback: Callable[[], None], when_over: Callable[[], None]) -> None:
    """Call from inside backward. Reentrant checkpointing nests one backward in another.

    `when_over` is called as autograd lets go of the running pass, even one that has failed.
    """
    at_the_end = partial(_at_backward_end, callback, when_over)
    weakref.finalize(at_the_end, when_over).atexit = False
    torch.autograd.Variable._execution_engine.queue_callback(at_the_end)


@never_traced
def _at_backward_end(callback: Callable[[], None], when_over: Callable[[], None]) -> None:
    enclosing_node = torch._C._current_autograd_node()
    if enclosing_node is None:
        callback()
        return

    @never_traced
    def retry(*_: object) -> None:
        handle.remove()
        after_outermost_backward(callback, when_over)

    handle = enclosing_node.register_hook(retry)


def step_within(
    context: Callable[[], AbstractContextManager[None]],
    optimizer: torch.optim.Optimizer,
    step: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run the update inside `context`, but the optimizer's step hooks outside it."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    args = (optimizer, *args)
    for pre_hook in list(before.values()):
        args, kwargs = pre_hook(optimizer, args, kwargs) or (args, kwargs)
    vars(optimizer).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    try:
        with context():
            result = step(*args[1:], **kwargs)
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after
    for post_hook in list(after.values()):
        post_hook(optimizer, args, kwargs)
    return result


def finish_optimizer_init(optimizer: torch.optim.Optimizer) -> None:
    """Give an optimizer that skipped `Optimizer.__init__` the tables that torch keeps hooks in."""
    for method in ("step", "state_dict", "load_state_dict"):
        for table in (f"_optimizer_{method}_pre_hooks", f"_optimizer_{method}_post_hooks"):
            if not hasattr(optimizer, table):
                setattr(optimizer, table, OrderedDict())


def reset_grad_scalers(scalers: Sequence[Any]) -> None:
    """Make them ready for a new step, after one that ended before their `update()`."""
    for each in scalers:
        getattr(each, "_per_optimizer_states", {}).clear()


def clear_cublas_workspaces() -> None:
    """Around a capture, so that the graph owns its workspace. Any reset frees a stream's own."""
    torch._C._cuda_clearCublasWorkspaces()


def end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Before torch 2.13, a failure leaves the allocator and the generator capturing."""
    try:
        graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
        raise


def same_forms(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """A test, in one native call, that as many tensors have the layouts and flags of these."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def has_compiled() -> bool:
    """Whether torch.compile has traced anything in this process."""
    return torch._dynamo.convert_frame.FRAME_COUNTER > 0


def compiler_error() -> type[Exception]:
    """The base of what a compiled model raises if it cannot be compiled."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def graphs_compiled() -> int:
    """How many torch.compile has made in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def compiling_up_to(versions: int) -> AbstractContextManager[Any]:
    """A block in which torch.compile makes that many versions of a function, before it gives up."""
    return torch._dynamo.config.patch(
        recompile_limit=versions, accumulated_recompile_limit=versions
    )


class _GraphSplitter(NamedTuple):
    """What the compiler reads of the DistributedDataParallel module that is running."""

    bucket_bytes_cap: int

    def __bool__(self) -> bool:
        return torch.is_grad_enabled()


@contextmanager
def compiled_graphs_split(bucket_bytes: int) -> Iterator[None]:
    """Have torch.compile cut each training graph after that many bytes of parameters."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    splitter = _GraphSplitter(max(bucket_bytes, 1 << 20))  # The compiler's first cut is at 1 MiB.
    if not _splitters:
        _undo_sparing.enter_context(_graphs_that_cannot_be_cut_spared())
    _splitters.append(splitter)
    ddp._active_ddp_module = splitter
    try:
        yield
    finally:
        _splitters.remove(splitter)
        ddp._active_ddp_module = _splitters[-1] if _splitters else None
        if not _splitters:
            _undo_sparing.close()


@contextmanager
def _graphs_that_cannot_be_cut_spared() -> Iterator[None]:
    """DDP's users see those fail, but dpar's did not ask for a cut, so theirs are left whole.

    This is the one function of torch that the API replaces. The compiler decides to cut a graph
    before it has traced it, and has no hook between that and the cut.
    """
    from torch._dynamo.backends.distributed import DDPOptimizer
    from torch._dynamo.exc import TorchDynamoException

    cut = DDPOptimizer.compile_fn

    def cut_if_possible(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        active = torch.nn.parallel.DistributedDataParallel._active_ddp_module
        if not isinstance(active, _GraphSplitter):
            return cut(self, graph, inputs, **options)
        if not any(map(_cannot_cross_a_cut, graph.graph.nodes)):
            try:
                return cut(self, graph, inputs, **options)
            except TorchDynamoException:  # Such as a request to trace again.
                raise
            except Exception:  # If the fault is the graph's own, it comes again below.
                pass
        return self.backend_compile_fn(graph, inputs, **options)

    setattr(DDPOptimizer, "compile_fn", cut_if_possible)  # noqa: B010
    yield
    setattr(DDPOptimizer, "compile_fn", cut)  # noqa: B010


def _cannot_cross_a_cut(node: Any) -> bool:
    """A Python float that varies, or a transform of torch.func."""
    is_float = isinstance(node.meta.get("example_value"), torch.SymFloat)
    return is_float or "functorch" in (getattr(node.target, "__module__", None) or "")


def hooks_after_gradient(parameter: torch.Tensor) -> Mapping[int, object]:
    """Those that run after its gradient is accumulated, by their handles' ids."""
    return parameter._post_accumulate_grad_hooks or {}


def count_gradient_hooks(parameters: Sequence[torch.Tensor]) -> int:
    """How many run before or after their gradients are accumulated."""
    tables = map(attrgetter("_backward_hooks", "_post_accumulate_grad_hooks"), parameters)
    return sum(map(len, filter(None, itertools.chain.from_iterable(tables))))


def attach_gradient_hooks_again(parameter: torch.Tensor) -> None:
    """After a swap, its Python object still lists the hooks, but autograd no longer calls them."""
    if parameter._post_accumulate_grad_hooks is not None:
        parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
    if parameter._backward_hooks is not None:
        parameter._backward_hooks = parameter._backward_hooks


@uncompiled
def backward_passes() -> int:
    """How many this process has begun. Autograd numbers them, so run one and see its number."""
    numbers: list[int] = []
    with torch.inference_mode(False), torch.enable_grad():
        probe = torch.zeros((), device="cpu", requires_grad=True)
        probe.register_hook(lambda _: numbers.append(current_backward_id()))
        probe.backward()
    return numbers[0] - next(_probes)


def show_worker_its_dataset(dataset: object) -> None:
    """Have `get_worker_info().dataset` give this, in place of the one that the DataLoader got."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def portable_error() -> Any:
    """The exception being handled, in a form that pickles. Its `reraise()` raises it again."""
    return ExceptionWrapper(where="in a loader's worker process")


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything is registered to run before or after its `step()`, or before any one's."""
    before = getattr(optimizer, "_optimizer_step_pre_hooks", None)  # See `finish_optimizer_init`.
    after = getattr(optimizer, "_optimizer_step_post_hooks", None)
    return bool(before or after or _global_optimizer_pre_hooks)


def tensors_loaded_by_copying(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """By key: the parameters and buffers that `load_state_dict` does nothing to but overwrite."""

    def walk(module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
        if module is None or not _is_stock(module, torch.nn.Module, "_load_from_state_dict"):
            return
        if module._load_state_dict_pre_hooks:
            return
        for name, tensor in itertools.chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, tensor
        for name, child in module._modules.items():
            yield from walk(child, f"{prefix}{name}.")

    return dict(walk(module, "")) if _is_stock(module, torch.nn.Module, "load_state_dict") else {}


class BufferSlot(NamedTuple):
    """Where a model keeps the buffer `name`. Its forward pass may put another tensor there."""

    name: str
    module: torch.nn.Module
    key: str

    def get(self) -> Any:
        return self.module._buffers[self.key]

    def set(self, tensor: torch.Tensor) -> None:
        self.module._buffers[self.key] = tensor

    def is_persistent(self) -> bool:
        return self.key not in getattr(self.module, "_non_persistent_buffers_set", ())


def buffer_slots(model: torch.nn.Module) -> list[BufferSlot]:
    """All that are registered, even those that hold None."""
    return [
        BufferSlot(f"{path}.{key}".removeprefix("."), module, key)
        for path, module in model.named_modules(remove_duplicate=False)
        for key, _ in module._buffers.items()  # TorchScript's table cannot be iterated.
    ]


def tensor_tables(module: torch.nn.Module) -> tuple[Any, Any]:
    """The live tables of its own parameters and of its own buffers. A value may be None."""
    return module._parameters, module._buffers


def saved_buffers(model: torch.nn.Module) -> list[BufferSlot]:
    """Those that `state_dict()` holds."""
    return [slot for slot in buffer_slots(model) if slot.get() is not None and slot.is_persistent()]


def loads_as_torch_does(optimizer: torch.optim.Optimizer) -> bool:
    """Whether no code of the user's sees a state on its way into the optimizer."""
    methods = type(optimizer).load_state_dict, type(optimizer).__setstate__
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    is_stock = all(each.__module__.startswith("torch.optim") for each in methods)
    return is_stock and not any(getattr(optimizer, name, None) for name in hooks)


def _is_stock(instance: object, base: type, method: str) -> bool:
    return getattr(getattr(instance, method), "__func__", None) is getattr(base, method)


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


@contextmanager
def before_each_backward(look: Callable[[Sequence[Any], bool], None]) -> Iterator[None]:
    """A block in which `look` gets each pass's roots, and whether the pass writes to `.grad`.

    No hook is told where a pass began, so this wraps the function that starts them all.
    """
    members = vars(torch.autograd)
    run = members["_engine_run_backward"]
    members["_engine_run_backward"] = partial(_look_and_run, look, run)
    try:
        yield
    finally:
        members["_engine_run_backward"] = run


@never_traced
def _look_and_run(look: Any, run: Any, roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if current_backward_id() < 0:  # Reentrant checkpointing nests one pass in another.
        look(roots, kwargs["accumulate_grad"])
    return run(roots, *args, **kwargs)


def first_readers(result: torch.Tensor) -> dict[int, int]:
    """For each leaf that `result` depends on, by its id: the first node that used it."""
    first: dict[int, int] = {}
    unvisited: list[Any] = [] if result.grad_fn is None else [result.grad_fn]
    found = set(unvisited)
    while unvisited:
        node = unvisited.pop()
        for source, _ in node.next_functions:
            if (leaf := getattr(source, "variable", None)) is not None:
                first[id(leaf)] = min(node._sequence_nr(), first.get(id(leaf), 1 << 64))
            elif source is not None and source not in found:
                found.add(source)
                unvisited.append(source)
    return first


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares its memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # The tensor and `storage`.


def is_about_to_accumulate() -> bool:
    """In a leaf's hook: whether `.grad` will be written, which `torch.autograd.grad` never does."""
    try:
        return bool(torch._C._will_engine_execute_node(torch._C._current_autograd_node()))
    except RuntimeError:  # That is its answer inside torch.autograd.grad.
        return False


def push_lasting_mode(mode: TorchFunctionMode) -> bool:
    """Enter `mode` for this thread, unless it would outlast a mode's block and so upset that.

    The default device's mode allows for it.
    """
    is_free = all(isinstance(each, DeviceContext) for each in _get_current_function_mode_stack())
    if is_free:
        torch._C._push_on_torch_function_stack(mode)
    return is_free


def pop_lasting_mode(mode: TorchFunctionMode) -> None:
    """Leave `mode`, if it is this thread's innermost."""
    if _get_current_function_mode() is mode:
        torch._C._pop_torch_function_stack()


def tensors_among(tree: object) -> list[torch.Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_profiling() -> bool:
    """Whether torch's profiler is recording."""
    return torch.autograd.profiler._is_profiler_enabled


def versions(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """Each one's `version`, or else 0. It is quick enough for every step, and never waits."""
    with torch._C.DisableTorchFunction():
        try:
            return list(map(getattr, tensors, itertools.repeat("_version"), itertools.repeat(0)))
        except RuntimeError:  # A tensor that was made in inference mode has none.
            return [0 if each is None or each.is_inference() else each._version for each in tensors]


def map_tensors(function: Callable[[torch.Tensor], object], tree: object) -> object:
    """A copy of nested lists, tuples and dicts, with `function` applied to each tensor."""
    return tree_map_only(torch.Tensor, function, tree)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each source into its target, in as few launches as torch can."""
    if targets:
        torch._foreach_copy_(targets, sources)


def add_all(totals: list[torch.Tensor], terms: list[torch.Tensor]) -> None:
    """Add each term to its total, in place."""
    if totals:
        torch._foreach_add_(totals, terms)


def lerp_all(starts: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """Move each start in place, by that share of the way to its end."""
    if starts:
        torch._foreach_lerp_(starts, ends, weight)


def scale_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply each in place by a number on their device. Those of one dtype take one launch."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def norms(
    tensors: list[torch.Tensor], order: float, dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, ...]:
    """The norm of each, computed in `dtype`. Those of one dtype take one launch."""
    return torch._foreach_norm(tensors, order, dtype) if tensors else ()


def update_loss_scale(
    scale: torch.Tensor, streak: torch.Tensor, found_inf: torch.Tensor, *rule: Any
) -> None:
    """GradScaler's update, in place. `rule` is its growth factor, backoff factor and interval."""
    torch._amp_update_scale_(scale, streak, found_inf, *rule)


def sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values, without coalescing."""
    return tensor._indices(), tensor._values()


def allow_writes(tensor: torch.Tensor) -> Any:
    """Make a view from `chunk` or `unbind` an ordinary one. Returns its old kind, if it had one."""
    autograd: Any = torch._C._autograd
    if tensor._base is None:
        return None
    kind = autograd._get_creation_meta(tensor)
    autograd._set_creation_meta(tensor, autograd.CreationMeta.DEFAULT)
    return None if kind == autograd.CreationMeta.DEFAULT else kind


@contextmanager
def sparing_siblings(view: torch.Tensor) -> Iterator[None]:
    """For a write to one result of `chunk` or `unbind`, which would make the others unusable."""
    if (kind := allow_writes(view)) is None:
        yield
        return
    autograd: Any = torch._C._autograd
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(view):
        yield
    _ = view.grad_fn  # Reading it brings it up to date, which the old kind would refuse.
    autograd._set_creation_meta(view, kind)


def unchained(scheduler: Any) -> list[Any]:
    """The schedulers that count the steps: a ChainedScheduler leaves that to its members."""
    is_chain = isinstance(scheduler, torch.optim.lr_scheduler.ChainedScheduler)
    return list(scheduler._schedulers) if is_chain else [scheduler]
