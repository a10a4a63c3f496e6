"""JAX arrays. They are immutable, so their bytes come and go through NumPy."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import msgspec
import numpy as np

from tensorhold.frameworks import numpy_adapter
from tensorhold.frameworks.base import Adopted, Allocate, Distributed, Framework, no_shard
from tensorhold.model import dtypes
from tensorhold.model.boxes import Box, Shape
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.tensors import Shard, Shards, TensorSpec

_NUMPY = numpy_adapter.Adapter()
_KEY = "prng_key:"
"""Starts the trait of an array of PRNG keys, and the name of their algorithm ends it."""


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
        # On the CPU this is a view, and JAX does not reuse a donated buffer that has one.
        spec, buffer, memory, _ = _NUMPY.adopt(np.asarray(array.addressable_data(0)))
        spec = spec.replace(framework="jax", traits=self.traits(tensor))
        address = memory.address if spec.nbytes else id(tensor)
        return spec, buffer, msgspec.structs.replace(memory, address=address, spec=spec), None

    def local_part(self, tensor: Any) -> Any:
        array = _elements(tensor)
        held = {_box(shard.index, array.shape): shard.data for shard in array.addressable_shards}
        if not held:
            return no_shard(jax.numpy.empty([0] * array.ndim, array.dtype), array.shape)
        return Shards(Shard(data, box.offset, array.shape) for box, data in held.items())

    def allocator(self, spec: TensorSpec) -> Allocate:
        _dtype(spec.dtype)
        return _NUMPY.allocator(spec.replace(traits=()))

    def freeze(self, filled: Any, spec: TensorSpec) -> Any:
        return _presented(jax.device_put(filled), spec)

    def stand_in(self, target: Any, stored: TensorSpec) -> tuple[Shards, Callable[[], Any]]:
        if (wanted := _algorithm(self.traits(target))) != (found := _algorithm(stored.traits)):
            kinds = [f"{name} keys" if name else "numbers" for name in (found, wanted)]
            raise UnsupportedError(f"{kinds[0]} are stored, but into= has {kinds[1]}")
        like = jax.ShapeDtypeStruct(target.shape, target.dtype)
        like = jax.eval_shape(jax.random.key_data, like) if wanted else like
        shape, dtype = like.shape, _dtype(like.dtype.name)
        # An array that was never placed must stay free to follow the others in a computation.
        sharding = target.sharding if getattr(target, "committed", True) else None
        boxes = [Box.whole(shape)]
        if sharding is not None:
            boxes = [_box(index, shape) for index in sharding.addressable_devices_indices_map(shape).values()]
        staged = {box: np.empty(box.shape, dtype) for box in dict.fromkeys(boxes)}

        def make() -> Any:
            if sharding is None:
                return self.freeze(staged[boxes[0]], stored)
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
