from pathlib import Path

import pytest

from tests.support import launch

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}


@pytest.mark.integration
def test_datasets_albumentations_transformers_and_schedulefree():
    cases = Path(__file__).with_name("third_party.py")
    arguments = ["-m", "tests.support.suite", cases, "cpu", "-"]
    printed = launch.run(4, *arguments, env=OFFLINE, timeout=300).succeeded().stdout
    assert "FAILED" not in printed, printed
    assert printed.count(": ok\n") == 7
