"""The many-rank path forced onto one rank, so that one GPU with no MPI still runs all of it."""

import copy

import pytest
import torch
from torch import nn

import dpar
from tests.support import launch


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_full_path_equals_plain_pytorch(device, layout, monkeypatch):
    monkeypatch.setattr("dpar.sync.sizes.GPU_BUCKET_BYTES", 256)
    monkeypatch.setattr("dpar.comm.group.ONE_RANK_IS_PLAIN", False)
    comm = dpar.create_communicator(device=device)
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, momentum=m)) for m in (0.1, None)]
    plain = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Tanh())
    plain = plain.to(comm.device, torch.float64, memory_format=layout)
    model = dpar.convert_batchnorm(copy.deepcopy(plain), comm)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (plain, model)]
    dpar.create_multi_node_optimizer(optimizers[1], comm, model=model)

    for x in torch.randn(4, 5, 4, 6, 6, dtype=torch.float64, device=comm.device):
        collectives = comm._group.waiter.sequence
        (plain(x).sum() / len(x)).backward()
        dpar.global_mean(model(x).sum(), len(x), comm).backward()
        assert comm._group.waiter.sequence >= collectives + 9
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-9)


def test_logical_ranks_fix_the_threads_and_the_kernels():
    program = (
        "import torch, dpar; comm = dpar.create_communicator(logical_ranks=2); "
        "next(iter(dpar.create_loader([0, 1], comm, 2))); "
        "print(torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())"
    )
    result = launch.run(None, "-c", program, env={"OMP_NUM_THREADS": "2"})
    assert result.succeeded().stdout == "1 True\n"
