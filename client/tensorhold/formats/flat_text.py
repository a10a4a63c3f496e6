"""The two texts that Paddle prints for a tensor in C++. Both list every element, on one line."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorhold.formats.elements import numbers
from tensorhold.formats.text import CPU
from tensorhold.model.source import Source

_INT_MIN = -(1 << 31)
_LAYOUT = "NCHW"


def dense_form(
    source: Source, tensor: int, place: str = CPU, notes: Mapping[str, object] | None = None
) -> str:
    """What `operator<<` writes for a DenseTensor. `notes` become lines after the shape."""
    spec = source.tensors[tensor]
    levels = "".join("{" + ", ".join(map(str, level)) + "}" for level in spec.lod or ())
    show = _truncated if spec.dtype.startswith("complex") else _streamed
    return _lines(
        **({"lod": "{" + levels + "}"} if levels else {}),
        shape=list(spec.shape),
        **(notes or {}),
        layout=_LAYOUT,
        place=place,
        dtype=spec.dtype,
        data=_listed(source, tensor, show),
    )


def dense_form_without_storage(shape: Iterable[int]) -> str:
    return _lines(shape=list(shape), layout=_LAYOUT) + "\nuninited\n"


def print_var_form(source: Source, tensor: int, label: str) -> str:
    """What `PrintVar` appends for a variable."""
    spec = source.tensors[tensor]
    show = _character if spec.dtype in ("int8", "uint8") else _streamed
    return f"{label}[{math.prod(spec.shape)}]:{_listed(source, tensor, show)}"


def _lines(**fields: object) -> str:
    return "\n".join(f"  - {name}: {value}" for name, value in fields.items())


def _listed(source: Source, tensor: int, show: Callable[[Any], str]) -> str:
    spec = source.tensors[tensor]
    chunks = source.chunks(tensor) if spec.nbytes else ()
    return "[" + " ".join(" ".join(map(show, numbers(chunk, spec.dtype).tolist())) for chunk in chunks) + "]"


def _streamed(value: complex) -> str:
    """A number as a C++ stream writes it."""
    if isinstance(value, int):
        return f"{value:d}"
    if isinstance(value, float):
        # Python drops the sign of a NaN, and C does not.
        return "-nan" if math.isnan(value) and math.copysign(1, value) < 0 else f"{value:g}"
    return f"real:{_streamed(value.real)} imag:{_streamed(value.imag)}"


def _truncated(value: complex) -> str:
    """Each part as x86-64 casts it to an `int`: what does not fit, a NaN included, becomes the least one."""
    real, imag = (int(part) if abs(part) < -_INT_MIN else _INT_MIN for part in (value.real, value.imag))
    return f"{real}+{imag}j"


def _character(value: int) -> str:
    return chr(value % 256)
