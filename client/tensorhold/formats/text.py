"""The text that Paddle prints for a tensor in Python. docs/printing.md gives the rules."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhold.formats.elements import gather
from tensorhold.model.boxes import Shape
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.limits import check_limit
from tensorhold.model.source import Source
from tensorhold.model.tensors import PARAMETER, REQUIRES_GRAD

MAX_ITEMS = 1 << 20
"""Elements and pairs of brackets in one text."""
MAX_CHARACTERS = 64 << 20
MAX_PRECISION = 1074
"""No float has more decimals."""

CPU = "Place(cpu)"
PARAMETER_LINE = "Parameter containing:\n"
_OPENING = "Tensor("
_GAP = "..."


class PrintOptions(msgspec.Struct, frozen=True):
    precision: int = 8
    threshold: int = 1000
    edgeitems: int = 3
    sci_mode: bool = False
    linewidth: int = 80

    def replace(self, **changes: int | bool | None) -> "PrintOptions":
        """These options, with the changes that are not None."""
        options = msgspec.structs.asdict(self)
        for name, value in changes.items():
            if name not in options:
                raise UnsupportedError(f"the print options are {', '.join(options)}; {name!r} is not one")
            if value is None:
                continue
            kind = type(options[name])
            if type(value) is not kind:
                raise UnsupportedError(f"the print option {name} must be of type {kind.__name__}: {value!r}")
            if value < 0:
                raise InvalidDataError(f"the print option {name} cannot be negative: {value}")
            options[name] = value
        check_limit("decimals", options["precision"], MAX_PRECISION)
        return PrintOptions(**options)


DEFAULTS = PrintOptions()


def python_form(
    source: Source,
    tensor: int,
    options: PrintOptions = DEFAULTS,
    place: str = CPU,
    notes: Mapping[str, object] | None = None,
) -> str:
    """`str()` of a Paddle tensor. Only the elements that are shown are read. `notes` extend the heading."""
    spec = source.tensors[tensor]
    heading: dict[str, object] = {
        "shape": list(spec.shape),
        "dtype": spec.dtype,
        "place": place,
        "stop_gradient": REQUIRES_GRAD not in spec.traits,
    }
    if spec.rows is not None:
        rows, count = np.frombuffer(spec.rows, "<i8"), len(spec.rows) // 8
        parts = _edges(count, options.edgeitems) if count > options.threshold else [range(count)]
        heading["rows"] = f"[{', '.join(_around_gap([str(rows[at]) for at in part] for part in parts))}]"
    fields = ", ".join(f"{name}={value}" for name, value in {**heading, **(notes or {})}.items())
    first_line = PARAMETER_LINE * (PARAMETER in spec.traits)
    return f"{first_line}{_OPENING}{fields},\n{' ' * len(_OPENING)}{_body(source, tensor, options)})"


def _edges(length: int, count: int) -> list[range]:
    return [range(count), range(length - count, length)] if length > 2 * count else [range(length)]


def _around_gap(parts: Iterator[list[str]]) -> list[str]:
    head, *tail = parts
    return [*head, _GAP, *tail[0]] if tail else head


def _body(source: Source, tensor: int, options: PrintOptions) -> str:
    shape = source.tensors[tensor].shape
    summarised = math.prod(shape) > options.threshold
    picks = [_edges(length, options.edgeitems) if summarised else [range(length)] for length in shape]
    shown = tuple(sum(map(len, ranges)) for ranges in picks)
    # Brackets count, or a shape such as (10**9, 0) would pass for nothing.
    items = sum(itertools.accumulate(shown, operator.mul, initial=1))
    check_limit("items to print", items, MAX_ITEMS, "; print a slice of the tensor")
    texts, width = _aligned(gather(source, tensor, picks), shown, options)
    cells = iter(texts)

    def block(axis: int) -> str:
        if axis == len(shape):
            return next(cells)
        parts = _around_gap([block(axis + 1) for _ in span] for span in picks[axis])
        indent, inner_rank = len(_OPENING) + axis, len(shape) - axis - 1
        if not inner_rank:
            step = max(1, (options.linewidth - indent) // (width + 2))
            parts = [", ".join(parts[start : start + step]) for start in range(0, len(parts), step)]
        return "[" + ("," + "\n" * max(1, inner_rank) + " " * (indent + 1)).join(parts) + "]"

    return block(0)


def _aligned(values: NDArray[Any], shape: Shape, options: PrintOptions) -> tuple[list[str], int]:
    """The text of each value, padded, and the width that they are padded to."""
    if not values.size:
        return [], 0
    if values.dtype.kind in "fc":
        _check_length(values.view(values.real.dtype), options)
    texts = [_text(value, options) for value in values.tolist()]
    negative = (values.real < 0) | ((values.real == 0) & (values.imag < 0))
    # Paddle measures the edges alone, even of a tensor that it prints in full.
    sample = np.arange(values.size).reshape(shape)
    for axis, length in enumerate(shape if options.edgeitems else ()):
        sample = sample.take(list(itertools.chain(*_edges(length, options.edgeitems))), axis)
    width = max(len(texts[at]) for at in sample.ravel().tolist())
    sign = " " if negative[sample].any() else ""
    return [
        text if len(text) >= width else (text if below else sign + text).ljust(width)
        for text, below in zip(texts, negative.tolist(), strict=True)
    ], width


def _check_length(parts: NDArray[Any], options: PrintOptions) -> None:
    """One huge float, of up to 309 digits, widens every column."""
    largest = np.abs(parts[np.isfinite(parts)]).max(initial=0).item()
    longest = len(f"{largest:{_style(options)}}")
    check_limit("characters to print", longest * parts.size, MAX_CHARACTERS, "; print a slice of the tensor")


def _style(options: PrintOptions) -> str:
    return f".{options.precision}{'e' if options.sci_mode else 'f'}"


def _text(value: complex, options: PrintOptions) -> str:
    if isinstance(value, int):
        return str(value)
    style = _style(options)
    if isinstance(value, float):
        whole = not options.sci_mode and (value.is_integer() or math.isinf(value))
        return f"{value:.0f}." if whole else format(value, style)
    return f"({value.real:{style}}{'+' * (value.imag >= 0)}{value.imag:{style}}j)"
