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


@st.composite
def tables_in_parts(draw):
    """Each tensor is cut into one span for each rank, and many of those are empty."""
    counts, ranks = draw(st.lists(st.integers(0, 50), max_size=5)), draw(st.integers(1, 4))
    parts = [[] for _ in range(ranks)]
    for tensor, count in enumerate(counts):
        cuts = draw(st.lists(st.integers(0, count), min_size=ranks - 1, max_size=ranks - 1))
        edges = [0, *sorted(cuts), count]
        for part, start, stop in zip(parts, edges, edges[1:], strict=False):
            part.append((tensor, start, stop - start))
    options = {name: draw(st.integers(1, 9)) for name in ("chunk_elements", "chunks_a_window")}
    alignment = draw(st.sampled_from([1, 4]))
    dtypes = [DTYPES[2]] * len(counts)
    return SegmentTable(counts, dtypes, alignment=alignment, parts=parts, **options), parts


def elements_in(table, window):
    """The tensor and element at each place in the window."""
    places = [None] * len(table.window(window))
    for at, first, tensor, count, *_ in table.chunks[table.chunks_in(window)].tolist():
        at -= table.window(window).start
        assert at >= 0 and places[at : at + count] == [None] * count
        places[at : at + count] = [(tensor, first + each) for each in range(count)]
    return places


@given(tables_in_parts())
def test_each_window_holds_the_next_elements_of_every_part_in_rank_order(case):
    table, parts = case
    found = [[] for _ in parts]
    for window in range(table.windows):
        own = [elements_in(table.part(rank), window) for rank in range(len(parts))]
        assert len(set(map(len, own))) == 1
        assert elements_in(table, window) == [place for each in own for place in each]
        for rank, places in enumerate(own):
            found[rank] += filter(None, places)

    assert found == [
        [(tensor, start + each) for tensor, start, count in part for each in range(count)]
        for part in parts
    ]
