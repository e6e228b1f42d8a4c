"""Builds the data that a config describes, and its loaders."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

import dpar
from dpar import Communicator, Loader
from dpar.train import components, stored_run
from dpar.train.config import Config
from dpar.train.data_changes import DataWatch
from dpar.train.sample_streams import Reopened, declared_kind, require_sample
from dpar.train.samplers import build_sampler
from dpar.train.streams import SAME_STREAM, StreamLoader, length_of
from dpar.util.batches import is_map_style
from dpar.util.seeding import random_state_kept, seed_all
from dpar.util.text import warn


class Data:
    """The training and validation sets of `config`, and their loaders on this rank of `comm`."""

    def __init__(self, config: Config, comm: Communicator) -> None:
        """Collective."""
        self._config, self._comm = config, comm
        self._may_change = any(":" in each.name for each in config.callbacks)  # The user's own.
        with stored_run.reads_as_before(config, comm):
            self.train, self.validation = comm.together("reading the data", self._build_data)
        self.samplers = comm.together("building the sampler", self._build_samplers)
        self.train_loader = self._loader(self.train, training=True)
        comm.together("checking the config", self._check_batches)
        self.validation_loader = None
        if self.validation is not None:
            self.validation_loader = self._loader(self.validation, training=False)
        loader = self.train_loader
        self.steps_per_epoch = (
            loader.steps_per_epoch if isinstance(loader, StreamLoader) else length_of(loader)
        )

    def watch(self) -> DataWatch | None:
        """None unless a callback may change data that is copied to workers, or read early."""
        loader, is_early = (
            self.train_loader,
            self._config.loader.workers or self._comm.device != "cpu",
        )
        is_needed = self._may_change and is_early
        return DataWatch(loader) if is_needed and isinstance(loader, Loader) else None

    def _build_data(self) -> tuple[Any, Any]:
        with random_state_kept():  # A user's callable may split its data at random.
            seed_all("cpu", self._config.seed)
            torch.default_generator.manual_seed(self._config.seed)
            return components.build_data(self._config, rank=self._comm.rank, size=self._comm.size)

    def _build_samplers(self) -> dict[str, Any]:
        """The sampler or the batch sampler, if there is one, as an argument of `create_loader`."""
        config = self._config
        named = {key: getattr(config.loader, key) for key in ("sampler", "batch_sampler")}
        with random_state_kept():  # All ranks must build the same.
            seed_all("cpu", config.seed, "sampler")
            return {
                key: build_sampler(component, self.train, config.batch_size)
                for key, component in named.items()
                if component is not None
            }

    def samples_an_epoch(self) -> int:
        """It is 0 unless it is known, and they are cut into batches of `batch_size`."""
        source = self.samplers.get("sampler", self.train)
        is_cut = is_map_style(self.train) and "batch_sampler" not in self.samplers
        return len(source) if is_cut and isinstance(source, Sized) else 0

    def _check_batches(self) -> None:
        config, data = self._config, self.train
        if isinstance(self.train_loader, StreamLoader):
            whole = isinstance(data, DataLoader) and not hasattr(data.sampler, "num_replicas")
            whole &= config.checks.data and not components.data_takes(config, "rank")
            if whole and self._comm.size > 1:
                raise config.data.error(f"with this DataLoader, {SAME_STREAM}")
            if config.micro_batches > 1:
                raise config.error(
                    "micro_batches", "a stream's batches cannot be split. Remove it."
                )
            if config.loader.batches_per_epoch:
                raise config.error(
                    "loader.batches_per_epoch", "a stream of batches must end its epochs itself."
                )
        elif not is_map_style(data):
            if "shuffle" in config.loader.model_fields_set and config.loader.shuffle:
                warn("loader.shuffle does nothing for a stream. Shuffle inside the stream.")
        elif (
            config.loader.drop_last and 0 < (samples := self.samples_an_epoch()) < config.batch_size
        ):
            raise config.error(
                "batch_size", f"with drop_last, {samples} samples give no batch. Lower it."
            )

    def _loader(self, data: Any, *, training: bool) -> Loader | StreamLoader:
        """Collective."""
        config, options, comm = self._config, self._config.loader, self._comm
        collate, is_stream = components.attribute_of(data, "collate_fn"), not is_map_style(data)

        def build_again() -> Any:
            train, validation = self._build_data()
            return train if training else validation

        if is_stream:
            kind = comm.together("checking the config", lambda: declared_kind(config, data))
            if kind != "samples":
                # A function that splits its training set may have every rank validate on it all.
                must_differ = training or not components.data_takes(config, "rank")
                batches = StreamLoader(
                    data,
                    build_again,
                    comm,
                    config.seed,
                    is_strict=config.checks.data,
                    must_differ=must_differ,
                )
                if kind == "batches":
                    return batches
                first = comm.together("reading the data", batches.first_item)
                comm.together("checking the config", lambda: require_sample(config, first))
                data = comm.together("reading the data", build_again)
            if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
                data = Reopened(build_again)
        samplers = self.samplers if training else {}
        return dpar.create_loader(
            data,
            comm,
            None if "batch_sampler" in samplers else config.batch_size,
            **samplers,
            shuffle=training and options.shuffle and not (is_stream or samplers),
            seed=config.seed,
            batches_per_epoch=options.batches_per_epoch if training else None,
            drop_last=training and options.drop_last,
            collate_fn=collate,
            num_workers=options.workers,
            # Each epoch's new workers see even what `watch` cannot.
            persistent_workers=not self._may_change,
            check_data=config.checks.data,
        )
