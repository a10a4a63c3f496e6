"""JAX arrays. They are immutable, so a load fills NumPy arrays, or blanks on a GPU that nobody has seen."""

import weakref
from collections.abc import Callable
from math import prod
from typing import Any, ClassVar

import jax
import msgspec
import numpy as np

from tensorhold.buffers.cuda.buffer import CudaBuffer
from tensorhold.buffers.devices import Device
from tensorhold.frameworks import numpy_adapter
from tensorhold.frameworks.base import Adopted, Allocate, Distributed, Framework, Memory, no_shard
from tensorhold.model import dtypes
from tensorhold.model.boxes import Box, Shape
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.limits import KIB
from tensorhold.model.source import Buffer
from tensorhold.model.tensors import Shard, Shards, TensorSpec

_NUMPY = numpy_adapter.Adapter()
_KEY = "prng_key:"
"""Starts the trait of an array of PRNG keys, and the name of their algorithm ends it."""
_PACKED = ("int4", "uint4", "float4_e2m1fn")
"""A GPU may hold two of these in a byte."""
_BLANK_BYTES = 64 * KIB
"""A smaller array is not worth compiling a kernel that makes its blank."""

_blanks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _elements(array: Any) -> Any:
    if array.is_deleted():
        raise UnsupportedError("it has been deleted, or donated to a jitted function")
    if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        raise UnsupportedError("it is unreduced; reshard it first")
    return jax.random.key_data(array) if _is_key(array) else array


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    spans = [range(*part.indices(length)) for part, length in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _local_boxes(sharding: Any, shape: Shape) -> dict[Any, Box]:
    return {device: _box(at, shape) for device, at in sharding.addressable_devices_indices_map(shape).items()}


def _algorithm(traits: tuple[str, ...]) -> str | None:
    return next((trait.removeprefix(_KEY) for trait in traits if trait.startswith(_KEY)), None)


def _presented(array: Any, spec: TensorSpec) -> Any:
    algorithm = _algorithm(spec.traits)
    return jax.random.wrap_key_data(array, impl=algorithm) if algorithm else array


def _dtype(name: str) -> np.dtype[Any]:
    dtype = dtypes.to_numpy(name)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise UnsupportedError(f"JAX would narrow {name} unless jax_enable_x64 is set")
    return dtype


def _is_cuda(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version


def _is_flat_on_gpu(array: Any) -> bool:
    """Whether an array on one device lies there as the bytes that are stored."""
    (device,) = array.devices()
    if not (_is_cuda(device) and array.size and array.sharding.memory_kind == "device"):
        return False
    layout = array.format.layout
    plain = layout is None or (layout.major_to_minor == tuple(range(array.ndim)) and not layout.tiling)
    return plain and array.dtype.name not in _PACKED


def _ordinal(array: Any) -> int:
    (device,) = array.devices()
    return int(device.local_hardware_id)


def _nothing_pending() -> None:
    """JAX has no current stream. Each array is waited for when it is adopted."""


def _jax_device(device: Device | None) -> Any:
    if device is None:
        default = jax.config.jax_default_device
        return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    try:
        found = jax.local_devices(backend="gpu" if device.is_gpu else "cpu")
    except RuntimeError:  # there is no such backend
        found = []
    for each in found:
        if device.ordinal in (None, each.local_hardware_id or 0):
            return each
    raise UnsupportedError(f"JAX has no {'cuda' if device.is_gpu else 'cpu'}:{device.ordinal or 0} here")


def _blank(shape: Shape, dtype: np.dtype[Any], device: Any) -> Any:
    """Something to fill, from which `jax.device_put` then makes an array on the device."""
    if _is_cuda(device) and prod(shape) * dtype.itemsize >= _BLANK_BYTES:
        with jax.default_device(device):
            array = jax.numpy.zeros(shape, dtype)
        if array.devices() == {device} and _is_flat_on_gpu(array):  # a mesh in force may have spread it
            return _blanks.setdefault(id(array), array)
    return np.empty(shape, dtype)


class Adapter(Framework):
    name = "jax"
    tensor_type = jax.Array
    immutable_types = (jax.Array, jax.ShapeDtypeStruct)
    objects: ClassVar = {}

    def traits(self, tensor: Any) -> tuple[str, ...]:
        # Only the dtype is asked, because a ShapeDtypeStruct has no values.
        return (_KEY + tensor.dtype._impl.name,) if _is_key(tensor) else ()

    def adopt(self, tensor: Any) -> Adopted:
        array = _elements(tensor)
        if not (array.is_fully_replicated and array.sharding.addressable_devices):
            raise Distributed
        if _is_flat_on_gpu(local := array.addressable_data(0)):
            name = numpy_adapter.dtype_name(local.dtype)
            spec = TensorSpec(name, local.shape, framework="jax", traits=self.traits(tensor))
            address = local.block_until_ready().unsafe_buffer_pointer()
            ordinal = _ordinal(local)
            held = CudaBuffer(ordinal, address, _nothing_pending, local)
            return spec, held, Memory(address, spec, None, ordinal), None
        # On the CPU this is a view, and JAX does not reuse a donated buffer that has one.
        spec, buffer, memory, _ = _NUMPY.adopt(np.asarray(local))
        spec = spec.replace(framework="jax", traits=self.traits(tensor))
        address = memory.address if spec.nbytes else id(tensor)
        return spec, buffer, msgspec.structs.replace(memory, address=address, spec=spec), None

    def local_part(self, tensor: Any) -> Any:
        array = _elements(tensor)
        held = {_box(shard.index, array.shape): shard.data for shard in array.addressable_shards}
        if not held:
            return no_shard(jax.numpy.empty([0] * array.ndim, array.dtype), array.shape)
        return Shards(Shard(data, box.offset, array.shape) for box, data in held.items())

    def allocator(self, spec: TensorSpec, device: Device | None = None) -> Allocate:
        dtype, place = _dtype(spec.dtype), _jax_device(device)
        if not _is_cuda(place):
            return _NUMPY.allocator(spec.replace(traits=()))

        def allocate() -> tuple[Any, Buffer]:
            blank = _blank(spec.shape, dtype, place)
            return blank, (_NUMPY if isinstance(blank, np.ndarray) else self).adopt(blank)[1]

        return allocate

    def freeze(self, filled: Any, spec: TensorSpec, device: Device | None = None) -> Any:
        _blanks.pop(id(filled), None)
        return _presented(jax.device_put(filled, _jax_device(device) if device else None), spec)

    def is_writable(self, tensor: Any) -> bool:
        return id(tensor) in _blanks

    def stand_in(self, target: Any, stored: TensorSpec) -> tuple[Shards, Callable[[], Any]]:
        if (wanted := _algorithm(self.traits(target))) != (found := _algorithm(stored.traits)):
            kinds = [f"{name} keys" if name else "numbers" for name in (found, wanted)]
            raise UnsupportedError(f"{kinds[0]} are stored, but into= has {kinds[1]}")
        like = jax.ShapeDtypeStruct(target.shape, target.dtype)
        like = jax.eval_shape(jax.random.key_data, like) if wanted else like
        shape, dtype = like.shape, _dtype(like.dtype.name)
        # An array that was never placed must stay free to follow the others in a computation.
        sharding = target.sharding if getattr(target, "committed", True) else None
        boxes = {_jax_device(None): Box.whole(shape)} if sharding is None else _local_boxes(sharding, shape)
        in_device_memory = sharding is None or sharding.memory_kind in (None, "device")
        staged = {
            box: _blank(box.shape, dtype, device) if in_device_memory else np.empty(box.shape, dtype)
            for box, device in {box: device for device, box in boxes.items()}.items()
        }

        def make() -> Any:
            if sharding is None:
                return self.freeze(staged[Box.whole(shape)], stored)
            if any(isinstance(data, jax.Array) for data in staged.values()):
                placed = [jax.device_put(staged[box], device) for device, box in boxes.items()]
                return _presented(jax.make_array_from_single_device_arrays(shape, sharding, placed), stored)
            array = jax.make_array_from_callback(shape, sharding, lambda at: staged[_box(at, shape)], dtype)
            return _presented(array, stored)

        parts = [Shard(data, box.offset, shape) for box, data in staged.items()]
        return Shards(parts or [no_shard(np.empty([0] * len(shape), dtype), shape)]), make

    def open_node(self, value: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]]:
        met: list[object] = []

        def is_child(node: object) -> bool:
            met.append(node)
            return len(met) > 1

        found, structure = jax.tree_util.tree_flatten_with_path(value, is_child)
        fields = {jax.tree_util.keystr(path, simple=True): child for path, child in found}
        if len(fields) < len(found):
            raise UnsupportedError("two children of this pytree node have the same key")
        return fields, lambda new: structure.unflatten(new.values())
