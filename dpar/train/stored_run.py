"""Reading the data of a run that has begun already."""

from contextlib import AbstractContextManager

from dpar import Communicator
from dpar.readers.ambiguity import ambiguity_settled
from dpar.train import output
from dpar.train.config import Config


def reads_as_before(config: Config, comm: Communicator) -> AbstractContextManager[None]:
    """Inside it, a run with a checkpoint is not asked about an ambiguous file. Collective.

    Its model is built on one reading of the file, and `identity` refuses to resume with another.
    """
    manifests = (config.output / output.CHECKPOINTS).glob("[0-9]*-step-*[0-9]/manifest.json")
    return ambiguity_settled(comm.broadcast_object(comm.rank == 0 and any(manifests)))
