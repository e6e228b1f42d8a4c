"""Installed as `sklearn.datasets` on a node without scikit-learn, beside that package's data."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np


def load_digits():
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",")
    return SimpleNamespace(images=table[:, :-1].reshape(-1, 8, 8), target=table[:, -1].astype(int))
