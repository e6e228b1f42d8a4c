"""mpiexec -n N python -m dpar.doctor"""

import argparse
import sys

from dpar.doctor.examination import examine
from dpar.train.command import parse_arguments


def main() -> None:
    """Examine the job's surroundings, and exit with 1 if there is a problem."""
    parser = argparse.ArgumentParser(
        "mpiexec -n N python -m dpar.doctor",
        description="Check the hosts, MPI and the GPUs, and give the fix for each problem. "
        "Start it as you would start training.",
        epilog="exit codes: 0 healthy, 1 problems found",
    )
    parse_arguments(parser)
    sys.exit(examine())


if __name__ == "__main__":
    main()
