"""What all tensors on accelerators have in common, and how a device is named."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorhold.model.errors import InvalidDataError, UnsupportedError

Producer = Callable[[], object]
"""Blocks until the calling thread's current stream on one device is idle. Its tensors share it."""

_SPELLING = re.compile(r"(?:place\(|<)?(cpu|cuda|gpu)(?:(?::| device )([0-9]{1,4}))?[)>]?")
"""It also fits the text of torch's devices, Paddle's places and CuPy's devices."""


class OnDevice:
    """A buffer that the framework may still be working on. Our streams and threads do not wait for that."""

    producer: Producer


def on_devices(buffers: Sequence[object]) -> dict[int, OnDevice]:
    """By position. Finding that there are none costs next to nothing."""
    if not any(issubclass(kind, OnDevice) for kind in set(map(type, buffers))):
        return {}
    return {at: buffer for at, buffer in enumerate(buffers) if isinstance(buffer, OnDevice)}


def await_producers(buffers: Iterable[OnDevice]) -> None:
    """On the caller's own thread, once every tensor exists: one wait for each framework and device."""
    for producer in {buffer.producer for buffer in buffers}:
        producer()


class Device(NamedTuple):
    is_gpu: bool
    ordinal: int | None = None
    """None for the framework's current one."""

    @classmethod
    def parse(cls, value: Any) -> "Device":
        is_jax = hasattr(value, "local_hardware_id")  # whose own text counts across hosts
        text = f"{value.platform}:{value.local_hardware_id or 0}" if is_jax else str(value)
        if not (found := _SPELLING.fullmatch(text.lower())):
            raise InvalidDataError(
                f'device= is "cpu", "cuda", "cuda:N" or "gpu:N", not {value!r}; into= fills any other'
            )
        return cls(found[1] != "cpu", None if found[2] is None else int(found[2]))

    def require_among(self, count: int, framework: str) -> None:
        if (self.ordinal or 0) >= count:
            seen = f"only {count}" if count else "no GPU (it may be a build for the CPU alone)"
            raise UnsupportedError(f"there is no cuda:{self.ordinal or 0}: {framework} sees {seen}")
