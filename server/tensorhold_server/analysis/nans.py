"""Finding NaN by its bits, which takes neither a cast nor memory. No infinity is a NaN."""

import numpy as np

_LARGEST = {
    "float64": (8, 0x7FF0_0000_0000_0000),
    "float32": (4, 0x7F80_0000),
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float8_e4m3fn": (1, 0x7E),
    "float8_e5m2": (1, 0x7C),
    "float8_e4m3": (1, 0x78),
    "float8_e3m4": (1, 0x70),
}
"""The width, and the largest bits beside the sign that are no NaN."""
_ONLY_NAN = {
    "float8_e4m3fnuz": b"\x80",
    "float8_e5m2fnuz": b"\x80",
    "float8_e4m3b11fnuz": b"\x80",
    "float8_e8m0fnu": b"\xff",
}
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
NO_NAN = ""


def kind_of(dtype: str) -> str:
    """The float dtype as which to test this one, or NO_NAN."""
    kind = _PARTS.get(dtype, dtype)
    return kind if kind in _LARGEST or kind in _ONLY_NAN else NO_NAN


def has_nan(kind: str, elements: memoryview) -> bool:
    if kind == NO_NAN:
        return False
    if kind in _ONLY_NAN:
        return _ONLY_NAN[kind] in bytes(elements)
    width, largest = _LARGEST[kind]
    # A positive NaN is the largest as a signed integer, and a negative one as an unsigned.
    signed, unsigned = (int(np.frombuffer(elements, f"<{code}{width}").max()) for code in "iu")
    return signed > largest or unsigned > largest | 1 << 8 * width - 1
