"""Whether the train command replays its step from a CUDA graph."""

from dpar import Communicator
from dpar.train.config import Config
from dpar.train.objectives import Objective

# Set it once `make gpu-check` has passed the cases of tests/graphs on a GPU.
HAS_PASSED_ON_A_GPU = False


def uses_cuda_graph(config: Config, comm: Communicator, objective: Objective) -> bool:
    """`auto` leaves out the user's code, which may hold Python that a replay would freeze."""
    if comm.device == "cpu" or config.cuda_graph is False:
        return False
    obstacles = {
        "`double_buffering`": config.double_buffering,
        "`logical_ranks`": config.logical_ranks,
        "`backend: mpi`": comm.backend != "nccl" and comm.size > 1,
        "a metric with state, which reads the device": objective.stateful,
    }
    obstacle = next(filter(obstacles.get, obstacles), None)
    if config.cuda_graph is True:
        if obstacle:
            raise config.error("cuda_graph", f"cannot be combined with {obstacle}. Drop one.")
        return True
    in_step = [config.model, config.loss, config.optimizer, *(config.metrics or {}).values()]
    is_ours = not any(":" in each.name for each in in_step) and not config.callbacks
    return HAS_PASSED_ON_A_GPU and is_ours and not obstacle
