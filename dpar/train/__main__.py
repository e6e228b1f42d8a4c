"""mpiexec -n N python -m dpar.train config.yaml [dotted.key=value ...]"""

import math

from dpar import Communicator, catch_stop_signals
from dpar.train import command, progress_timeout


def main() -> None:
    """Read the command line, train or check, and exit with the result's code."""
    parser = command.config_parser(
        "dpar.train", "Train the model that a config describes. Running it again resumes."
    )
    parser.add_argument(
        "--check", action="store_true", help="check the config and all its data, and write nothing"
    )
    parser.epilog = (
        "exit codes: 0 finished, 1 failed, 2 bad config or input, "
        "75 stopped by a signal with a checkpoint saved"
    )
    arguments = command.parse_arguments(parser)
    if not arguments.check:
        # Before torch loads, so that a signal during start-up stops the job in good order too.
        catch_stop_signals(ctrl_c=True)

    def run(comm: Communicator) -> int:
        from dpar.train.check import check
        from dpar.train.loop import train

        config = command.agree_on_config(comm, arguments.config, arguments.overrides)
        # The newer communicator's limit replaces the one that has held so far.
        training_comm = command.connect(config, config.progress_timeout_s or math.inf)
        return (check if arguments.check else train)(config, training_comm)

    command.run_command(run, progress_timeout.before_config(arguments.overrides))


if __name__ == "__main__":
    main()
