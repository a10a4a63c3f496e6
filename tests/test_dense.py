"""The dense-tensor codec, with Paddle itself as the oracle."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorhold import InvalidDataError, UnsupportedError
from tensorhold.formats import dense
from tensorhold.formats.inputs import MemoryInput, StreamInput
from tensorhold.model.streams import ChunkReader
from tests.checks import PADDLE_DTYPES, core, dense_bytes, random_array, to_paddle

SHAPES = [(), (0,), (4, 0), (1,), (2, 3), (129, 2), (1, 2, 1, 2, 1, 2, 1, 2, 1), (20000,)]
LODS = [((0, 2, 5),), ((0, 0, 5, 5),), ((0, 2, 3), (0, 2, 4, 5)), ((0, 1), (0, 2), (0, 1, 5))]


def source_of(data, known_length=True):
    chunks = (data[at : at + 1] for at in range(len(data)))
    return dense.read(MemoryInput(data) if known_length else StreamInput(ChunkReader(chunks), None, None))


def decode(data, known_length=True):
    source = source_of(data, known_length)
    return source.tensors[0], b"".join(map(bytes, source.chunks(0)))


def with_descriptor(descriptor, elements=b""):
    return bytes(16) + struct.pack("<i", len(descriptor)) + descriptor + elements


@pytest.mark.paddle
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", PADDLE_DTYPES)
def test_bytes_are_paddles(dtype, shape):
    array = random_array(dtype, shape)
    tensor = to_paddle(array)
    written = core.save_dense_tensor_to_memory(tensor.get_tensor())
    assert dense_bytes(array) == written
    spec, elements = decode(written)
    assert (spec.dtype, spec.shape, spec.lod, elements) == (dtype, shape, None, array.tobytes())


def test_all_seventeen_dtypes_are_covered():
    assert len(PADDLE_DTYPES) == 17


@pytest.mark.paddle
@pytest.mark.parametrize("lod", LODS, ids=str)
def test_lod_is_paddles(lod):
    array = random_array("float32", (5, 2))
    tensor = to_paddle(array)
    tensor.get_tensor().set_lod([list(level) for level in lod])
    written = core.save_dense_tensor_to_memory(tensor.get_tensor())
    assert dense_bytes(array, lod) == written
    assert decode(written)[0].lod == lod


@pytest.mark.paddle
@pytest.mark.parametrize("position", range(64))
def test_paddle_reads_an_aligned_header(position):
    array = random_array("int32", (2, 3))
    header = dense.encode_header("int32", (2, 3), align_from=position)
    assert (position + len(header)) % 64 == 0
    tensor = core.DenseTensor()
    core.load_dense_tensor_from_memory(tensor, header + array.tobytes())
    assert np.array_equal(np.array(tensor), array)
    assert decode(header + array.tobytes())[0].shape == (2, 3)


def test_packed_dimensions_and_unknown_fields_are_read():
    unknown = b"\x18\x96\x01" + b"\x21" + bytes(8) + b"\x2d" + bytes(4) + b"\x32\x02hi"
    spec, elements = decode(with_descriptor(b"\x12\x02\x02\x03" + unknown + b"\x08\x14", b"abcdef"))
    assert (spec.dtype, spec.shape, elements) == ("uint8", (2, 3), b"abcdef")


def test_a_stream_may_arrive_a_byte_at_a_time():
    data = dense_bytes(random_array("float16", (5, 2)), LODS[2])
    assert b"".join(dense.export(source_of(data, known_length=False)).chunks()) == data


@pytest.mark.parametrize("known_length", [True, False])
def test_every_cut_and_any_trailing_byte_is_refused(known_length):
    data = dense_bytes(random_array("float32", (5, 2)), LODS[2])
    for damaged in [*(data[:length] for length in range(len(data))), data + b"\0"]:
        with pytest.raises(InvalidDataError):
            decode(damaged, known_length)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\x01" + bytes(30), "does not start like one"),
        (struct.pack("<IQ", 0, 2**60), "does not start like one"),
        (struct.pack("<IQQ", 0, 1, 2**60), "too many LoD offsets"),
        (struct.pack("<IQQ", 0, 1, 12), "whole number of offsets"),
        (bytes(12) + struct.pack("<Ii", 1, 4), "inner version"),
        (bytes(16) + struct.pack("<i", -1), "descriptor claims"),
        (with_descriptor(b"\x10\x01"), "no dtype"),
        (with_descriptor(b"\x08\x13"), "19 is not the number of a dtype"),
        (with_descriptor(b"\x08\x05\x10" + b"\xff" * 9 + b"\x01"), "negative dimension"),
        (with_descriptor(b"\x08\x05" + b"\x10\x01" * 10), "10 dimensions"),
        (with_descriptor(b"\x08\x05\x10\x80"), "broken number"),
        (with_descriptor(b"\x08\x05\x12\x09\x01"), "cut off"),
        (
            dense.encode_header("float32", (2**40,)),
            "4,398,046,511,104 bytes, but the data is cut off after 0",
        ),
        (dense.encode_header("float32", (2**62, 2**62)), "too many bytes"),
        (dense.encode_header("uint8", (2,), ((0, 3),)) + b"ab", "ends at 3, but the tensor has 2 rows"),
        (dense.encode_header("uint8", (2,), ((0, 3, 2),)) + b"ab", "decrease"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_streams_are_refused_with_the_cause(data, cause):
    with pytest.raises(InvalidDataError, match=cause):
        decode(data)


@given(st.integers(0, 80), st.binary(min_size=1, max_size=4))
def test_damage_gives_a_tensor_or_our_error(position, damage):
    data = dense_bytes(random_array("int16", (5, 2)), LODS[0])
    damaged = data[:position] + damage + data[position + len(damage) :]
    try:
        spec, elements = decode(damaged)
    except InvalidDataError:
        return
    assert len(elements) == spec.nbytes
    assert elements in damaged


def test_what_paddle_lacks_is_not_written():
    with pytest.raises(UnsupportedError, match="float8_e4m3fnuz"):
        dense.encode_header("float8_e4m3fnuz", (1,))
