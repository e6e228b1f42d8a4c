"""Writing and loading small training configs."""

import textwrap

from dpar.train.config import load_config

# One line each, in this order: tests rely on the line numbers.
REQUIRED = {
    "model": "mlp",
    "data": "digits",
    "batch_size": "8",
    "epochs": "1",
    "optimizer": "SGD",
}


def write_config(folder, text="", *, code=None, **settings):
    """The required keys (lines 1 to 5, unless one is None), other `settings`, then `text`."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = [
        f"{key}: {value}\n" for key, value in (REQUIRED | settings).items() if value is not None
    ]
    path = folder / "run.yaml"
    path.write_text("".join(lines) + textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    if code is not None:
        (folder / "job.py").write_text(textwrap.dedent(code), encoding="utf-8")
    return path


def make_config(folder, text="", *overrides, **settings):
    return load_config(write_config(folder, text, **settings), overrides)
