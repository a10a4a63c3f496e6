"""PaddlePaddle tensors."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import paddle

from tensorhold.buffers.boxed import BoxedBuffer
from tensorhold.buffers.cuda.buffer import CudaBuffer
from tensorhold.buffers.devices import Device, OnDevice, Producer
from tensorhold.buffers.host import EMPTY, at_address, fresh_at_address
from tensorhold.formats import dense
from tensorhold.frameworks import paddle_shards
from tensorhold.frameworks.base import (
    SPEC_CACHE_SIZE,
    Adopted,
    Allocate,
    Distributed,
    Framework,
    Memory,
    ObjectCodec,
    in_bytes,
    strided_buffer,
)
from tensorhold.frameworks.paddle_objects import PaddleModel, PaddleOptimizer, innermost
from tensorhold.frameworks.stateful import Optimizer, Stateful
from tensorhold.model import lod as lods
from tensorhold.model.boxes import Box, Shape
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.source import Buffer
from tensorhold.model.tensors import REQUIRES_GRAD, DenseTensor, SelectedRows, TensorSpec

_core = paddle.base.core
_Size = getattr(paddle, "Size", list)  # older releases give shapes as lists
_UNSIGNED = ("uint16", "uint32", "uint64")
"""`paddle.empty` refuses these, or makes bfloat16. Only DLPack brings them in."""


@functools.lru_cache(SPEC_CACHE_SIZE)
def _spec(dtype: Any, shape: Shape, stop_gradient: bool) -> TensorSpec:
    traits = () if stop_gradient else (REQUIRES_GRAD,)
    return TensorSpec(_dtype_name(dtype), shape, framework="paddle", traits=traits)


def _dtype_name(dtype: Any) -> str:
    name: str = dtype.name.lower()
    # Without the PIR API, dtypes are named as in the dense format's descriptor.
    return name.replace("fp8", "float8").replace("fp", "float").replace("bf16", "bfloat16")


def _dtype(name: str) -> Any:
    if name not in dense.TYPE_NUMBERS:
        raise UnsupportedError(f"Paddle has no dtype {name}")
    return getattr(paddle, name)


def _revive_generator(state: list[Any]) -> Any:
    generator = _core.GeneratorState.__new__(_core.GeneratorState)
    generator.__setstate__((*state[:-1], list(state[-1])))
    return generator


def _memory(tensor: paddle.Tensor, spec: TensorSpec, device: str | None = None) -> Memory:
    return Memory(
        tensor.data_ptr(), spec, None if tensor.is_contiguous() else in_bytes(tensor.strides, spec), device
    )


def _host_buffer(tensor: paddle.Tensor, memory: Memory) -> Buffer:
    owner = tensor.detach()  # another thread may point the tensor itself at other memory
    return (
        at_address(memory.address, memory.spec.nbytes, owner)
        if memory.strides is None
        else strided_buffer(memory, owner)
    )


@functools.cache
def _producer(place: str) -> Producer:
    name = place.removeprefix("Place(").removesuffix(")")
    return lambda: paddle.device.current_stream(name).synchronize()


def _on_device(tensor: paddle.Tensor, spec: TensorSpec) -> tuple[Buffer, Memory]:
    place = tensor.place
    memory, producer = _memory(tensor, spec, str(place)), _producer(str(place))
    if place.is_gpu_place() and memory.strides is None and not paddle.is_compiled_with_rocm():
        return CudaBuffer(place.gpu_device_id(), memory.address, producer, tensor.detach()), memory
    return CopyingBuffer(tensor, spec, producer), memory


def _empty(spec: TensorSpec, shape: Shape, place: Any) -> paddle.Tensor:
    if spec.dtype in _UNSIGNED:
        tensor = paddle.from_dlpack(np.empty(shape, spec.dtype))
        return tensor if isinstance(place, paddle.CPUPlace) else tensor._copy_to(place, True)
    # `paddle.empty` calls this too, after checks of its arguments that cost more.
    return paddle._C_ops.empty(shape, getattr(paddle, spec.dtype), place)


def _place(device: Device) -> Any:
    if not device.is_gpu:
        return paddle.CPUPlace()
    device.require_among(paddle.device.cuda.device_count(), "Paddle")
    if device.ordinal is not None:
        return paddle.CUDAPlace(device.ordinal)
    current = paddle.get_device()
    return paddle.CUDAPlace(int(current.removeprefix("gpu:")) if current.startswith("gpu:") else 0)


class CopyingBuffer(BoxedBuffer, OnDevice):
    """A tensor that only Paddle can read: one that is strided on a GPU, or on a device without CUDA."""

    def __init__(self, tensor: paddle.Tensor, spec: TensorSpec, producer: Producer) -> None:
        super().__init__(spec.shape, spec.width)
        self._tensor, self._spec = tensor.detach(), spec
        self.producer = producer

    def read_box(self, box: Box, into: memoryview) -> None:
        part = self._tensor[box.index].contiguous()._copy_to(paddle.CPUPlace(), True)
        at_address(part.data_ptr(), len(into), part).copy_out(0, into)

    def write_box(self, box: Box, data: memoryview) -> None:
        part = _empty(self._spec, box.shape, paddle.CPUPlace())
        at_address(part.data_ptr(), len(data), part).copy_in(0, data)
        self._tensor[box.index] = part._copy_to(self._tensor.place, True)
        self.producer()


class Adapter(Framework):
    name = "paddle"
    tensor_type = paddle.Tensor
    holder_types = (_core.DenseTensor, _core.SelectedRows)
    objects: ClassVar = {
        "GeneratorState": ObjectCodec(
            _core.GeneratorState,
            lambda generator: [*(state := generator.__getstate__())[:-1], bytes(state[-1])],
            _revive_generator,
        ),
        "dtype": ObjectCodec(type(paddle.float32), _dtype_name, _dtype),
        "Size": ObjectCodec(_Size, list, _Size),
    }

    def unwrap(self, value: Any) -> Any:
        if isinstance(value, _core.SelectedRows):
            return SelectedRows(self.unwrap(value.get_tensor()), value.rows(), value.height())
        if not value._is_initialized():
            raise UnsupportedError("it has no memory yet; initialize it first")
        tensor = paddle.Tensor(value, value._place())
        return DenseTensor(tensor, value.lod()) if value.lod() else tensor

    def adopt(self, tensor: paddle.Tensor) -> Adopted:
        if not tensor.is_dense():
            if tensor.is_dist():
                raise Distributed
            raise UnsupportedError("it is not a dense tensor; store .to_dense() instead")
        spec = _spec(tensor.dtype, tuple(tensor.shape), tensor.stop_gradient)
        if lod := tensor.get_tensor().lod():
            spec = spec.replace(lod=lods.freeze(lod))
        if not spec.nbytes:
            return spec, EMPTY, Memory(id(tensor), spec), tensor.name
        if not tensor._is_initialized():
            raise UnsupportedError("it has no memory yet; initialize it first")
        if (place := tensor.place).is_cpu_place() or place.is_cuda_pinned_place():
            return spec, _host_buffer(tensor, memory := _memory(tensor, spec)), memory, tensor.name
        return spec, *_on_device(tensor, spec), tensor.name

    def local_part(self, tensor: paddle.Tensor) -> Any:
        return paddle_shards.local_part(tensor)

    def view(self, value: Any) -> Stateful | Optimizer | None:
        if isinstance(value, paddle.nn.Layer):
            return PaddleModel(value)
        # One with a state dict of its own, as LBFGS has, keeps its state elsewhere.
        has_accumulators = type(innermost(value)).state_dict is paddle.optimizer.Optimizer.state_dict
        return PaddleOptimizer(value) if has_accumulators else None

    def allocator(self, spec: TensorSpec, device: Device | None = None) -> Allocate:
        _dtype(spec.dtype)
        shape, place = spec.shape, _place(device) if device else None
        if len(shape) > dense.MAX_RANK:
            raise UnsupportedError(f"Paddle has no tensors of {len(shape)} dimensions")
        if not paddle.in_dynamic_mode():
            raise UnsupportedError("Paddle is in static mode; call paddle.disable_static()")

        def allocate() -> tuple[paddle.Tensor, Buffer]:
            tensor = _empty(spec, shape, place or paddle.framework._current_expected_place_())
            if spec.nbytes and tensor.place.is_cpu_place():
                return tensor, fresh_at_address(tensor.data_ptr(), spec.nbytes, tensor)
            return tensor, self.adopt(tensor)[1]

        return allocate

    def present(self, tensor: paddle.Tensor, spec: TensorSpec, name: str | None) -> paddle.Tensor:
        tensor.stop_gradient = REQUIRES_GRAD not in spec.traits
        if name is not None:
            tensor.name = name
        return tensor

    def written(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            if tensor._is_initialized():
                tensor._bump_inplace_version()
