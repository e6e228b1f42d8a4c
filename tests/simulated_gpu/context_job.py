"""Two ranks use GPUs 1 and 2, and never call set_device. test_contexts.py runs this.

Each use of dpar gets a new thread, which starts on GPU 0. Those that open a context there fail.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cupy
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import dpar
import dpar.distributed
import dpar.horovod as hvd
from dpar.checkpoint import random_state
from dpar.checkpoint.interval import SaveTimer
from dpar.comm.gpu import Gpu
from dpar.host import check_kernels
from dpar.util.seeding import seed_all
from tests.simulated_gpu import driver

host = dpar.create_communicator(device="cpu")  # This starts the default process group too.
index = 1 + host.rank
device = f"cuda:{index}"
data = TensorDataset(torch.arange(32.0).view(8, 4))
culprits = []


def on_a_new_thread(action, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action, *arguments).result()


def use(action):
    result = on_a_new_thread(action)
    if driver.has_context[0]:
        culprits.append(action.__name__)
    driver.has_context[0] = False
    return result


def ones():
    """Made elsewhere, because torch's guard leaves CUDA on the tensor's GPU, which hides faults."""
    return on_a_new_thread(lambda: torch.ones(4, device=device))


@use
def comm():
    return host.subgroup([0, 1], device=device)


@use
def allreduce():
    assert comm.allreduce(ones()).tolist() == [2] * 4


@use
def cupy_arrays():
    def strided():
        cupy.cuda.Device(index).use()
        return cupy.zeros(4)[::2]

    assert comm.allgather(comm.allreduce(on_a_new_thread(strided))).shape == (2, 2)


@use
def mean_gradients():
    comm.mean_gradients([ones()])


@use
def kernels():
    check_kernels(device)


class WherePinned:
    """A batch that turns into the index of the GPU that it was pinned on."""

    def __init__(self, samples):
        pass

    def pin_memory(self):
        return torch.tensor([torch.cuda.current_device()])


@use
def pinning():
    """Pinning on GPU 0 opens a context there if it comes before this rank's own GPU has one."""
    loader = dpar.create_loader(data, comm, batch_size=8, num_workers=1, collate_fn=WherePinned)
    if [batch.item() for batch in loader] != [index]:
        culprits.append("pinning")


@use
def loader():
    batches = list(dpar.create_loader(data, comm, batch_size=4, prefetch=True))
    assert [str(x.device) for (x,) in batches] == [device] * 2


@use
def training():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    model = dpar.convert_batchnorm(model, comm)
    optimizer = dpar.create_multi_node_optimizer(torch.optim.SGD(model.parameters(), 0.1), comm)
    with dpar.Checkpointer(f"{sys.argv[1]}/saved", comm) as checkpointer:
        for step in range(2):
            optimizer.zero_grad()
            output = model(data.tensors[0].to(device))
            dpar.global_mean(output.square().sum(), len(output), comm).backward()
            optimizer.step()
            checkpointer.save(step, model=model, optimizer=optimizer)
        assert checkpointer.restore(model=model, optimizer=optimizer) == 1


@use
def seeding():
    """Seeding GPU 0 opens no context, but leaves this rank's own generator as it was."""
    first = torch.cuda.get_rng_state(0)
    seed_all(device, host.rank)
    random_state.restore(comm, random_state.gather(comm)[:1])
    if not torch.equal(torch.cuda.get_rng_state(0), first):
        culprits.append("seeding")


@use
def marking():
    """The writer's thread waits for the GPU's copy."""
    with (
        mock.patch.object(SaveTimer, "is_due", return_value=True),
        dpar.Checkpointer(f"{sys.argv[1]}/marked", comm) as checkpointer,
    ):
        checkpointer.mark(1, values={"own": ones() * host.rank})
        assert checkpointer.restore(values={}) == 1


@use
def first_all_reduce():
    dist.all_reduce(ones())


@use
def work():
    return dist.all_reduce(ones(), async_op=True)


@use
def future():
    assert work.get_future().wait()[0].tolist() == [2] * 4


@use
def is_completed():
    work.is_completed()


@use
def barrier():
    dist.barrier()


hvd.init()


@use
def handle():
    return hvd.allreduce_async_(ones())


@use
def poll():
    hvd.poll(handle)
    assert hvd.synchronize(handle).tolist() == [1] * 4


@use
def whole_job():
    return dpar.create_communicator(device="cuda", exclude_gpus=[0])


@use
def allreduce_on_another_thread():
    assert whole_job.device == device
    whole_job.allreduce(ones())


@use
def wrapping_a_stream():
    gpu, handle = Gpu(index), on_a_new_thread(torch.cuda.Stream, device).cuda_stream
    stream = gpu.stream(handle)
    assert (stream.ptr, stream.device_id) == (handle, index) and gpu.stream(handle) is stream
    assert gpu.selected() is gpu.selected()


@use
def going_back():
    """A thread that works on another GPU must find itself there afterwards."""
    cupy.cuda.Device(3).use()
    comm.allreduce(ones())
    assert cupy.cuda.runtime.getDevice() == torch.cuda.current_device() == 3


use(dist.destroy_process_group)
use(whole_job.close)
use(comm.close)
assert list(driver.has_context) == [False, index == 1, index == 2, True]
assert not culprits, f"these touched GPU 0: {culprits}"
