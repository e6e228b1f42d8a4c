"""The built-in callback `mlflow`."""

import atexit
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from dpar import InputError, JobError
from dpar.train.config.messages import flattened
from dpar.train.config.secrets import scrubbed
from dpar.util.text import say

_NOT_IN_A_KEY = re.compile(r"[^\w\- :./]")
_PARAMS_A_CALL = 100  # MLflow's limit.
# By default MLflow retries for many minutes, during which the other ranks would give up.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class MlflowLogger:
    """Logs the config and each row of metrics.jsonl from rank 0, to one MLflow run for all resumes.

    A store that fails after the start does not end the job. Its rows are sent with the next.
    """

    def __init__(
        self,
        *,
        tracking_uri: str | None = None,
        experiment: str = "dpar",
        run_name: str | None = None,
        tags: dict[str, str | int | float | bool] | None = None,
    ) -> None:
        if find_spec("mlflow") is None:
            raise InputError("MLflow is not installed. Install dpar with its `mlflow` extra.")
        self._uri, self._experiment, self._name = tracking_uri, experiment, run_name
        self._tags = {key: scrubbed(str(value)) for key, value in (tags or {}).items()}
        self._run_id: str | None = None
        self._unsent: list[dict[str, Any]] = []
        self._stored_step: int | None = None  # The last that the store has, once it has told us.

    def on_start(self, run: Any) -> None:
        run.comm.on_rank_0("starting the MLflow run", lambda: self._start(run))
        self._run_id = run.comm.broadcast_object(self._run_id)  # Any rank may have to save it.

    def _start(self, run: Any) -> None:
        for name, value in _IMPATIENT.items():
            os.environ.setdefault(name, value)
        if self._run_id is not None:
            self._try(lambda client: client.update_run(self._run_id, "RUNNING"))
        else:
            try:
                self._create_run(run)
            except Exception as error:  # Each kind of store has errors of its own.
                raise JobError(
                    f"cannot start an MLflow run: {error}\nCheck the callback's `tracking_uri` or "
                    "MLFLOW_TRACKING_URI, and that the store is up."
                ) from None
        atexit.register(self._note_interruption)

    def on_evaluation(self, run: Any, metrics: dict[str, Any]) -> None:
        if run.comm.rank == 0:
            self._unsent.append(metrics)
            self._try(self._send)
        self._unsent = run.comm.broadcast_object(self._unsent)  # So that it resumes at any size.

    def on_end(self, run: Any) -> None:
        if run.comm.rank == 0:
            atexit.unregister(self._note_interruption)
            if self._try(self._send):
                self._try(lambda client: client.set_terminated(self._run_id, "FINISHED"))

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id, "unsent": self._unsent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_id, self._unsent = state["run_id"], state["unsent"]

    def _client(self) -> Any:
        from mlflow import MlflowClient

        return MlflowClient(self._uri)

    def _create_run(self, run: Any) -> None:
        from mlflow.entities import Param

        client = self._client()
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        name = self._name or run.output.name
        self._run_id = client.create_run(experiment, tags=self._tags, run_name=name).info.run_id
        settings = flattened({key: each for key, each in run.config.items() if key != "callbacks"})
        params = [Param(_key(key), str(value)) for key, value in settings]
        for start in range(0, len(params), _PARAMS_A_CALL):
            client.log_batch(self._run_id, params=params[start : start + _PARAMS_A_CALL])

    def _send(self, client: Any) -> None:
        from mlflow.entities import Metric

        if self._stored_step is None:  # A job that was killed repeats its last evaluations.
            history = client.get_metric_history(self._run_id, "epoch")
            self._stored_step = max((each.step for each in history), default=-1)
        stored, self._stored_step = self._stored_step, None
        while self._unsent:
            row, now = self._unsent[0], int(1000 * time.time())
            if row["step"] > stored:
                values = {key: value for key, value in row.items() if value is not None}
                step = stored = values.pop("step")
                metrics = [Metric(_key(key), value, now, step) for key, value in values.items()]
                client.log_batch(self._run_id, metrics=metrics)
            del self._unsent[0]
        self._stored_step = stored

    def _try(self, action: Callable[[Any], object]) -> bool:
        try:
            action(self._client())
        except Exception as error:
            cause = scrubbed(str(error))
            say(f"MLflow was not updated ({cause}). Check the store; the rows are kept to send.")
            return False
        return True

    def _note_interruption(self) -> None:
        with suppress(Exception):
            self._client().set_terminated(self._run_id, "KILLED")


def _key(name: str) -> str:
    return _NOT_IN_A_KEY.sub("_", name)
