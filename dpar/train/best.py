"""Which entry of a row picks the best checkpoint, and in which direction."""

from dpar.train.job import Job
from dpar.util.text import warn


def settle_best(job: Job) -> None:
    """Refuse a `best.metric` that is needed but not measured, and let it choose `best.mode`."""
    config, prefixes = job.config, ["train_"] + ["val_"] * (job.validation_loader is not None)
    known = [prefix + name for prefix in prefixes for name in job.measure_names]
    wanted = config.early_stopping is not None or config.best.metric != "val_loss"
    if wanted and config.best.metric not in known:
        raise config.error(
            "best.metric", f"this run has no {config.best.metric}. Choose from {', '.join(known)}."
        )
    if "mode" in config.best.model_fields_set:
        return
    if mode := best_mode_of_metric(job):
        job.config = config.model_copy(
            update={"best": config.best.model_copy(update={"mode": mode})}
        )
    elif config.best.metric.partition("_")[2] in job.objective.stateful:
        direction = "highest" if config.best.mode == "max" else "lowest"
        warn(
            f"{config.best.metric} does not say which direction is better, so its {direction} "
            "value counts as the best. Set best.mode to max or min."
        )


def best_mode_of_metric(job: Job) -> str | None:
    """By its `higher_is_better`, if it has one."""
    metric = job.objective.stateful.get(job.config.best.metric.partition("_")[2])
    if metric is None or metric.higher_is_better is None:
        return None
    return "max" if metric.higher_is_better else "min"
