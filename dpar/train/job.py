"""Builds everything that a config describes, wired for N ranks."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

import dpar
from dpar import Communicator, Loader
from dpar.train import components, trial
from dpar.train.averaging import MovingAverage
from dpar.train.callbacks import Callbacks
from dpar.train.compiling import CompiledForward
from dpar.train.config import Config
from dpar.train.cuda_graph import uses_cuda_graph
from dpar.train.data import Data
from dpar.train.loss_scale import LossScale
from dpar.train.loss_state import ModelAndLoss
from dpar.train.objectives import Measured, Objective
from dpar.train.stateful_metrics import MetricStates
from dpar.train.streams import StreamLoader
from dpar.train.weights import load_initial_weights
from dpar.util.batches import map_batch
from dpar.util.seeding import seed_all
from dpar.util.torch_private import BatchNorm, has_step_hooks

_AUTOCAST = {"bf16": torch.bfloat16, "mixed16": torch.float16}


class Job:
    """The data, model, optimizer and schedule of `config`, on this rank of `comm`.

    Attributes:
        modules: All that is trained: the model, with the loss if that has parameters or buffers.
    """

    def __init__(self, config: Config, comm: Communicator, *, copies_loss: bool = False) -> None:
        """Collective. With `copies_loss`, a loss that the user's file has built is not changed."""
        self.config, self.comm, self._copies_loss = config, comm, copies_loss
        self.device_type = torch.device(comm.device).type
        self.devices = sorted(set(comm.allgather_object(_device_name(comm.device))))
        together = comm.together

        self.data = data = Data(config, comm)
        self.train_data, self.validation_data = data.train, data.validation
        self.train_loader, self.validation_loader = data.train_loader, data.validation_loader
        self.steps_per_epoch = data.steps_per_epoch
        self.total_steps = config.total_steps(self.steps_per_epoch)

        self._forward: CompiledForward | None = None
        together("building the model", self._build_model)
        self.uses_cuda_graph = together(
            "checking the config", lambda: uses_cuda_graph(config, comm, self.objective)
        )
        self.callbacks = together("building the callbacks", lambda: Callbacks(config))
        if config.logical_ranks:
            together("checking the config", self._check_logical_ranks)
        elif config.sync_batchnorm:
            dpar.convert_batchnorm(self.modules, comm)
        else:
            warnings.filterwarnings("ignore", "batch norm is not synchronised")
        # Each logical rank has a stream of its own, and what is drawn outside them must be shared.
        seed_all(comm.device, config.seed, 0 if config.logical_ranks else comm.rank)
        reads_gradients = self.step_runs_users_code or bool(config.callbacks)
        dpar.create_multi_node_optimizer(
            self.optimizer,
            comm,
            model=self.modules,
            wire_dtype=config.wire_dtype,
            shard=config.shard,
            # The config refuses double_buffering with shard.
            shard_gradients=bool(config.shard) and not (reads_gradients or config.logical_ranks),
            double_buffering=config.double_buffering,
            drift_every_steps=0,  # The loop checks when it has caught up with the device.
            local_buffers=config.checks.local_buffers,
        )
        self.scaler = LossScale(comm.device, enabled=config.precision == "mixed16")
        self.set_optimizer_mode(training=True)
        self.average = MovingAverage(self.modules, config.ema.decay) if config.ema else None
        self.train_metrics = MetricStates(self.objective.stateful, comm)
        if config.compile is not False:
            self._forward = together("compiling", lambda: CompiledForward(config, self.model))

    @property
    def measure_names(self) -> list[str]:
        return ["loss", *self.objective.metric_names]

    @property
    def has_sampler(self) -> bool:
        return bool(self.data.samplers)

    @property
    def optimized_parameters(self) -> list[Tensor]:
        return [each for group in self.optimizer.param_groups for each in group["params"]]

    @property
    def optimizer_has_modes(self) -> bool:
        """Whether it trains on other weights than it evaluates, as a schedule-free one does."""
        return all(callable(getattr(self.optimizer, name, None)) for name in ("train", "eval"))

    def set_optimizer_mode(self, *, training: bool) -> None:
        """Collective."""
        if self.optimizer_has_modes:
            (self.optimizer.train if training else self.optimizer.eval)()

    def batches(self, loader: Loader | StreamLoader) -> Iterator[Any]:
        """An epoch of `dpar.Parts` with logical ranks, or else of the loader's `steps()`."""
        if isinstance(loader, Loader) and self.config.logical_ranks:
            return iter(loader)
        return loader.steps(self.config.micro_batches)

    def measure(self, batch: Any, *, is_borrowed: bool = False) -> Measured:
        """Run the model, and sum the loss and the metrics over this rank's batch."""
        batch = self._in_model_dtype(batch)
        with self.autocast():
            return self.objective(self.model, batch, is_borrowed=is_borrowed, forward=self._forward)

    def plain_copy(self, stand_ins: dict[int, Any]) -> "Job":
        """One to `measure` with, uncompiled and without autocast.

        Its model and loss are deep copies, with `stand_ins` for the objects of those ids.
        """
        job, memo = copy.copy(self), stand_ins | {id(self.comm): self.comm}
        parts = self.model, self.modules, self.objective
        job.model, job.modules, job.objective = copy.deepcopy(parts, memo)
        vars(job).update(_forward=None, config=self.config.model_copy(update={"precision": "fp32"}))
        return job

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.config.precision)
        return torch.autocast(self.device_type, dtype, enabled=dtype is not None)

    def _in_model_dtype(self, batch: Any) -> Any:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        if self.dtype.itemsize == 2 and isinstance(batch, list | tuple) and len(batch) > 1:
            return [*map_batch(cast, list(batch[:-1])), batch[-1]]  # Targets keep their precision.
        return map_batch(cast, batch)

    def _check_logical_ranks(self) -> None:
        config, loaders = self.config, (self.train_loader, self.validation_loader)
        if any(isinstance(each, StreamLoader) for each in loaders):
            raise config.error(
                "logical_ranks", "cannot cut a stream's ready batches. Give it single samples."
            )
        why = "needs all the parts of a batch at once, but a rank runs its parts one after another."
        self.objective.set_loss_mode(training=True)
        layers = [*self.model.modules(), *(m for m in self.modules.modules() if m.training)]
        if config.sync_batchnorm and any(isinstance(each, BatchNorm) for each in layers):
            raise config.error(
                "logical_ranks",
                f"synchronised batch norm {why} Set `sync_batchnorm: false`, and each part gets "
                "its own statistics.",
            )
        if self.objective.communicates:
            raise config.error("logical_ranks", f"a loss or metric that takes `comm` {why}")

    def _run_first_sample(self) -> None:
        data, seed = self.train_data, self.config.seed
        collate = components.attribute_of(data, "collate_fn")
        # In a batch of one, rank 0 has the sample and every other rank borrows it.
        loader = dpar.create_loader(
            data, self.comm, 1, seed=seed, collate_fn=collate, check_data=False
        )
        [(batch, samples)] = next(loader.steps())
        self.measure(batch, is_borrowed=not samples)

    def _build_model(self) -> None:
        config = self.config
        seed_all(self.comm.device, config.seed)
        torch.manual_seed(config.seed)
        self.model = components.build_model(config, self.train_data)
        self.model.to(self.comm.device, config.dtype and getattr(torch, config.dtype))
        self.dtype = next(self._floating_dtypes(), torch.float32)
        trained = {each.dtype for each in self.model.parameters() if each.requires_grad}
        if config.precision == "mixed16" and torch.float16 in trained:
            raise config.error(
                "precision", "mixed16 cannot train float16 weights. Set `dtype: float32`."
            )
        self.objective = objective = Objective(
            config.loss, config.metrics, self.comm, copies_loss=self._copies_loss, model=self.model
        )
        objective.place_loss(self.comm.device, self.dtype)
        loss = objective.loss_module
        self.modules = self.model if loss is None else ModelAndLoss(self.model, loss)
        if objective.communicates and config.micro_batches > 1 and config.checks.exactness:
            raise config.error(
                "micro_batches",
                "a loss or metric that takes `comm` would compare the samples of one part of a "
                "batch at a time, so the result would depend on the parts. Remove micro_batches, "
                "or accept that with `checks.exactness: false`.",
            )
        samples = self.data.samples_an_epoch()
        trial.try_one_sample(config, self.modules, self.train_data, samples, self._run_first_sample)
        if config.init_weights is not None:
            load_initial_weights(self.model, config.init_weights)
        self.optimizer: Any = components.build_optimizer(config, self.model, loss)
        # The user's code may then read whole gradients, and must not run on a skipped step.
        self.step_runs_users_code = has_step_hooks(self.optimizer) or "step" in vars(self.optimizer)
        self.first_rates = [components.rate_of(each) for each in self.optimizer.param_groups]
        self.schedule = components.build_schedule(config, self.optimizer, self.total_steps)
        trial.try_saving(self.modules, self.optimizer, self.schedule)

    def _floating_dtypes(self) -> Iterator[torch.dtype]:
        return (each.dtype for each in self.model.parameters() if each.is_floating_point())


def _device_name(device: str) -> str:
    if device == "cpu":
        threads = torch.get_num_threads()
        return f"cpu, {threads} thread{'s' * (threads > 1)} a rank"
    return f"{device} ({torch.cuda.get_device_name(device)})"
