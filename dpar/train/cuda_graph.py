"""Whether the train command replays its step from a CUDA graph."""

from dpar import Communicator
from dpar.train.config import Config

# Set it once `make gpu-check` has passed the cases of tests/graphs on a GPU.
HAS_PASSED_ON_A_GPU = False


def uses_cuda_graph(config: Config, comm: Communicator) -> bool:
    """`auto` leaves out the user's code, which may hold Python that a replay would freeze."""
    if comm.device == "cpu" or config.cuda_graph != "auto":
        return comm.device != "cpu" and config.cuda_graph is True
    in_step = [config.model, config.loss, config.optimizer, *(config.metrics or {}).values()]
    is_ours = not any(":" in each.name for each in in_step) and not config.callbacks
    has_obstacle = config.logical_ranks or config.double_buffering or comm.backend != "nccl"
    return HAS_PASSED_ON_A_GPU and is_ours and not has_obstacle
