"""A loop that runs graphed on the ranks, or in plain float64 PyTorch on the whole batch."""

import gc
from contextlib import nullcontext

import torch
import torch.nn.functional as F

import dpar
from tests.support import oracle

STEPS = 12
# The ranks train in float32, as only then does a graph hold the update.
TOLERANCE = 2e-5
ON_NCCL = {"only": ["nccl"], "ranks": [3]}
ALSO_ALONE = {"only": ["nccl"], "ranks": [1, 3]}


class Loop:
    """With no `comm`, nothing here calls dpar."""

    def __init__(self, comm=None, model=oracle.normed_mlp, optimizer=None, dtype=None, **options):
        torch.manual_seed(0)
        self.comm, self.results, self.count = comm, [], 0
        self.device = comm.device if comm else "cpu"
        self.dtype = dtype or (torch.float32 if comm else torch.float64)
        self.model = model().to(self.device, self.dtype)
        self.optimizer = (optimizer or adamw)(self.model.parameters())
        if comm is None:
            self.optimizer.no_sync = nullcontext
        else:
            dpar.convert_batchnorm(self.model, comm)
            dpar.create_multi_node_optimizer(self.optimizer, comm, model=self.model, **options)
        self.use(self.usual_step)

    def use(self, step, graphed=True):
        self.step = dpar.graphed(step, self.comm) if self.comm and graphed else step

    def loss(self, x, y):
        total = F.cross_entropy(self.model(x), y, reduction="sum")
        return dpar.global_mean(total, len(y), self.comm) if self.comm else total / len(y)

    def usual_step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(x, y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss.detach()

    def batch(self, samples=8):
        self.count += 1
        generator = torch.Generator().manual_seed(self.count)
        x = torch.randn(samples, 4, generator=generator).to(self.dtype)
        whole = x, torch.randint(3, (samples,), generator=generator)
        rank, size = (self.comm.rank, self.comm.size) if self.comm else (0, 1)
        # An upload has ended when it returns, but the step must wait for a kernel.
        return [each.tensor_split(size)[rank].to(self.device).clone() for each in whole]

    def train(self, steps=STEPS, samples=8, after=lambda: None):
        """Returns the number of replays."""
        before = self.replays
        for _ in range(steps):
            self.results.append(self.step(*self.batch(samples)))
            after()
        return self.replays - before

    def replays_at_last(self, steps=STEPS, **options):
        """Train, and fail unless the graphed loop's last two steps were replays."""
        self.train(steps - 2, **options)
        assert self.train(2, **options) == 2 or self.step_is_plain

    @property
    def replays(self):
        return getattr(self.step, "replays", 0)

    @property
    def step_is_plain(self):
        return self.comm is None or self.device == "cpu"

    def outcome(self):
        values = oracle.values_of([self.model.state_dict(), self.results])
        return {name: None if each is None else each.double() for name, each in values.items()}


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def assert_exact(comm, program, *warned, tolerance=TOLERANCE, **options):
    """`program` takes a Loop. Rank 0 must give just the warnings that match `warned`."""
    gc.collect()  # Earlier cases' optimizers and graphs.
    with oracle.warnings_of(*warned if comm.rank == 0 else ()):
        program(loop := Loop(comm, **options))
    program(plain := Loop(None, **options))
    oracle.assert_identical_on_all_ranks(comm, loop.model.state_dict())
    oracle.assert_close(loop.outcome(), plain.outcome(), tolerance)
    return loop
