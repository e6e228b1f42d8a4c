"""Finds the parts of CUDA that work without a GPU."""

from importlib import metadata
from pathlib import Path

import pytest


def wheel_file(distribution, name):
    """The path of a file in an installed wheel. Skips the test if the wheel is absent."""
    try:
        files = metadata.files(distribution)
    except metadata.PackageNotFoundError:
        pytest.skip(f"{distribution} is not installed: it comes with the dev extra")
    return next(Path(file.locate()) for file in files if file.match(name))
