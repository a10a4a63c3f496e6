"""NumPy's .npy files."""

import io
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from tensorhold.formats.exports import Export, exportable, lone_tensor
from tensorhold.formats.inputs import Input, InputSource
from tensorhold.model import dtypes
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.source import Readable, Source
from tensorhold.model.tensors import BIG_ENDIAN, TensorSpec

_MAX_HEADER_BYTES = 10_000  # NumPy's own limit


class _SwappedBuffer:
    view = None

    def __init__(self, big_endian: Readable, dtype: np.dtype[Any]) -> None:
        self._big_endian = big_endian
        self._dtype = dtype

    def copy_out(self, offset: int, into: memoryview) -> None:
        self._big_endian.copy_out(offset, into)
        np.frombuffer(into, self._dtype).byteswap(inplace=True)


def read_header(data: Input) -> tuple[TensorSpec, bool]:
    """The array's description, and whether it is column-major."""
    head = io.BytesIO(start := bytes(data.peek(_MAX_HEADER_BYTES + 16)))
    try:
        major, _ = npy_format.read_magic(head)
        if int.from_bytes(start[8 : 10 if major == 1 else 12], "little") > _MAX_HEADER_BYTES:
            raise ValueError(f"the header is over {_MAX_HEADER_BYTES:,} bytes")
        parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, column_major, dtype = parse(head)
    except Exception as error:  # the header is Python syntax, which can fail in many ways
        raise InvalidDataError(f"the .npy header is malformed: {str(error)[:200]}") from None
    if dtype.hasobject:
        raise UnsupportedError("this .npy holds a pickle of Python objects; save an array of numbers")
    if dtype.name not in dtypes.WIDTHS:
        hint = "; NumPy saves bfloat16 and float8 without their type, so use safetensors" * (
            dtype.kind == "V"
        )
        raise UnsupportedError(f"the dtype {dtype.str} of this .npy cannot be stored{hint}")
    data.take(head.tell(), "the .npy header")
    spec = TensorSpec(dtype.name, tuple(map(int, shape)), traits=() if dtype.isnative else (BIG_ENDIAN,))
    return spec, column_major


def read_array(data: Input) -> tuple[TensorSpec, Readable]:
    spec, column_major = read_header(data)
    elements = data.column_major(spec) if column_major and spec.nbytes else data.elements(spec)
    return spec, _SwappedBuffer(elements, np.dtype(spec.dtype)) if BIG_ENDIAN in spec.traits else elements


def read(data: Input) -> Source:
    spec, buffer = read_array(data)
    return InputSource(data, 0, [spec], [buffer])


def holds(spec: TensorSpec) -> bool:
    return spec.dtype in dtypes.NUMPY_OWN


def encode_header(spec: TensorSpec) -> bytes:
    header = io.BytesIO()
    fields = {"descr": np.dtype(spec.dtype).str, "fortran_order": False, "shape": spec.shape}
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()


def export(source: Source, lossy: bool = False) -> Export:
    source, keyed = exportable(source, ".npy", holds, lossy)
    tensor = lone_tensor(keyed, source, ".npy", lossy)
    return Export(source, [encode_header(source.tensors[tensor]), tensor])
