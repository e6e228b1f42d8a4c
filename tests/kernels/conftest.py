import sys

import pytest

from tests.support import fake_cupy


@pytest.fixture
def fake(monkeypatch):
    """The fake CuPy, in place of the real one for one test."""
    for name, module in fake_cupy.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    fake_cupy.calls.clear()
    return sys.modules["cupy"]
