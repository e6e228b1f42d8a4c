import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import default_collate

from dpar import InputError
from dpar.readers import source, split


def test_the_split_uses_the_published_splitmix64_sequence():
    assert split._scrambled(2).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert split.split_rows(2, 0.5, None)[1].tolist() == [0]


def test_the_split_partitions_each_class(read_arrays, collated):
    x, y = np.arange(100.0), np.repeat([0, 1, 2], [50, 40, 10])
    (train_x, train_y), (held_x, held_y) = map(collated, read_arrays(x, y, validation_fraction=0.2))
    assert np.bincount(held_y).tolist() == [10, 8, 2]
    assert sorted([*train_x[:, 0], *held_x[:, 0]]) == x.tolist()
    assert_array_equal(train_y, y[train_x[:, 0].astype(int)])


@pytest.mark.parametrize(("shape", "axes"), [((40, 5), 0), ((40, 3, 5, 6), (0, 2, 3))])
def test_statistics_come_from_the_training_part(
    read_arrays, collated, pixels, monkeypatch, shape, axes
):
    monkeypatch.setattr(source, "_CHUNK_VALUES", 35)
    x = pixels(*shape)
    plain = [collated(part)[0] for part in read_arrays(x, validation_fraction=0.5)]
    mean, std = plain[0].mean(axes, keepdims=True), plain[0].std(axes, keepdims=True)
    normalised = read_arrays(x, validation_fraction=0.5, normalize=True)
    for part, values in zip(normalised, plain, strict=True):
        assert_allclose(collated(part)[0], (values - mean) / std, atol=1e-5)


def test_large_and_constant_features_are_normalised(read_arrays, collated):
    x = np.array([[1.7e9, 0.1], [1.7e9 + 2, 0.1]] * 3)
    assert_allclose(
        collated(read_arrays(x, normalize=True)[0])[0], [[-1, 0], [1, 0]] * 3, atol=1e-7
    )


def test_given_mean_and_std(read_arrays):
    train, _ = read_arrays(np.array([[3.0, 6.0], [0.0, 0.0]]), mean=[1, 2], std=2)
    assert train[0][0].tolist() == [1, 2]


@pytest.mark.parametrize("indices", [[4, 0, 4, 2], []])
@pytest.mark.parametrize("options", [{}, {"resize": [4, 9], "normalize": True, "crop": 3}])
def test_take_batch_equals_collating(read_arrays, pixels, indices, options):
    _, dataset = read_arrays(pixels(10, 6, 7, 3), validation_fraction=0.5, **options)
    expected = default_collate([dataset[index] for index in [0, *indices]])
    batch = dataset.take_batch(np.array(indices, np.int64))
    torch.testing.assert_close(batch, [part[1:] for part in expected], rtol=0, atol=0)
    assert list(batch[0].shape[1:]) == dataset.description["input_shape"]


def test_augmentation_covers_every_crop_and_flip_in_training_only(read_arrays):
    image = np.arange(1.0, 7).reshape(2, 3)
    train, validation = read_arrays(
        np.stack([image] * 4), layout="NHW", crop_padding=1, flip=True, validation_fraction=0.5
    )
    padded = np.pad(image, 1)
    crops = [padded[top : top + 2, left : left + 3] for top in range(3) for left in range(3)]
    expected = {tuple(crop[:, ::step].ravel()) for crop in crops for step in (1, -1)}

    def draws(dataset):
        torch.manual_seed(0)
        return [tuple(dataset[0][0].ravel().tolist()) for _ in range(200)]

    assert set(draws(train)) == expected
    assert draws(train) == draws(train)
    assert train.take_batch is None
    assert set(draws(validation)) == {tuple(image.ravel())}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_fraction": 20}, "a share below 1"),
        ({"validation_fraction": -0.1}, "a share below 1"),
        ({"validation_fraction": 0.01}, "leaves one part empty"),
        ({"mean": 0.5}, "go together"),
        ({"mean": 0, "std": 0}, "above 0"),
        ({"mean": [0, 0], "std": 1}, "or 3: one a channel"),
        ({"mean": 0, "std": 1, "normalize": False}, "contradicts"),
        ({"resize": 0}, "`resize` is 0"),
        ({"resize": [1, 2, 3]}, "height, width"),
        ({"crop": 9, "crop_padding": 1}, "larger than"),
        ({"crop_padding": -1}, "`crop_padding` is -1"),
        ({"flop": True}, "no option `flop`"),
    ],
)
def test_bad_options(read_arrays, pixels, options, message):
    with pytest.raises(InputError, match=message):
        read_arrays(pixels(4, 3, 6, 6), **options)


def test_augmentation_needs_images(read_arrays):
    with pytest.raises(InputError, match="need images"):
        read_arrays(np.zeros((4, 3)), flip=True)
