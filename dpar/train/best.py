"""Which entry of a row picks the best checkpoint, and in which direction."""

from dpar import InputError
from dpar.train import output
from dpar.train.config import Config
from dpar.train.config.document import read_document
from dpar.train.job import Job


def settle_best(job: Job) -> None:
    """Refuse a needed `best.metric` that is not measured, and settle `best.mode`. Collective."""
    config, prefixes = job.config, ["train_"] + ["val_"] * (job.validation_loader is not None)
    known = [prefix + name for prefix in prefixes for name in job.measure_names]
    wanted = config.early_stopping is not None or config.best.metric != "val_loss"
    if wanted and config.best.metric not in known:
        raise config.error(
            "best.metric", f"this run has no {config.best.metric}. Choose from {', '.join(known)}."
        )
    if "mode" in config.best.model_fields_set:
        return
    stored = job.comm.broadcast_object(_stored_mode(config) if job.comm.rank == 0 else None)
    if (mode := best_mode_of_metric(job) or stored or _mode_by_name(config)) is None:
        raise config.error(
            "best.metric",
            f"{config.best.metric} does not say whether a higher or a lower value is better. Set "
            "best.mode to max or min.",
        )
    job.config = config.model_copy(update={"best": config.best.model_copy(update={"mode": mode})})


def _stored_mode(config: Config) -> str | None:
    """A run that has begun has kept and deleted its checkpoints by this one."""
    try:
        has_begun = any((config.output / output.CHECKPOINTS).glob("*/manifest.json"))
        best = read_document(config.output / output.CONFIG).plain()["best"] if has_begun else {}
        return {"min": "min", "max": "max"}[best["mode"]]
    except (InputError, KeyError, OSError, TypeError):  # The restore still compares the modes.
        return None


def _mode_by_name(config: Config) -> str | None:
    """dpar's and torch's measures are losses, but for `accuracy`. The user's could be anything."""
    name = config.best.metric.partition("_")[2]
    component = (config.metrics or {}).get(name)
    is_own = component and ":" in component.name and not component.name.startswith("torch.")
    if component and not is_own:
        return "max" if component.name.lower() == "accuracy" else "min"
    if "accuracy" in name.lower():
        return "max"
    return None if is_own and "loss" not in name.lower() else "min"


def best_mode_of_metric(job: Job) -> str | None:
    """By its `higher_is_better`, if it has one."""
    metric = job.objective.stateful.get(job.config.best.metric.partition("_")[2])
    if metric is None or metric.higher_is_better is None:
        return None
    return "max" if metric.higher_is_better else "min"
