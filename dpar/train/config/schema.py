"""Every key of a config, with its type, default and meaning."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dpar import InputError
from dpar.train import progress_timeout
from dpar.train.config.component import Component
from dpar.train.config.messages import NOWHERE, Place


def _number(value: Any) -> Any:
    # pydantic would read true as 1 and "5" as 5.
    if isinstance(value, bool | str):
        raise ValueError("should be a number")
    return value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _wire_dtype(value: Any) -> Any:
    value = _lower(value)
    return "fp16" if value == "float16" else "bf16" if value == "bfloat16" else value


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_number)]
Seed = Annotated[int, Field(ge=0, le=2**32 - 1), BeforeValidator(_number)]
Port = Annotated[int, Field(ge=0, le=65535), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
PositiveAmount = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Named = Annotated[Component, PlainValidator(Component.parse), PlainSerializer(Component.plain)]
AnyCase = BeforeValidator(_lower)


class Section(BaseModel):
    """A group of keys. It refuses unknown keys, and cannot change once it is loaded."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        # A section whose keys are all commented out reads as null.
        return {} if value is None else value


class EarlyStopping(Section):
    """When to end a run that no longer improves."""

    patience_epochs: PositiveCount
    """Stop after this many evaluations in a row without an improvement of `best.metric`."""
    min_delta: Amount = 0.0
    """The change that an improvement must exceed."""


class Best(Section):
    """How the best checkpoint is chosen."""

    metric: str = "val_loss"
    """The entry of metrics.jsonl that picks the best checkpoint and drives early stopping."""
    mode: Annotated[Literal["min", "max"], AnyCase] = Field(default=None, validate_default=True)
    """Which direction is better. Unless the metric knows, only an "accuracy" is maximised."""

    @field_validator("mode", mode="before")
    @classmethod
    def _default_mode(cls, mode: Any, info: ValidationInfo) -> Any:
        if mode is not None:
            return mode
        return "max" if "accuracy" in info.data.get("metric", "").lower() else "min"


class Loader(Section):
    """How the training data is cut into batches and loaded."""

    shuffle: bool = True
    """Give the training data a new order in every epoch."""
    sampler: Named | None = None
    """Decides which training samples an epoch has, and their order."""
    batch_sampler: Named | None = None
    """Decides the training samples of each global batch."""
    workers: Count = 0
    """Loading processes for each rank; 0 loads in the rank itself."""
    drop_last: bool = False
    """Leave out an epoch's last training batch if it is short."""
    batches_per_epoch: PositiveCount | None = None
    """End an epoch after this many training batches; the next goes on from there."""
    stream: Literal["auto", "samples", "batches"] = "auto"
    """Whether data without indices yields single samples, or each rank's ready batches."""


class Ema(Section):
    """An exponential moving average of the weights, which is evaluated and exported."""

    decay: Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
    """The share of the average that is kept in each step."""


class Gpus(Section):
    """Which GPUs the ranks may take."""

    exclude: list[Count] = []
    """Indices of GPUs that no rank may take."""
    lock: bool = False
    """Lock each GPU taken, so that other dpar jobs on the host choose another."""


class Checkpoint(Section):
    """How often checkpoints are saved, and how many are kept."""

    every_steps: PositiveCount | None = None
    """Optimizer steps between checkpoints. None leaves the interval to dpar."""
    keep: PositiveCount = 3
    """How many of the newest checkpoints to keep, beside the best and the automatic ones."""
    window_mib: Count = 512
    """How much of its share a rank copies, to write later. It writes the rest at once."""
    from_rank_0: list[str] = []
    """Saved objects that differ by rank, for which rank 0's copy will do at another size."""


class Checks(Section):
    """The checks that stop a run which has gone wrong."""

    drift_every_steps: Count = 200
    """Steps between checks that the ranks hold the same weights; 0 turns them off."""
    max_nonfinite_steps: PositiveCount = 25
    """Stop the job after this many steps in a row with a non-finite gradient."""
    exactness: bool = True
    """Refuse a job whose result depends on how its batches are split between the ranks."""
    local_buffers: list[str] = []
    """Globs of the buffers that are meant to differ between the ranks."""
    data: bool = True
    """Refuse data that differs between the ranks, and a resume that would not see the same data."""


class Report(Section):
    """What a run reports about its progress."""

    tensorboard: bool = True
    """Write TensorBoard scalars."""
    curves: bool = True
    """Draw the learning curves into the output folder."""
    profile_steps: Count = 0
    """Steps to record in a profiler trace; 0 records none."""
    prometheus_port: Port | None = None
    """Serve Prometheus metrics on this port."""
    prometheus_host: str = "127.0.0.1"
    """The address that the metrics are served on."""


@dataclass(frozen=True)
class _Origin:
    """Where each key was written. Two configs are equal whatever their origins."""

    places: dict[tuple[str, ...], Place] = field(default_factory=dict, compare=False)


class Config(Section):
    """A training run."""

    seed: Seed = 0
    """Seeds the initial weights, the data order and each rank's random stream."""
    output: Path
    """The run's folder. `load_config` defaults it to runs/<the config file's stem>."""
    model: Named
    """What to train."""
    data: Named
    """A reader, or a callable that returns (train, validation)."""
    batch_size: PositiveCount
    """Samples in one step, over all ranks."""
    epochs: PositiveCount | None = None
    """Stop after this many passes over the training data."""
    max_steps: PositiveCount | None = None
    """Stop after this many optimizer steps."""
    eval_every_steps: PositiveCount | None = None
    """Evaluate at these steps too, and not only after each epoch and the last step."""
    optimizer: Named
    """A torch.optim class, or a callable."""
    loss: Named = Component("cross_entropy", key="loss")
    """What to minimise."""
    metrics: dict[str, Named] | None = None
    """What else to measure, by name. None takes the usual metric of the loss."""
    schedule: Named | None = None
    """The learning-rate schedule, stepped once for each optimizer step."""
    clip_grad_norm: PositiveAmount | None = None
    """Scale the global gradient down to at most this norm."""
    micro_batches: PositiveCount = 1
    """Run each global batch in this many parts, to save memory."""
    logical_ranks: PositiveCount | None = None
    """Cut every batch into this many fixed parts, for the same bits on any number of ranks."""
    init_weights: Path | None = None
    """A safetensors file to start from."""
    callbacks: list[Named] = []
    """Objects that are called at the start, after each step and evaluation, and at the end."""
    ema: Ema | None = None
    export: Annotated[Literal["all", "trained"], AnyCase] = "all"
    """Whether the exported model has all its weights, or only those that were trained."""
    inputs: Named | None = None
    """For dpar.predict: a callable that makes a data set from the path of new inputs."""
    early_stopping: EarlyStopping | None = None
    best: Best = Best()
    loader: Loader = Loader()
    sync_batchnorm: bool = True
    """Take batch-norm statistics over the global batch."""
    dtype: Annotated[Literal["float32", "float64"] | None, AnyCase] = None
    """The dtype of weights and floating-point inputs. None keeps the model's own."""
    precision: Annotated[Literal["fp32", "bf16", "mixed16"], AnyCase] = "fp32"
    """The precision of the forward and backward passes."""
    compile: bool | dict[str, Any] = False
    """Run the model through torch.compile. A mapping holds its options."""
    cuda_graph: Annotated[bool | Literal["auto"], AnyCase] = "auto"
    """On a GPU, replay the step from a CUDA graph. "auto" does so only for dpar's own code."""
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """Where to compute."""
    gpus: Gpus = Gpus()
    backend: Annotated[Literal["auto", "nccl", "shm", "mpi"], AnyCase] = "auto"
    """How ranks communicate."""
    timeout_s: PositiveAmount = 600.0
    """How long a rank waits for the others before it ends the job."""
    progress_timeout_s: PositiveAmount | None = progress_timeout.DEFAULT_S
    """How long all ranks may stand still before the job ends. None only warns."""
    shard: Annotated[bool | Literal["tensors"], AnyCase] = False
    """Split the optimizer's state over the ranks; "tensors" keeps each tensor whole."""
    wire_dtype: Annotated[Literal["fp16", "bf16"] | None, BeforeValidator(_wire_dtype)] = None
    """Send gradients in 16 bits."""
    double_buffering: bool = False
    """Apply each gradient one step late, and reduce it during the next step."""
    checkpoint: Checkpoint = Checkpoint()
    checks: Checks = Checks()
    report: Report = Report()

    _origin: _Origin = PrivateAttr(default_factory=_Origin)

    def model_post_init(self, context: Any, /) -> None:
        if context:
            self._origin = _Origin(context["places"])
        if "progress_timeout_s" not in self.model_fields_set:  # Long waits may be expected.
            limit_s = max(progress_timeout.DEFAULT_S, self.timeout_s)
            object.__setattr__(self, "progress_timeout_s", limit_s)  # The model is frozen.

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> "Config":
        if self.epochs is None and self.max_steps is None:
            raise self.error("epochs", "add this key or max_steps, to say how long to train.")
        if self.loader.batch_sampler and (self.loader.sampler or self.loader.drop_last):
            other = "loader.sampler" if self.loader.sampler else "loader.drop_last"
            raise self.error(
                "loader.batch_sampler", f"makes whole batches, so `{other}` cannot apply. Drop one."
            )
        if self.double_buffering and (self.shard or self.precision == "mixed16"):
            other = "shard" if self.shard else "precision: mixed16"
            raise self.error("double_buffering", f"cannot be combined with `{other}`. Drop one.")
        if self.dtype == "float64" and self.precision != "fp32":
            raise self.error("precision", "cannot be combined with `dtype: float64`. Drop one.")
        if "loss" in (self.metrics or {}):
            raise self.error("metrics.loss", "this name is taken by the loss. Choose another.")
        if self.logical_ranks:
            self._refuse_conflicts_with_logical_ranks(self.logical_ranks)
        return self

    def _refuse_conflicts_with_logical_ranks(self, count: int) -> None:
        if count > self.batch_size:
            raise self.error("logical_ranks", f"cannot exceed batch_size, {self.batch_size}.")
        if self.micro_batches > 1:
            raise self.error(
                "micro_batches",
                "a rank runs one logical rank at a time. Raise logical_ranks instead.",
            )
        for key in ("wire_dtype", "double_buffering"):
            if getattr(self, key):
                raise self.error(key, "cannot be combined with `logical_ranks`. Drop one.")

    @property
    def counts_steps(self) -> bool:
        """Whether its rows of metrics may fall inside an epoch."""
        return bool(self.max_steps or self.eval_every_steps)

    def total_steps(self, steps_per_epoch: int | None) -> int | None:
        """By `epochs` or `max_steps`, whichever comes first. None if neither tells."""
        in_epochs = steps_per_epoch and self.epochs and steps_per_epoch * self.epochs
        return min(filter(None, (in_epochs, self.max_steps)), default=None)

    def error(self, key: str, message: str) -> InputError:
        """An error about a dotted key, with the file and line (or override) that set it."""
        places, known = self._origin.places, tuple(key.split("."))
        while known and known not in places:
            known = known[:-1]
        return places.get(known, NOWHERE).error(f"{key}: {message}")

    def resolved(self) -> dict[str, Any]:
        """Every setting, defaults included, as plain JSON values and without secrets."""
        text = json.dumps(self.model_dump(), default=str)
        return json.loads(text, parse_constant=lambda name: str(float(name)))  # JSON has no inf
