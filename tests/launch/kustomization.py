"""The edits that a user makes to the kustomization."""

import shutil
from pathlib import Path

from tests.launch.pods import MANIFESTS


def edited_copy(parent: Path, resource: str) -> Path:
    """A copy of launch/kubernetes that runs `resource` on 3 workers with 8 GPUs, in group 2000."""
    folder = shutil.copytree(MANIFESTS, parent / "kubernetes")
    text = (folder / "kustomization.yaml").read_text()
    edits = {
        "- mpijob.yaml": f"- {resource}",
        "workers=2": "workers=3",
        "gpus=4": "gpus=8",
        "group=1000": "group=2000",
    }
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    (folder / "kustomization.yaml").write_text(text)
    return folder
