"""dpar.verify for a config with logical ranks: all ranks and one must give the same bits."""

from itertools import chain, islice, repeat

from dpar import Communicator, InputError
from dpar.train.config import Config
from dpar.train.job import Job
from dpar.train.step import Stepper
from dpar.util.batches import checksum
from dpar.util.text import listing


def verify_bits(config: Config, comm: Communicator, steps: int) -> int:
    """Compare `steps` steps in the config's own dtype and precision. Return the exit code."""
    config = config.model_copy(update={"callbacks": []})
    everyones = comm.allgather_object(_run(config, comm, steps))

    def compare() -> bool:
        (one, applied), ranks = _run(config, alone, steps), f"{comm.size} ranks and one process"
        differing = [name for name in one if any(many[name] != one[name] for many, _ in everyones)]
        if not applied:
            print(
                "UNKNOWN: no step had a finite gradient, in one process either. Try more --steps."
            )
        elif differing:
            print(
                f"DIFFERENT: after {steps} steps, {ranks} differ in {listing(differing)}.\n"
                "Likely cause: something depends on what a rank ran before, such as a counter or a "
                "random generator of the model's or the data set's own. Otherwise a kernel is not "
                "deterministic, or the ranks' hardware is unlike."
            )
        else:
            print(
                f"SAME: after {steps} steps, {ranks} agree in every bit of the model and metrics."
            )
        return applied and not differing

    with comm.split(comm.rank) as alone:
        matches = comm.on_rank_0("running in one process", compare)
    return 0 if comm.broadcast_object(matches) else 1


def _run(config: Config, comm: Communicator, steps: int) -> tuple[dict[str, object], bool]:
    """Each step's figures and a checksum of each tensor, and whether any step was applied."""
    job = Job(config, comm, copies_loss=True)
    stepper = Stepper(job)
    job.model.train()
    for parts in islice(
        chain.from_iterable(map(job.batches, repeat(job.train_loader, steps))), steps
    ):
        stepper.step(parts)
    stepper.wait()
    if not (results := stepper.results()):
        raise InputError("the data stream gave no batch", on_every_rank=True)
    figures = {f"the metrics of step {n}": repr(each) for n, each in enumerate(results, 1)}
    tensors = {name: checksum(each) for name, each in job.modules.state_dict().items()}
    return {**figures, **tensors}, any(each.applied for each in results)
