"""Bit-for-bit comparison of trees, and tensors to compare."""

import contextlib
import struct
import sys
from collections import deque

import numpy as np

from tensorhold.formats import dense
from tensorhold.model import dtypes
from tensorhold.model.tensors import Wrapper

# Tests take Paddle from here, so that their files can be collected without it.
try:
    import paddle
    from paddle.base import core
except ModuleNotFoundError:
    paddle = core = None
# `make test-gpu` may have to do without.
with contextlib.suppress(ModuleNotFoundError):
    import torch

PADDLE_DTYPES = list(dense.TYPE_NUMBERS)


def random_array(dtype, shape, seed=0):
    """Any bit pattern, NaNs with payloads among them."""
    dtype = dtypes.to_numpy(dtype)
    count = int(np.prod(shape)) * dtype.itemsize
    raw = np.frombuffer(np.random.default_rng(seed).bytes(count), np.uint8).copy()
    return (raw % 2 if dtype == np.bool_ else raw).view(dtype).reshape(shape)


def to_paddle(array):
    name = array.dtype.name
    if name in ("uint16", "uint32", "uint64"):
        return paddle.from_dlpack(array.copy())
    if not array.size:
        return paddle.empty(array.shape, getattr(paddle, name))
    flat = paddle.to_tensor(np.frombuffer(array.tobytes(), np.uint8)).view(getattr(paddle, name))
    return flat.reshape(array.shape)


def to_torch(array):
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).reshape(array.shape)


CONVERTERS = {"numpy": np.copy, "torch": to_torch, "paddle": to_paddle}


def _is_of(framework, value):
    return isinstance(value, getattr(sys.modules.get(framework), "Tensor", ()))


def bits(tensor):
    """The row-major bytes of a tensor, by way of its own framework."""
    if _is_of("torch", tensor):
        plain = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        return plain.flatten().view(torch.uint8).numpy().tobytes() if plain.numel() else b""
    return (tensor.numpy() if _is_of("paddle", tensor) else tensor).tobytes()


def assert_same(found, expected):
    if _is_of("paddle", expected):
        assert isinstance(found, paddle.Tensor)
    else:
        assert type(found) is type(expected)
    if (
        isinstance(expected, np.ndarray | np.generic)
        or _is_of("torch", expected)
        or _is_of("paddle", expected)
    ):
        assert (found.dtype, tuple(found.shape)) == (expected.dtype, tuple(expected.shape))
        same = bits(found) == bits(expected)  # pytest would take minutes to show the difference
        assert same
    elif isinstance(expected, Wrapper):
        assert_same(vars(found), vars(expected))
    elif isinstance(expected, dict):
        assert_same(list(found), list(expected))
        assert_same(list(found.values()), list(expected.values()))
        assert getattr(found, "__dict__", None) == getattr(expected, "__dict__", None)
    elif isinstance(expected, list | tuple | deque):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float | complex):
        assert struct.pack("2d", found.real, found.imag) == struct.pack("2d", expected.real, expected.imag)
    else:
        assert found == expected


def dense_bytes(array, lod=None):
    return dense.encode_header(array.dtype.name, array.shape, lod) + array.tobytes()


def flip_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        (byte,) = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte ^ 0x10]))


def noise(mebibytes, seed=0):
    return random_array("uint8", (int(mebibytes * 2**20),), seed)
