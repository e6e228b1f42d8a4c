"""python -m dpar.run [-n N] [--hosts ...] [--max-restarts K] (SCRIPT | -m MODULE) ARGUMENTS"""

import os
import sys

from dpar.host import detect_launch
from dpar.run import slurm
from dpar.run.arguments import make_parser, parse
from dpar.run.launcher import launch


def main() -> None:
    """Start the ranks, or be one of them."""
    options, outer = parse(sys.argv[1:]), detect_launch()
    if options.ranks is None and not options.max_restarts:
        from dpar.run.rank import run_script

        run_script(options)
    if options.ranks is None and not (outer and slurm.is_a_task()):
        make_parser().error(
            "--max-restarts needs -n, --hosts or srun: mpiexec cannot restart ranks"
        )
    if options.ranks is not None and outer is not None and (outer.size or 1) > 1:
        make_parser().error(
            f"{outer.launcher} has already started {outer.size} ranks; leave out -n and --hosts"
        )
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # Or a socket would be "stdin".
        os.set_inheritable(descriptor, True)
    sys.exit(launch(options, sys.argv[1:], None if options.ranks else slurm.JobStep(options)))


if __name__ == "__main__":
    main()
