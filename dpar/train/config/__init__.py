"""The config of `python -m dpar.train`: its schema, and reading, writing and comparing it."""

from dpar.train.config.changes import unsafe_changes
from dpar.train.config.component import Component
from dpar.train.config.loading import dump_config, load_config
from dpar.train.config.schema import Config

__all__ = ["Component", "Config", "dump_config", "load_config", "unsafe_changes"]
