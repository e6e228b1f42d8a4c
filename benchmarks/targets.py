"""The figures that dpar's speed is judged by, picked from the tables, each beside its target."""

from collections.abc import Iterator

from benchmarks.running import Row

Results = dict[str, list[Row]]
# What is measured, its value, and the most that it should be.
Figure = tuple[str, float, float]

_MANY_TENSORS = 100
_LARGE_PARAMETERS = 20_000_000
_SYNCHRONISED = ", synchronised batch norm"


def summary(results: Results) -> list[Row]:
    """Sections that did not run are left out. Lower is better throughout."""
    return [
        {"figure": name, "measured": value, "at_most": most, "met": "no" if value > most else "yes"}
        for name, value, most in (*_steps(results), *_others(results))
    ]


def on_gpu(steps: list[Row]) -> list[Row]:
    """The verdicts on one workload's steps, each against the fastest setting of DDP among them."""
    ours = {row["contender"]: row for row in steps}
    peers = {row["contender"].endswith(_SYNCHRONISED): row for row in steps if row["best_ddp"]}
    dpar, ddp = ours["dpar"], peers[False]

    verdicts = [_verdict("at most DDP's", "overhead_ms", dpar, ddp, ddp["overhead_ms"])]
    if dpar["tensors"] >= _MANY_TENSORS:
        target, most = "at most half of DDP's", ddp["overhead_ms"] / 2
        verdicts.append(_verdict(target, "overhead_ms", dpar, ddp, most))
    if peer := peers.get(True):
        target, most = "at most half of SyncBatchNorm's", peer["overhead_ms"] / 2
        verdicts.append(_verdict(target, "overhead_ms", ours[f"dpar{_SYNCHRONISED}"], peer, most))
    if dpar["parameters"] >= _LARGE_PARAMETERS:
        most = max(0.15 * 4 * dpar["parameters"] / 2**20, 100.0)
        target = "at most 15% of the gradients, or 100 MiB"
        verdicts.append(_verdict(target, "extra_mib", dpar, ddp, most))
    return verdicts


def of_graphs(steps: list[Row]) -> list[Row]:
    """The verdicts on one workload's replayed step. A rival that could not run gives none."""
    rows = {row["contender"]: row for row in steps}
    fastest_eager = min((row for row in steps if row["eager"]), key=lambda row: row["ms"])
    rivals = [
        ("at most half of eager DDP's", fastest_eager, 0.5),
        ("at most reduce-overhead's", rows.get("DDP reduce-overhead"), 1.0),
        ("within 5% of DDP captured by hand", rows.get("DDP captured by hand"), 1.05),
    ]
    ours = rows["dpar graphed"]
    return [_verdict(text, "ms", ours, ddp, ddp["ms"] * most) for text, ddp, most in rivals if ddp]


def _verdict(target: str, figure: str, dpar: Row, ddp: Row, most: float) -> Row:
    return {
        "workload": dpar["workload"],
        "figure": figure,
        "target": target,
        "dpar": dpar[figure],
        "best_ddp": ddp[figure],
        "at_most": most,
        "result": "met" if dpar[figure] <= most else "MISSED",
    }


def _steps(results: Results) -> Iterator[Figure]:
    rows = results.get("steps", [])
    ddp_overheads = {row["workload"]: row["overhead_ms"] for row in rows if row["best_ddp"]}
    for row in rows:
        workload, contender = row["workload"], row["contender"]
        if (workload, contender) == ("tiny tensors", "dpar"):
            name = f"{workload}: overhead in ms, against half of the best DDP's"
            yield name, row["overhead_ms"], ddp_overheads[workload] / 2
        elif (workload, contender) == ("resnet", "dpar"):
            yield f"{workload}: time over the best DDP's", 1 / row["speed_up"], 1.0
        elif contender == "dpar, synchronised batch norm":
            name = f"{workload}, synchronised: time over the best unsynchronised DDP's"
            yield name, 1 / row["speed_up"], 1.05
    for title, rows in results.items():
        for row in rows if title.startswith("network") else ():
            if row["contender"] == "dpar":
                name = f"{title}, {row['workload']}: time over the best DDP's"
                yield name, 1 / row["speed_up"], 1.0


def _others(results: Results) -> Iterator[Figure]:
    for row in results.get("unchanged", []):
        if row["script"] != "no communication":
            yield f"unchanged {row['script']}: time over gloo's", 1 / row["speed_up"], 1 / 1.25
    for row in results.get("trainer", []):
        if (row["workload"], row["contender"]) == ("mlp, sharded", "train command"):
            yield "mlp, sharded, train command: time over the floor's", row["time_ratio"], 1.05
    for row in results.get("logical", []):
        yield f"{row['workload']}, logical ranks: time over micro-batches'", row["time_ratio"], 1.05
    lost = {row["job"]: 100 - row["useful_percent"] for row in results.get("kills", [])}
    for job in sorted(lost.keys() & {"dpar", "dpar-sharded"}):
        yield f"a kill a minute, {job}: % of the time that is lost", lost[job], 10.0
        if "torchrun" in lost:
            yield f"a kill a minute, {job}: loss over torchrun's", lost[job] / lost["torchrun"], 1.0
    if "no-failures" in lost:
        yield "no failures: % of the time that saves take", lost["no-failures"], 1.0
    for row in results.get("loader", []):
        yield f"loader, {row['data set']}: µs a sample", row["own_cost_us"], 3.0
    for row in results.get("drift", []):
        sharded = ", sharded" if row["shard"] else ""
        yield f"drift check, {row['model']}{sharded}: % of the time", row["percent"], 1.0
    saves = results.get("checkpoints", [])
    peers = {(r["parameters"], r["sharded"]): r for r in saves if r["contender"] == "async_save"}
    for row in (row for row in saves if row["contender"] == "dpar"):
        name = f"saving {row['parameters']}{', sharded' if row['sharded'] else ''}"
        for key in ("pause_ms", "to_disk_ms", "extra_peak_mib"):
            yield f"{name}: {key}", row[key], peers[row["parameters"], row["sharded"]][key]
    for row in results.get("scale", []):
        if row["ranks"] == 1024:
            yield f"headers at 1,024 ranks, {row['batches']} batches: ms a step", row["ms"], 1.0
