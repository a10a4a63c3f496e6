"""Box arithmetic and the buffers on top of it, against NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorhold.buffers.host import HostBuffer, StridedBuffer
from tensorhold.buffers.sinks import CropSink
from tensorhold.model.boxes import Box, cover, run_start, runs, split, tiles
from tensorhold.model.checksums import BlockHasher, digest

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def boxes_in(data, shape):
    spans = [sorted(data.draw(st.sets(st.integers(0, n), min_size=2, max_size=2))) for n in shape]
    return Box(tuple(start for start, _ in spans), tuple(stop - start for start, stop in spans))


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def elements(array, boxes):
    return [number for box in boxes for number in array[box.index].ravel().tolist()]


@given(shapes, st.data())
def test_runs_spell_out_a_box(shape, data):
    box = boxes_in(data, shape)
    found = list(runs(box, shape))
    expected = elements(numbered(shape), [box])
    assert [start + step for start, length in found for step in range(length)] == expected
    assert run_start(box, shape) == (expected[0] if len(found) == 1 else None)


@given(shapes, st.integers(1, 30), st.data())
def test_split_keeps_the_order_and_the_bound(shape, most, data):
    box = boxes_in(data, shape)
    parts = list(split(box, most))
    assert max(part.size for part in parts) <= most
    assert elements(numbered(shape), parts) == elements(numbered(shape), [box])


@given(shapes, st.data())
def test_cover_gives_a_range_in_few_boxes(shape, data):
    array = numbered(shape)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, array.size)] * 2)))
    parts = list(cover(shape, start, stop))
    assert elements(array, parts) == list(range(start, stop))
    assert len(parts) <= max(2 * len(shape) - 1, 1)


@given(shapes, st.integers(1, 8), st.data())
def test_tiles_sees_gaps_and_overlaps(shape, most, data):
    parts = list(split(Box.whole(shape), most))
    assert tiles(parts, shape)
    parts[data.draw(st.integers(0, len(parts) - 1))] = boxes_in(data, shape)
    array = numbered(shape)
    assert tiles(parts, shape) == (sorted(elements(array, parts)) == list(range(array.size)))


@given(shapes, st.booleans(), st.integers(1, 9), st.data())
def test_cropping_delivers_the_overlap(shape, strided, step, data):
    array, given_box, wanted = numbered(shape), boxes_in(data, shape), boxes_in(data, shape)
    target = np.full(wanted.shape, -1, order="F" if strided else "C")
    buffer = StridedBuffer(target) if strided else HostBuffer(target.data.cast("B"))
    sink, source = CropSink(buffer, given_box, wanted, 8), array[given_box.index].tobytes()
    for offset in range(0, len(source), 8 * step):
        sink.copy_in(offset, memoryview(source)[offset : offset + 8 * step])
    expected = np.full(shape, -1)
    expected[given_box.index] = array[given_box.index]
    assert np.array_equal(target, expected[wanted.index])


@given(st.lists(st.integers(0, 3 << 20), max_size=6))
def test_block_checksums_do_not_depend_on_the_chunks(cuts):
    data = memoryview(np.random.default_rng(0).bytes(3 << 20))
    hasher = BlockHasher(np.array([64, 256, 1024]), np.array([100, 1, (3 << 20) - 1024]))
    bounds = [0, *sorted(cuts), len(data)]
    for at in range(len(bounds) - 1):
        hasher.feed(data[bounds[at] : bounds[at + 1]])
    blocks = [data[64:164], data[256:257], *(data[at : at + 2**20] for at in range(1024, 3 << 20, 2**20))]
    assert hasher.digests == b"".join(map(digest, blocks))
