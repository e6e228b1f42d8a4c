"""Every use of torch.distributed's private API. Some builds of torch lack that package."""

import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


class WorkBase(dist.Work):
    """The private names that torch expects of a handle that is written in Python."""

    def _source_rank(self) -> int:
        return self.source_rank()


class _Batch(dist.Work):
    """The operations of a coalescing block."""

    def __init__(self) -> None:
        super().__init__()
        self.works: list[dist.Work] = []

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return all(work.wait(timeout) for work in self.works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.works)


class ProcessGroupBase(dist.ProcessGroup):
    """The same for a process group. torch would look these up in a back end written in C++."""

    supports_splitting = supports_coalescing = False

    def __init__(self, backend: str, store: dist.Store, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._backend, self._store, self._name, self._description = backend, store, "", ""
        self._batch: _Batch | None = None
        self.devices_asked_for = {"cpu", "cuda"}

    @property
    def _device_types(self) -> list[torch.device]:
        """torch puts objects, and tensors that it loads, on the CPU if that is among these."""
        present = ("cpu", "cuda")[: 1 + torch.cuda.is_available()]
        kinds = [kind for kind in present if kind in self.devices_asked_for]
        return list(map(torch.device, kinds or present))

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return self._backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _allgather_base(self, *args: Any, **kwargs: Any) -> dist.Work:
        return self.all_gather_single(*args, **kwargs)

    def _reduce_scatter_base(self, *args: Any, **kwargs: Any) -> dist.Work:
        return self.reduce_scatter_single(*args, **kwargs)

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = _Batch()

    def _end_coalescing(self, device: torch.device) -> Any:
        batch, self._batch = self._batch, None
        return batch

    def batched(self, work: dist.Work) -> dist.Work:
        """`work`, which the end of an open coalescing block will wait for too."""
        if self._batch is not None:
            self._batch.works.append(work)
        return work


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or the values behind it if it is the pending result of a functional collective."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def premultiplier(op: Any) -> float | torch.Tensor:
    """The factor of a PREMUL_SUM."""
    return op.__getstate__()[1]


def keep_join_handles() -> None:
    """Under `join`, DDP stores a handle in C++, which would let its Python half be collected."""
    reducer_class: Any = dist.Reducer
    store = reducer_class._set_forward_pass_work_handle
    kept: WeakKeyDictionary[Any, dist.Work] = WeakKeyDictionary()

    def keeping(reducer: Any, work: dist.Work, *args: Any) -> None:
        kept[reducer] = work
        store(reducer, work, *args)

    reducer_class._set_forward_pass_work_handle = keeping


def coalesce_gpu_messages() -> None:
    """Give `batch_isend_irecv` one handle on GPUs. It has under NCCL, so programs wait for one."""
    start = dist.batch_isend_irecv

    @wraps(start)
    def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> list[dist.Work]:
        works = start(p2p_op_list)
        first = p2p_op_list[0]
        if isinstance(first.group, ProcessGroupBase) and first.tensor.is_cuda:
            batch = _Batch()
            batch.works += works
            return [batch]
        return works

    vars(dist)["batch_isend_irecv"] = vars(c10d)["batch_isend_irecv"] = batch_isend_irecv


def before_rendezvous(prepare: Callable[[str, int, int, timedelta], None]) -> None:
    """Have `init_process_group` call `prepare(url, rank, world_size, timeout)` first."""
    rendezvous = c10d.rendezvous

    def prepared(url: str, rank: int, world_size: int, *, timeout: timedelta) -> Any:
        prepare(url, rank, world_size, timeout)
        return rendezvous(url, rank, world_size, timeout=timeout)

    vars(c10d)["rendezvous"] = prepared


def listen_on_loopback(is_enough: Callable[[str, int], bool]) -> None:
    """torch's store listens on every interface. Bind it first, if `is_enough(host, world_size)`."""
    module = sys.modules["torch.distributed.rendezvous"]
    create = module._create_c10d_store

    def created(host: str, port: int, rank: int, size: int, *args: Any, **kwargs: Any) -> Any:
        servers = []  # torch's own store shares a server that this process has on the port.
        if rank == 0 and is_enough(host, size) and not module._torchelastic_use_agent_store():
            with suppress(OSError):  # It has one already, or torch will report who has the port.
                listener = socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
                options = {"multi_tenant": True, "master_listen_fd": listener.detach()}
                servers.append(dist.TCPStore(host, port, None, True, **options))  # type: ignore[arg-type]
        return create(host, port, rank, size, *args, **kwargs)

    vars(module)["_create_c10d_store"] = created


def on_new_group(listener: Callable[[dist.ProcessGroup], None]) -> None:
    """Call `listener` with each group that this rank joins on one of torch's own back ends."""
    create = c10d._new_process_group_helper

    def observed(*args: Any, **kwargs: Any) -> Any:
        group, store = create(*args, **kwargs)
        if type(group) is dist.ProcessGroup:
            listener(group)
        return group, store

    vars(c10d)["_new_process_group_helper"] = observed


def reroute_process_groups(serves: Callable[[str, int, bool], bool], backend: str) -> None:
    """Give a new group `backend` if `serves(asked, size, is_default)`, under the name it asked for.

    Programs branch on `get_backend()`, for example to choose the device of a tensor.
    """
    create = c10d._new_process_group_helper

    def rerouted(size: int, rank: int, ranks: list[int], asked: str, *args: Any, **kw: Any) -> Any:
        if not serves(str(asked), size, not ranks):
            return create(size, rank, ranks, asked, *args, **kw)
        group, store = create(size, rank, ranks, dist.Backend(backend), *args, **kw)
        if store is not None:  # This rank is a member.
            c10d._world.pg_map[group] = (asked, store)
            config = c10d.BackendConfig(dist.Backend(asked))
            c10d._world.pg_backend_config[group] = str(config)
            group.devices_asked_for = set(config.get_device_backend_map())
        return group, store

    vars(c10d)["_new_process_group_helper"] = rerouted
