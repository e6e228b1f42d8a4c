"""Prometheus metrics, served by rank 0."""

import math

from dpar.train.config import Config
from dpar.train.progress import Row
from dpar.train.report.view import Snapshot, View
from dpar.train.timing import Split

_GAUGES = {
    "epoch": "The running epoch, from 1",
    "step": "Steps done",
    "loss": "Recent training loss",
    "lr": "Learning rate of the first parameter group",
    "samples_per_s": "Recent training samples a second, over all ranks",
    "skipped_steps": "Steps skipped for a non-finite gradient",
}
_NAMES = {"lr": "learning_rate", "samples_per_s": "samples_per_second"}


class Prometheus(View):
    """Serves the latest figures on the config's port."""

    def __init__(self, config: Config) -> None:
        from prometheus_client import CollectorRegistry, Gauge, start_http_server

        registry = CollectorRegistry()
        self._gauges = {
            key: Gauge(f"dpar_{_NAMES.get(key, key)}", text, registry=registry)
            for key, text in _GAUGES.items()
        }
        self._updated = Gauge(
            "dpar_last_progress_timestamp_seconds", "When the loop last moved", registry=registry
        )
        self._phases = Gauge("dpar_step_seconds", "Mean time a step", ["phase"], registry=registry)
        self._metrics = Gauge(
            "dpar_epoch_metric", "Of the last evaluation", ["name"], registry=registry
        )
        host, port = config.report.prometheus_host, config.report.prometheus_port or 0
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise config.error(
                "report.prometheus_port",
                f"cannot listen on {host}:{port} ({error.strerror}). Choose another port or host.",
            ) from None

    def progress(self, snapshot: Snapshot) -> None:
        for key, gauge in self._gauges.items():
            gauge.set(getattr(snapshot, key))
        self._updated.set_to_current_time()

    def evaluating(self) -> None:
        self._updated.set_to_current_time()

    def timing(self, step: int, split: Split) -> None:
        for phase in ("data", "compute", "communication"):
            self._phases.labels(phase).set(getattr(split, f"{phase}_ms") / 1000)

    def row(self, row: Row) -> None:
        for key, value in row.items():
            if key.startswith(("train_", "val_")):
                self._metrics.labels(key).set(math.nan if value is None else value)

    def end(self, state: str, text: str) -> None:
        self._server.shutdown()
        self._server.server_close()
