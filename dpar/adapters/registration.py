"""Tells torch.distributed about dpar's process group."""

import functools
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dpar import Communicator
from dpar.adapters.groups import create_group, hang_up, meet
from dpar.adapters.job import hang_ups, is_connecting, job, rendezvous_variables
from dpar.adapters.process_group import NAME, ProcessGroup
from dpar.adapters.torch_private import (
    before_rendezvous,
    coalesce_gpu_messages,
    keep_join_handles,
    listen_on_loopback,
    reroute_process_groups,
)
from dpar.host import on_communicator
from dpar.util.text import say

_REPLACED = {"gloo", "nccl", "mpi", "undefined"}

_replacing_in: int | None = None  # The process in which dpar stands in for torch's back ends.
_implicit_groups: "weakref.WeakSet[Any]" = weakref.WeakSet()


@functools.cache
def register() -> None:
    """Make `init_process_group("dpar")` work, with the rank and size from MPI."""
    dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=["cpu", "cuda"])
    before_rendezvous(_prepare_rendezvous)
    hang_ups.append(hang_up)
    keep_store_on_loopback()
    keep_join_handles()
    coalesce_gpu_messages()


@functools.cache
def keep_store_on_loopback() -> None:
    """In a job on one host, since the store asks nobody for a password."""

    def is_enough(host: str, size: int) -> bool:
        return host in ("127.0.0.1", "localhost") and os.getenv("LOCAL_WORLD_SIZE") == str(size)

    listen_on_loopback(is_enough)


def replace_torchs_backends() -> None:
    """Serve the groups that this process asks of gloo, NCCL or MPI. They keep those names."""
    global _replacing_in
    register()
    _replacing_in = os.getpid()
    reroute_process_groups(_serves, NAME)


def follow_communicators() -> None:
    """Start the default group with dpar's own communicator, unless the program starts one."""
    dist.init_process_group = _replacing_implicit_group(dist.init_process_group)
    on_communicator(_start_implicit_group)


def _prepare_rendezvous(url: str, rank: int, size: int, timeout: timedelta) -> None:
    needed = ["MASTER_ADDR", "MASTER_PORT"] + ["RANK"] * (rank < 0) + ["WORLD_SIZE"] * (size < 0)
    lacks_variables = url == "env://" and not all(map(os.environ.get, needed))
    size = int(os.environ.get("WORLD_SIZE", -1)) if size < 0 else size
    if lacks_variables or (_replacing_in == os.getpid() and size == job().size):
        # A rank that never comes is reported here. torch's store would only wait.
        with meet(timeout) as everyone:
            if lacks_variables:
                os.environ.update(rendezvous_variables(everyone))


def _serves(backend: str, size: int, is_default: bool) -> bool:
    names = {part.rpartition(":")[2] for part in backend.split(",")}
    if _replacing_in != os.getpid() or not names <= _REPLACED:
        return False
    if not is_default:
        return isinstance(dist.group.WORLD, ProcessGroup)
    if size not in (-1, job().size):
        _say_once(f"torch's own back end serves a world of {size}, as the job has {job().size}.")
        return False
    _say_once("torch.distributed is served by dpar. For gloo or NCCL itself, pass --backend torch.")
    return True


@functools.cache
def _say_once(text: str) -> None:
    if job().rank == 0:
        say(text)


def _start_implicit_group(comm: Communicator) -> None:
    if comm.size > 1 and not is_connecting() and not dist.is_initialized():
        os.environ.update(rendezvous_variables(job()))
        dist.init_process_group(NAME)
        _implicit_groups.add(dist.group.WORLD)


def _replacing_implicit_group(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        if dist.is_initialized() and dist.group.WORLD in _implicit_groups:
            dist.destroy_process_group()
            # Or a quick rank would join the old store, which listens on the same port.
            meet(kwargs.get("timeout") or dist.default_pg_timeout).close()
        init(*args, **kwargs)

    return init_process_group
