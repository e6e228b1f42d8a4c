from hypothesis import given
from hypothesis import strategies as st

from dpar.sync import sizes

MIB = 1 << 20


@given(st.lists(st.integers(0, 40 * MIB), max_size=30), st.booleans(), st.booleans())
def test_every_tensor_is_in_one_bucket_and_keeps_its_order(nbytes, on_gpu, small_ends):
    runs = sizes.cut(dict(enumerate(nbytes)), on_gpu=on_gpu, small_ends=small_ends)

    assert all(runs)
    assert [key for run in runs for key in run] == list(range(len(nbytes)))


def test_the_first_and_last_buckets_are_small():
    runs = sizes.cut(dict.fromkeys(range(220), MIB // 2), on_gpu=True, small_ends=True)

    assert list(map(len, runs)) == [2, 50, 50, 50, 50, 16, 2]


def test_a_large_last_tensor_travels_alone_so_that_the_others_need_not_wait_for_it():
    nbytes = {0: MIB, 1: MIB, 2: MIB, 3: 100 * MIB}

    assert sizes.cut(nbytes, on_gpu=True, small_ends=True) == [[0], [1, 2], [3]]


def test_a_small_model_on_a_gpu_has_only_full_buckets():
    runs = sizes.cut(dict.fromkeys(range(120), MIB // 2), on_gpu=True, small_ends=True)

    assert list(map(len, runs)) == [50, 50, 20]


@given(st.integers(0, 1 << 36), st.integers(0, 1 << 33))
def test_the_flat_buffer_takes_under_15_percent_or_100_mib(gradient_bytes, largest_bucket):
    assert sizes.spare_bytes(gradient_bytes, largest_bucket) < max(0.15 * gradient_bytes, 100 * MIB)
