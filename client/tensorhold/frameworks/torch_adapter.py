"""PyTorch tensors."""

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from tensorhold.buffers.boxed import BoxedBuffer
from tensorhold.buffers.cuda.buffer import CudaBuffer
from tensorhold.buffers.devices import Device, OnDevice, Producer
from tensorhold.buffers.host import EMPTY, at_address, fresh_at_address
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
from tensorhold.frameworks.stateful import Optimizer, Stateful
from tensorhold.frameworks.torch_objects import TorchModel, TorchOptimizer
from tensorhold.model import dtypes
from tensorhold.model.boxes import Box
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.source import Buffer
from tensorhold.model.tensors import PARAMETER, REQUIRES_GRAD, TensorSpec

# Each look at a tensor costs, so a plain one gets as few as possible.
_KIND = operator.attrgetter("__class__", "dtype", "shape", "requires_grad")
_MAX_OFFSET = 1 << 44
"""The address of a tensor without memory is its offset, which is less than this."""


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"this PyTorch has no dtype {name}")
    return dtype


@functools.lru_cache(SPEC_CACHE_SIZE)
def _spec(kind: type, dtype: torch.dtype, shape: torch.Size, requires_grad: bool) -> TensorSpec:
    if kind not in (torch.Tensor, torch.nn.Parameter):
        if (module := sys.modules.get("torch.distributed.tensor")) and issubclass(kind, module.DTensor):
            raise Distributed
        raise UnsupportedError(
            f"a {kind.__name__} is more than its elements; store a plain tensor, such as "
            ".as_subclass(torch.Tensor)"
        )
    name = _dtype_name(dtype)
    if name not in dtypes.WIDTHS or name in ("int4", "uint4"):  # torch's are placeholders without a layout
        way_out = ".dequantize() or .int_repr()" if name.startswith("q") else ".view(torch.uint8)"
        raise UnsupportedError(f"the dtype {dtype} cannot be stored; store {way_out} of it")
    traits = (REQUIRES_GRAD,) * requires_grad + (PARAMETER,) * (kind is torch.nn.Parameter)
    return TensorSpec(name, tuple(shape), framework="torch", traits=traits)


def _not_dense(tensor: torch.Tensor) -> str:
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return "it has no memory yet; run its lazy module once"
    way_out = ".unbind()" if tensor.is_nested else ".to_dense(), or its indices and values,"
    return f"it is not a dense tensor; store {way_out} instead"


@functools.cache
def _producer(device: torch.device) -> Producer:
    if device.type == "cuda":
        return lambda: torch.cuda.current_stream(device).synchronize()
    return lambda: torch.accelerator.synchronize(device)


def _on_device(tensor: torch.Tensor, spec: TensorSpec, address: int) -> tuple[Buffer, Memory]:
    device, lazy = tensor.device, (tensor.is_conj(), tensor.is_neg())
    strides = None if tensor.is_contiguous() else in_bytes(tensor.stride(), spec)
    memory = Memory(address, spec, strides, (device, *lazy))
    # A build for ROCm calls its devices "cuda" too.
    if device.type == "cuda" and strides is None and not any(lazy) and not torch.version.hip:
        return CudaBuffer(device.index, address, _producer(device), tensor.untyped_storage()), memory
    return (CopyingBuffer if tensor.is_cpu else DeviceCopyingBuffer)(tensor), memory


def _torch_device(device: Device | None) -> torch.device:
    if device and device.is_gpu:
        device.require_among(torch.cuda.device_count(), "PyTorch")
        return torch.device("cuda", device.ordinal)
    default = torch.get_default_device()
    # A meta tensor would drop the values.
    return torch.device("cpu") if device or default.type == "meta" else default


class CopyingBuffer(BoxedBuffer):
    """A tensor that only torch can read, such as a lazily conjugated or negated view."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tuple(tensor.shape), tensor.element_size())
        self._tensor = tensor.detach()

    def _over(self, memory: memoryview, box: Box) -> torch.Tensor:
        return torch.frombuffer(memory, dtype=self._tensor.dtype).view(box.shape)

    def read_box(self, box: Box, into: memoryview) -> None:
        self._over(into, box).copy_(self._tensor[box.index])

    def write_box(self, box: Box, data: memoryview) -> None:
        # torch warns of read-only memory, and this mode may also write to inference tensors.
        with torch.inference_mode():
            writable = memoryview(bytearray(data)) if data.readonly else data
            self._tensor[box.index].copy_(self._over(writable, box))


class DeviceCopyingBuffer(CopyingBuffer, OnDevice):
    """One that is strided on a GPU, or on a device without CUDA."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.producer = _producer(tensor.device)

    def write_box(self, box: Box, data: memoryview) -> None:
        super().write_box(box, data)
        self.producer()  # a kernel spreads the elements, on this thread's stream


class Adapter(Framework):
    name = "torch"
    tensor_type = torch.Tensor
    objects: ClassVar = {
        "Size": ObjectCodec(torch.Size, list, torch.Size),
        "dtype": ObjectCodec(torch.dtype, _dtype_name, _dtype),
        "device": ObjectCodec(torch.device, str, torch.device),
    }

    def adopt(self, tensor: torch.Tensor) -> Adopted:
        try:
            spec = _spec(*_KIND(tensor))
            address = tensor.data_ptr()
        except RuntimeError:
            raise UnsupportedError(_not_dense(tensor)) from None
        if address < _MAX_OFFSET:
            if tensor.is_meta:
                raise UnsupportedError(
                    "it is a meta tensor, which has no memory; call to_empty() on its module"
                )
            if spec.nbytes and address <= tensor.storage_offset() * spec.width:
                raise UnsupportedError("its storage has been freed; gather the parameter first")
        if not spec.nbytes:
            return spec, EMPTY, Memory(id(tensor), spec), None
        if not tensor.is_cpu or tensor.is_neg() or tensor.is_conj():
            return spec, *_on_device(tensor, spec, address), None
        # The storage is held, and not the tensor, which another thread may point at other memory.
        if tensor.is_contiguous():
            return (
                spec,
                at_address(address, spec.nbytes, tensor.untyped_storage()),
                Memory(address, spec),
                None,
            )
        memory = Memory(address, spec, in_bytes(tensor.stride(), spec))
        return spec, strided_buffer(memory, tensor.untyped_storage()), memory, None

    def local_part(self, tensor: torch.Tensor) -> Any:
        from tensorhold.frameworks import torch_shards  # DTensor is slow to import, and not in every build

        return torch_shards.local_part(tensor)

    def view(self, value: Any) -> Stateful | Optimizer | None:
        if isinstance(value, torch.optim.Optimizer):
            return TorchOptimizer(value)
        return TorchModel(value) if isinstance(value, torch.nn.Module) else None

    def allocator(self, spec: TensorSpec, device: Device | None = None) -> Allocate:
        dtype, size, place = _dtype(spec.dtype), spec.nbytes, _torch_device(device)
        make = functools.partial(torch.empty, *spec.shape or [()], dtype=dtype, device=place)

        def allocate_on_host() -> tuple[torch.Tensor, Buffer]:
            tensor = make()
            return tensor, fresh_at_address(tensor.data_ptr(), size, tensor)

        def allocate_anywhere() -> tuple[torch.Tensor, Buffer]:
            tensor = make()
            return tensor, self.adopt(tensor)[1]

        return allocate_on_host if place.type == "cpu" and size else allocate_anywhere

    def present(self, tensor: torch.Tensor, spec: TensorSpec, name: str | None) -> torch.Tensor:
        if PARAMETER in spec.traits:
            return torch.nn.Parameter(tensor, REQUIRES_GRAD in spec.traits)
        if REQUIRES_GRAD in spec.traits and (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.requires_grad_()
        return tensor

    def written(self, tensors: Sequence[Any]) -> None:
        # Autograd then refuses a backward pass through the old values, as after any in-place change.
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
