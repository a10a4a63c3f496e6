"""Tensors of any framework as text, in the three forms that Paddle prints."""

from typing import Any

from tensorhold.formats import flat_text, text
from tensorhold.frameworks.live import adopter_for, live_source
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.source import Source
from tensorhold.model.tensors import Shard, Wrapper

_options = text.DEFAULTS


def set_printoptions(
    precision: int | None = None,
    threshold: int | None = None,
    edgeitems: int | None = None,
    sci_mode: bool | None = None,
    linewidth: int | None = None,
) -> None:
    """Change what `to_string` does by default, in the whole process. None leaves an option as it is."""
    global _options
    _options = _options.replace(
        precision=precision, threshold=threshold, edgeitems=edgeitems, sci_mode=sci_mode, linewidth=linewidth
    )


def to_string(tensor: Any, **options: int | bool | None) -> str:
    """What `str()` gives for a Paddle tensor. The options of `set_printoptions` hold for this call."""
    chosen, data = _options.replace(**options), _data(tensor)
    # Torch's parameters say so in their traits. Of Paddle's tensors, only parameters have this attribute.
    first_line = text.PARAMETER_LINE * hasattr(data, "trainable")
    if _lacks_storage(data):
        return f"{first_line}Tensor(Not initialized)"
    return first_line + text.python_form(_source(tensor), 0, chosen, _place(data), _notes(tensor))


def to_dense_string(tensor: Any) -> str:
    """What Paddle's `operator<<` writes for a DenseTensor: its LoD, its shape and every element."""
    if _lacks_storage(data := _data(tensor)):
        shape = list(data.shape() if callable(data.shape) else data.shape)
        # Paddle reports a shape that was never set as [0], and prints it as [].
        return flat_text.dense_form_without_storage([] if shape == [0] else shape)
    return flat_text.dense_form(_source(tensor), 0, _place(data), _notes(tensor))


def to_print_var_string(tensor: Any, label: str = "") -> str:
    """What Paddle's `PrintVar` writes: `label[count]:[elements]`, or nothing for None or no storage."""
    if tensor is None or _lacks_storage(_data(tensor)):
        return ""
    return flat_text.print_var_form(_source(tensor), 0, label)


def _data(tensor: Any) -> Any:
    return tensor.data if isinstance(tensor, Wrapper) else tensor


def _source(tensor: Any) -> Source:
    held = tensor.data if isinstance(tensor, Shard) else tensor
    if adopter_for(type(held)) is None:
        raise UnsupportedError(f"only a tensor can be printed, not a {type(held).__name__}")
    try:
        return live_source(held)
    except UnsupportedError as error:
        raise UnsupportedError(str(error).replace("cannot save", "cannot print", 1)) from None


def _notes(tensor: Any) -> dict[str, object]:
    if isinstance(tensor, Shard):
        return {"offset": list(tensor.offset), "global_shape": list(tensor.global_shape)}
    return {}


def _lacks_storage(data: Any) -> bool:
    """True of a Paddle Tensor or DenseTensor that was never filled, and of torch's meta tensors."""
    if hasattr(data, "_is_dense_tensor_hold_allocation"):
        return bool(data.is_dense() and not data._is_dense_tensor_hold_allocation())
    if hasattr(data, "_is_initialized"):
        return not data._is_initialized()
    return bool(getattr(data, "is_meta", False))


def _place(data: Any) -> str:
    if hasattr(data, "place"):
        return str(data.place)
    if hasattr(data, "_place"):
        return str(data._place())
    return f"Place({str(getattr(data, 'device', 'cpu')).replace('cuda', 'gpu')})"
