"""Adapters for the frameworks. One is imported only when its tensors are met or asked for."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable

from tensorhold.frameworks.base import Framework
from tensorhold.model.errors import InvalidDataError, UnsupportedError

NAMES = ("numpy", "torch", "paddle", "jax", "cupy")


@functools.cache
def installed(name: str) -> bool:
    return name in NAMES and (bool(sys.modules.get(name)) or importlib.util.find_spec(name) is not None)


@functools.cache
def named(name: str) -> Framework:
    if name not in NAMES:
        raise InvalidDataError(f"the frameworks are {', '.join(NAMES)}; {name!r} is not one of them")
    if not installed(name):
        raise UnsupportedError(f"{name} is not installed")
    adapter: Framework = importlib.import_module(f"{__name__}.{name}_adapter").Adapter()
    return adapter


def owning(kind: type) -> Framework | None:
    """The framework that defines this type or one of its bases."""
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return next((named(name) for name in NAMES if name in packages), None)


def _of_tensor(kind: type) -> Framework | None:
    framework = owning(kind)
    return framework if framework and issubclass(kind, framework.tensor_type) else None


of_tensor: Callable[[type], Framework | None] = functools.lru_cache(maxsize=256)(_of_tensor)
"""The framework whose tensors have this type."""


def _of_immutable(kind: type) -> Framework | None:
    framework = owning(kind)
    return framework if framework and issubclass(kind, framework.immutable_types) else None


of_immutable: Callable[[type], Framework | None] = functools.lru_cache(maxsize=256)(_of_immutable)
"""The framework that makes a new tensor in the place of a target of this type."""
