"""One tensor to and from Paddle's dense stream.

A small tensor costs less to copy than to describe, so each header is worked out once and remembered.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorhold import frameworks
from tensorhold.buffers.devices import OnDevice
from tensorhold.buffers.source import BufferSource
from tensorhold.formats import dense
from tensorhold.formats.exports import Export
from tensorhold.formats.inputs import Input, MemoryInput
from tensorhold.frameworks.base import SPEC_CACHE_SIZE, Adopted
from tensorhold.frameworks.live import adopter_for
from tensorhold.local.errors import UnfitError
from tensorhold.model import dtypes
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.source import Readable
from tensorhold.model.streams import scratch
from tensorhold.model.tensors import TensorSpec
from tensorhold.transfer.restore import LoadOptions, restore

_adopter_for: Callable[[type], Callable[[Any], Adopted] | None] = functools.lru_cache(256)(adopter_for)
_array_headers: dict[tuple[object, object], bytes] = {}
_decoders: dict[tuple[int, str | None], tuple[bytes, Callable[[bytes], Any]]] = {}
"""By the stream's size and the framework: the header last seen, and what makes its tensor."""


def _remember(cache: dict[Any, Any], key: object, value: object) -> None:
    if len(cache) >= SPEC_CACHE_SIZE:
        cache.clear()
    cache[key] = value


def _adopted(tensor: Any) -> tuple[TensorSpec, Readable, bytes]:
    adopt = _adopter_for(type(tensor))
    try:
        if adopt is None:
            raise UnsupportedError(f"a dense stream holds a tensor, not a {type(tensor).__name__}")
        spec, buffer, _, _ = adopt(tensor)
        return spec, buffer, _bare_header(spec) if spec.is_bare else dense.header_of(spec)
    except UnsupportedError as error:
        raise UnfitError(str(error)) from None


_bare_header = functools.lru_cache(SPEC_CACHE_SIZE)(dense.header_of)


def export(tensor: Any) -> Export:
    spec, buffer, header = _adopted(tensor)
    return Export(BufferSource(0, [spec], [buffer]), [header, 0])


def save_dense_tensor_to_memory(tensor: Any) -> bytes:
    """Paddle's stream for one tensor of any framework, a `DenseTensor` or `SelectedRows`."""
    if type(tensor) is np.ndarray and (header := _array_headers.get((tensor.dtype, tensor.shape))):
        return header + tensor.tobytes()
    spec, buffer, header = _adopted(tensor)
    if type(tensor) is np.ndarray and spec.nbytes <= BLOCK_BYTES and not spec.traits:
        _remember(_array_headers, (tensor.dtype, tensor.shape), header)
    if (elements := buffer.view) is None:
        if isinstance(buffer, OnDevice):
            buffer.producer()
        buffer.copy_out(0, elements := scratch(spec.nbytes))
    return header + elements


def decode(data: Input, framework: str | None) -> Any:
    """The tensor at the input's position. The input is then at its end."""
    return _restored(*dense.read_record(data), framework)


def _restored(spec: TensorSpec, buffer: Readable, framework: str | None) -> Any:
    return restore(
        BufferSource(0, [spec.replace(framework="paddle")], [buffer]), LoadOptions(framework=framework)
    )


def load_dense_tensor_from_memory(data: Any, *, framework: str | None = None) -> Any:
    """The tensor in the bytes of one stream: Paddle's if that is installed, or else NumPy's."""
    if type(data) is bytes and (known := _decoders.get((len(data), framework))) and data.startswith(known[0]):
        return known[1](data)
    try:
        memory = MemoryInput(data)
    except TypeError:
        raise UnfitError(f"a dense stream is contiguous bytes, not a {type(data).__name__}") from None
    spec, buffer = dense.read_record(memory)
    if not memory.at_end():
        raise InvalidDataError(
            f"the stream ends at byte {memory.position:,}, but more follow; "
            "read several in turn with load_dense_tensor and an io.BytesIO"
        )
    tensor = _restored(spec, buffer, framework)
    if type(data) is bytes and spec.is_bare and spec.nbytes and len(data) <= BLOCK_BYTES:
        start = len(data) - spec.nbytes
        _remember(_decoders, (len(data), framework), (data[:start], _decoder(spec, start, type(tensor))))
    return tensor


def _decoder(spec: TensorSpec, start: int, kind: type) -> Callable[[bytes], Any]:
    if kind is np.ndarray:
        shape, dtype = spec.shape, dtypes.to_numpy(spec.dtype)
        return lambda data: np.ndarray(shape, dtype, data, start).copy()
    framework = frameworks.of_tensor(kind)
    assert framework is not None
    if framework.name in ("torch", "cupy"):  # its allocator holds the default device, which may change
        return lambda data: decode(MemoryInput(data), framework.name)
    allocate = framework.allocator(spec)

    def make(data: bytes) -> Any:
        tensor, buffer = allocate()
        if isinstance(buffer, OnDevice):
            buffer.producer()
        buffer.copy_in(0, memoryview(data)[start:])
        return tensor

    return make
