"""The complex dtypes and the real dtypes of their parts, paired as Paddle pairs them."""

from tensorhold.model import dtypes

_COMPLEX = {"float32": "complex64", "float64": "complex128"}
_REAL = {whole: part for part, whole in _COMPLEX.items()}


def to_complex_dtype(dtype: object) -> str:
    """The name of the complex dtype whose parts have this dtype. Any other dtype maps to itself."""
    name = dtypes.parse(dtype)
    return _COMPLEX.get(name, name)


def to_real_dtype(dtype: object) -> str:
    """The name of the dtype of a complex dtype's parts. Any other dtype maps to itself."""
    name = dtypes.parse(dtype)
    return _REAL.get(name, name)
