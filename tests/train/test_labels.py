import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from dpar.train.labels import as_classes, read_labels, stored_labels


class Named:
    labels = ("cat", "dog", "cat")

    def __len__(self):
        return 3


def test_classes_are_found_through_subsets_and_by_reading():
    numbered = TensorDataset(torch.zeros(4), torch.tensor([[3], [1], [2], [0]]))
    both = ConcatDataset([Subset(numbered, [2, 0]), numbered])
    assert stored_labels(both).tolist() == [2, 3, 3, 1, 2, 0]
    assert stored_labels(Subset(Named(), [1, 2])).tolist() == ["dog", "cat"]
    samples = [{"x": 0, "label": torch.tensor(n)} for n in (1, 0, 5)]
    assert (stored_labels(samples), read_labels(samples).tolist()) == (None, [1, 0, 5])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_other_targets_are_no_classes():
    ragged = [torch.ones(1), torch.ones(2)]
    others = [None, ragged, torch.nested.nested_tensor(ragged), torch.ones(2).to_sparse()]
    for targets in [*others, torch.tensor([0.5, 2]), torch.ones(2, 3).long(), torch.tensor(1)]:
        assert as_classes(targets) is None
