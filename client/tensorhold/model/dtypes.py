"""Element types. A dtype is its NumPy-style name; stored elements are always little-endian."""

import functools
import importlib
from typing import Any

import numpy as np

from tensorhold.model.errors import InvalidDataError, UnsupportedError

_FLOATS = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2fnuz": 1,
    "float8_e4m3b11fnuz": 1,
    "float8_e4m3": 1,
    "float8_e3m4": 1,
}
WIDTHS: dict[str, int] = {
    **_FLOATS,
    **{f"{sign}int{8 * width}": width for sign in ("", "u") for width in (1, 2, 4, 8)},
    "bool": 1,
    "complex32": 4,
    "complex64": 8,
    "complex128": 16,
    # Codes and scales of quantized weights: a cast would destroy their meaning.
    "float8_e8m0fnu": 1,
    "float4_e2m1fn_x2": 1,
    "float4_e2m1fn": 1,
    "int4": 1,
    "uint4": 1,
}
FLOATS = frozenset(_FLOATS)
"""The dtypes that `dtype=` casts between."""
NUMPY_OWN = frozenset(np.dtype(code).name for code in "?bBhHiIqQefdFD")
"""The dtypes that NumPy has without ml_dtypes."""

_SPELLINGS = {
    "double": "float64",
    "half": "float16",
    "bf16": "bfloat16",
    "c8": "complex64",
    "c16": "complex128",
    "b1": "bool",
    **{f"fp{8 * width}": f"float{8 * width}" for width in (2, 4, 8)},
    **{f"{kind[0]}{width}": f"{kind}{8 * width}" for kind in ("int", "uint") for width in (1, 2, 4, 8)},
    **{f"f{width}": f"float{8 * width}" for width in (2, 4, 8)},
}


def parse(spelling: object) -> str:
    """The dtype that a string, or any framework's dtype object, stands for."""
    if isinstance(spelling, type):
        spelling = np.dtype(spelling)
    # Paddle prints uint16 as "bfloat16", but its `name` is right.
    text = str(getattr(spelling, "name", spelling)).strip().lower().rpartition(".")[2].lstrip("<|")
    name = _SPELLINGS.get(text, text)
    if name not in WIDTHS:
        raise InvalidDataError(f"{spelling!r} is not a dtype; the dtypes are {', '.join(WIDTHS)}")
    return name


@functools.cache
def to_numpy(name: str) -> np.dtype[Any]:
    # Importing ml_dtypes takes 0.4 s, so only those who need it pay.
    scalar = np.sctypeDict.get(name) or getattr(importlib.import_module("ml_dtypes"), name, None)
    if scalar is None:
        raise UnsupportedError(f"NumPy has no dtype {name}")
    return np.dtype(scalar)


def opaque(width: int) -> np.dtype[Any]:
    """A NumPy dtype that moves elements of this width without looking at them."""
    return np.dtype(f"u{width}" if width <= 8 else f"V{width}")
