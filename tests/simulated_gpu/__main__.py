import argparse
import os

from tests.simulated_gpu import environment

parser = argparse.ArgumentParser(
    prog="python -m tests.simulated_gpu", description="Run a command on the simulated GPU."
)
parser.add_argument("--hostile", action="store_true", help="run queued work as late as possible")
parser.add_argument("--counts", metavar="FOLDER", help="write each step's counts there")
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
variables = os.environ | environment(hostile=options.hostile, counts=options.counts)
os.execvpe(options.program, [options.program, *options.arguments], variables)
