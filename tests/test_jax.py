"""JAX arrays and pytrees, on four CPU devices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorhold
from tests.checks import assert_same, random_array

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


def sharding(*spec):
    return jax.NamedSharding(jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y")), jax.P(*spec))


def assert_same_trees(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(found))
    assert_same(*([np.asarray(leaf) for leaf in jax.tree.leaves(tree)] for tree in (found, expected)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8", "bool", "complex64"])
def test_arrays_come_back_bit_for_bit(round_trip, dtype):
    arrays = [random_array(dtype, shape) for shape in [(3, 5), (), (0, 2)]]
    assert_same_trees(round_trip([jnp.asarray(array) for array in arrays]), arrays)
    assert_same_trees(round_trip(arrays, framework="jax"), arrays)
    assert_same(round_trip([jnp.asarray(array) for array in arrays], framework="numpy"), arrays)


def test_64_bits_are_never_narrowed_silently(round_trip):
    state = {"wide": np.array([0.1])}
    with pytest.raises(tensorhold.UnsupportedError, match=r"'wide'.*jax_enable_x64"):
        round_trip(state, framework="jax")
    with pytest.raises(tensorhold.InvalidDataError, match=r"'wide'.*jax_enable_x64"):
        round_trip(state, into={"wide": jax.ShapeDtypeStruct((1,), "float64")})
    assert round_trip(state, framework="jax", dtype="float32")["wide"].dtype == "float32"
    with jax.enable_x64(True):
        assert_same_trees(round_trip(state, framework="jax"), state)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_stay_keys(round_trip, impl):
    def keys_of(seed):
        key = jax.random.key(seed, impl=impl)
        return [key, jax.device_put(jax.random.split(key, 4), sharding("x"))]

    saved, target = keys_of(1), keys_of(2)
    round_trip(saved, into=target)
    for loaded in (round_trip(saved), target):
        assert [key.dtype for key in loaded] == [key.dtype for key in saved]
        assert_same_trees(*(list(map(jax.random.key_data, keys)) for keys in (loaded, saved)))
    assert target[1].sharding.is_equivalent_to(saved[1].sharding, 1)
    with pytest.raises(tensorhold.InvalidDataError, match=f"{impl} keys are stored, but into= has numbers"):
        round_trip(saved[:1], into=[jax.random.key_data(saved[0])])


@pytest.mark.parametrize("saved", [("x", "y"), (None, "x"), (("x", "y"),), ()], ids=str)
@pytest.mark.parametrize("loaded", [("y", "x"), ("y",), ()], ids=str)
def test_any_sharding_loads_into_any_other(round_trip, saved, loaded):
    whole, wanted = random_array("bfloat16", (8, 6)), sharding(*loaded)
    target = [
        jnp.zeros((8, 6), "bfloat16", device=wanted),
        jax.ShapeDtypeStruct((8, 6), "bfloat16", sharding=wanted),
    ]
    round_trip([jax.device_put(whole, sharding(*saved))] * 2, into=target)
    assert_same_trees(target, [whole, whole])
    assert [array.sharding for array in target] == [wanted] * 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Training:
    step: int
    params: dict
    opt: tuple
    label: str = dataclasses.field(default="run", metadata={"static": True})


OPTIMIZER = optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 10)))


def start(seed):
    params = {"w": jax.device_put(jax.random.normal(jax.random.key(seed), (4, 4)), sharding("x", "y"))}
    return Training(0, params, OPTIMIZER.init(params))


def advance(state):
    gradients = jax.grad(lambda params: jnp.square(params["w"] - 1).sum())(state.params)
    updates, opt = OPTIMIZER.update(gradients, state.opt, state.params)
    return Training(state.step + 1, optax.apply_updates(state.params, updates), opt)


def test_optax_state_resumes_exactly(client, name):
    step = jax.jit(advance)
    unbroken, state = step(step(start(0))), {"train": start(1)}
    client.save({"train": unbroken}, name)
    assert "train/opt/1/0/mu/w" in [tensor.key for tensor in client.info(name).tensors]
    client.resume(name, into=state)
    assert_same_trees(state["train"], unbroken)
    assert state["train"].opt[1][0].mu["w"].sharding == sharding("x", "y")
    assert_same_trees(step(state["train"]), step(unbroken))


def test_one_tree_in_two_places_takes_both_values(round_trip):
    saved = {name: {"layer": {"w": jnp.full(2, value)}} for name, value in [("now", 1.0), ("average", 2.0)]}
    target = dict.fromkeys(saved, {"layer": {"w": jnp.zeros(2)}})  # noqa: RUF024
    round_trip(saved, into=target)
    assert_same_trees(target, saved)


def test_what_cannot_be_done_is_refused(round_trip):
    for target in (jnp.zeros(2), (jnp.zeros(2),)):
        with pytest.raises(tensorhold.InvalidDataError, match="put it in a dict or a list"):
            round_trip(target, into=target)
    target = [before := jnp.zeros(2), jnp.zeros(3)]
    with pytest.raises(tensorhold.InvalidDataError, match=r"'1': float32 \[2\] is stored"):
        round_trip([jnp.ones(2)] * 2, into=target)
    assert target[0] is before
    before.delete()
    with pytest.raises(tensorhold.UnsupportedError, match="'0': it has been deleted"):
        round_trip(target)
    with pytest.raises(tensorhold.UnsupportedError, match="Tracer is not plain data"):
        jax.jit(round_trip)(1.0)
