"""NumPy arrays."""

import functools
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tensorhold.buffers.devices import Device
from tensorhold.buffers.host import EMPTY, HostBuffer, StridedBuffer, at_address
from tensorhold.frameworks.base import (
    SPEC_CACHE_SIZE,
    Adopted,
    Allocate,
    Framework,
    Memory,
    ObjectCodec,
)
from tensorhold.model import dtypes
from tensorhold.model.boxes import Shape
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.source import Buffer
from tensorhold.model.tensors import BIG_ENDIAN, TensorSpec


def dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.name not in dtypes.WIDTHS:
        raise UnsupportedError(f"the dtype {dtype} cannot be stored; convert to a numeric dtype or a list")
    return dtype.name


@functools.lru_cache(SPEC_CACHE_SIZE)
def _spec(kind: type, dtype: np.dtype[Any], shape: Shape) -> TensorSpec:
    if kind not in (np.ndarray, np.memmap):
        raise UnsupportedError(f"a {kind.__name__} is more than its elements; store numpy.asarray() of it")
    return TensorSpec(dtype_name(dtype), shape, traits=() if dtype.isnative else (BIG_ENDIAN,))


def _revive_dtype(state: tuple[str, str]) -> np.dtype[Any]:
    dtype = dtypes.to_numpy(dtypes.parse(state[0]))
    return dtype.newbyteorder(">") if state[1] == ">" else dtype


class Adapter(Framework):
    name = "numpy"
    tensor_type = np.ndarray
    objects: ClassVar = {
        "dtype": ObjectCodec(np.dtype, lambda dtype: (dtype_name(dtype), dtype.byteorder), _revive_dtype)
    }

    def adopt(self, tensor: NDArray[Any]) -> Adopted:
        spec = _spec(type(tensor), tensor.dtype, tensor.shape)  # type: ignore[arg-type]
        if not spec.nbytes:
            return spec, EMPTY, Memory(id(tensor), spec), None
        address = tensor.ctypes.data
        if tensor.flags.c_contiguous and not spec.traits:
            return spec, at_address(address, spec.nbytes, tensor), Memory(address, spec), None
        elements = tensor if spec.traits else tensor.view(dtypes.opaque(spec.width))
        return spec, StridedBuffer(elements), Memory(address, spec, tensor.strides), None

    def reaches(self, device: Device | None) -> bool:
        return not (device and device.is_gpu)

    def allocator(self, spec: TensorSpec, device: Device | None = None) -> Allocate:
        if not self.reaches(device):
            raise UnsupportedError("NumPy's arrays cannot lie on a GPU")
        dtype, shape, size = dtypes.to_numpy(spec.dtype), spec.shape, spec.nbytes
        if BIG_ENDIAN in spec.traits and dtype.isbuiltin == 1:
            dtype = dtype.newbyteorder(">")
        # Python's buffer protocol has no code for the dtypes of ml_dtypes.
        exportable = dtype.isbuiltin == 1 and dtype.isnative and size > 0

        def allocate() -> tuple[NDArray[Any], Buffer]:
            array = np.empty(shape, dtype)
            return array, HostBuffer(array.data.cast("B")) if exportable else self.adopt(array)[1]

        return allocate

    def is_writable(self, tensor: NDArray[Any]) -> bool:
        return tensor.flags.writeable
