import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dpar.kernels.table import DTYPES, SegmentTable


@given(
    tensors=st.lists(st.tuples(st.integers(0, 60), st.sampled_from(DTYPES)), max_size=8),
    chunk_elements=st.integers(1, 40),
    alignment=st.integers(1, 9),
)
def test_chunks_match_a_walk_over_every_element(tensors, chunk_elements, alignment):
    position, offsets, chunks = 0, [], []
    for tensor, (count, dtype) in enumerate(tensors):
        offsets.append(position)
        for element in range(count):
            if element == 0 or position % chunk_elements == 0:
                chunks.append([position, element, tensor, 0, DTYPES.index(dtype), 0])
            chunks[-1][3] += 1
            position += 1
        while position % alignment:
            position += 1

    counts, dtypes = [count for count, _ in tensors], [dtype for _, dtype in tensors]
    table = SegmentTable(counts, dtypes, chunk_elements=chunk_elements, alignment=alignment)

    assert table.offsets.tolist() == offsets
    assert table.flat_elements == position
    assert [list(chunk) for chunk in table.chunks.tolist()] == chunks


def test_offsets_do_not_wrap_at_32_bits():
    table = SegmentTable([2**32 + 5, 3], DTYPES[:2], chunk_elements=2**30, alignment=8)

    assert table.flat_elements == 2**32 + 16
    assert table.chunks["count"].sum(dtype=np.int64) == 2**32 + 8
    assert table.chunks[-2:].tolist() == [(2**32, 2**32, 0, 5, 0, 0), (2**32 + 8, 0, 1, 3, 1, 0)]
