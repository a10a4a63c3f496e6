"""CuPy arrays."""

import functools
from typing import Any, ClassVar

import cupy
import numpy as np

from tensorhold.buffers.boxed import BoxedBuffer
from tensorhold.buffers.cuda.buffer import CudaBuffer
from tensorhold.buffers.devices import Device, OnDevice, Producer
from tensorhold.buffers.host import EMPTY
from tensorhold.frameworks.base import SPEC_CACHE_SIZE, Adopted, Allocate, Framework, Memory
from tensorhold.frameworks.numpy_adapter import dtype_name
from tensorhold.model import dtypes
from tensorhold.model.boxes import Box, Shape
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.source import Buffer
from tensorhold.model.tensors import TensorSpec


@functools.lru_cache(SPEC_CACHE_SIZE)
def _spec(dtype: np.dtype[Any], shape: Shape) -> TensorSpec:
    if not dtype.isnative:
        raise UnsupportedError("it is big-endian, which a GPU cannot compute with; store .get() of it")
    return TensorSpec(dtype_name(dtype), shape, framework="cupy")


@functools.cache
def _producer(ordinal: int) -> Producer:
    def wait() -> None:
        with cupy.cuda.Device(ordinal):
            cupy.cuda.get_current_stream().synchronize()

    return wait


def _gpu_count() -> int:
    return int(cupy.cuda.runtime.getDeviceCount()) if cupy.cuda.is_available() else 0


class CopyingBuffer(BoxedBuffer, OnDevice):
    """An array that only CuPy can read, such as a strided one."""

    def __init__(self, array: Any) -> None:
        super().__init__(array.shape, array.itemsize)
        # CuPy has copying kernels for integers of every width, but not for every narrow float.
        self._array = array.view(dtypes.opaque(array.itemsize)) if array.itemsize <= 8 else array
        self.producer = _producer(array.device.id)

    def read_box(self, box: Box, into: memoryview) -> None:
        with self._array.device:
            self._array[box.index].get(out=np.ndarray(box.shape, self._array.dtype, into))

    def write_box(self, box: Box, data: memoryview) -> None:
        with self._array.device:
            self._array[box.index] = cupy.asarray(np.ndarray(box.shape, self._array.dtype, data))
        self.producer()


class Adapter(Framework):
    name = "cupy"
    tensor_type = cupy.ndarray
    objects: ClassVar = {}

    def adopt(self, tensor: Any) -> Adopted:
        spec = _spec(tensor.dtype, tensor.shape)
        if not spec.nbytes:
            return spec, EMPTY, Memory(id(tensor), spec), None
        address, ordinal, contiguous = tensor.data.ptr, tensor.device.id, tensor.flags.c_contiguous
        memory = Memory(address, spec, None if contiguous else tensor.strides, ordinal)
        if contiguous and not cupy.cuda.runtime.is_hip:
            return spec, CudaBuffer(ordinal, address, _producer(ordinal), tensor), memory, None
        return spec, CopyingBuffer(tensor), memory, None

    def reaches(self, device: Device | None) -> bool:
        return device.is_gpu if device else _gpu_count() > 0

    def allocator(self, spec: TensorSpec, device: Device | None = None) -> Allocate:
        device = device or Device(is_gpu=True)
        if not device.is_gpu:
            raise UnsupportedError("CuPy's arrays lie on a GPU")
        device.require_among(_gpu_count(), "CuPy")
        dtype, scope = dtypes.to_numpy(spec.dtype), cupy.cuda.Device(device.ordinal)

        def allocate() -> tuple[Any, Buffer]:
            with scope:
                array = cupy.empty(spec.shape, dtype)
            return array, self.adopt(array)[1]

        try:
            with scope:
                cupy.empty(0, dtype)
        except (TypeError, ValueError):
            raise UnsupportedError(f"this CuPy has no dtype {spec.dtype}") from None
        return allocate
