import importlib.util

import pytest
import torch
from hypothesis import settings

settings.register_profile("dpar", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("dpar")

# A GPU node may lack the train command's packages. The rest of `make gpu-check` still runs there.
_LACKS_PYDANTIC = importlib.util.find_spec("pydantic") is None
collect_ignore = ["train", "test_predict.py"] if _LACKS_PYDANTIC else []


def pytest_ignore_collect(collection_path, config):
    """The launch tests use no GPU, and import packages that a GPU node is unlikely to have."""
    only_gpu = config.getoption("markexpr") == "gpu"
    return True if only_gpu and collection_path.name == "launch" else None


def pytest_report_header():
    return "pydantic is missing: the train command is NOT tested" if _LACKS_PYDANTIC else None


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where gpu tests would skip")


def _why_no_gpu():
    if not torch.cuda.is_available():
        return "torch sees no CUDA GPU"
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed"
    return None


def pytest_collection_modifyitems(config, items):
    reason = _why_no_gpu()
    if reason is None:
        return
    if config.getoption("--require-gpu"):
        raise pytest.UsageError(f"cannot run the gpu tests: {reason}")
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))
