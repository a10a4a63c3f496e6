"""The allow-list: each global that a pickle may name, with the inert stand-in that it gets."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import PosixPath
from typing import Any

from tensorhold.formats.pickles.arrays import WAY_OUT, Array, Dtype, from_buffer, scalar
from tensorhold.model.errors import UnsupportedError

RECONSTRUCT = "numpy._core.multiarray._reconstruct"

Allowed = Mapping[str, Callable[..., object]]


class Global:
    """What a pickle holds in place of a class or function. Only the machine can call it."""

    __slots__ = ("make", "name")

    def __init__(self, name: str, make: Callable[..., object]) -> None:
        self.name, self.make = name, make


class Record:
    """An instance of one of Paddle's classes, as no more than its pickled state."""

    __slots__ = ("kind", "state")

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.state: Any = None

    def build(self, state: object) -> None:
        self.state = state


def canonical(module: str, name: str) -> str:
    """One spelling for all releases of Python and NumPy."""
    module = {"__builtin__": "builtins", "pathlib._local": "pathlib"}.get(module, module)
    return f"{module.replace('numpy.core.', 'numpy._core.')}.{name}"


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"the pickle uses {what}, which is not on the allow-list; {WAY_OUT}")


def _eval(expression: object, scope: object = None) -> object:
    """Paddle pickles a DenseTensor as `eval("data", {"data": array})`."""
    if expression == "data" and type(scope) is dict and list(scope) == ["data"]:
        return scope["data"]
    raise refusal("builtins.eval")


def _encode(text: str, encoding: object) -> bytes:
    """Protocol 2 has no bytes. Any other encoding would import a codec that the file chose."""
    if encoding not in ("latin1", "latin-1"):
        raise refusal("_codecs.encode")
    return str.encode(text, "latin-1")


def _never_called(*_: object) -> object:
    raise refusal("a direct call of numpy.ndarray")


def _collection(kind: type) -> Callable[..., object]:
    def make(items: object = ()) -> object:
        # Given a number, some of these would allocate that much.
        if type(items) not in (tuple, list):
            raise TypeError(f"a {kind.__name__} is made of a list")
        return kind(items)

    return make


DATA: Allowed = {
    "numpy.ndarray": _never_called,
    "numpy.dtype": Dtype,
    RECONSTRUCT: lambda kind, shape, code: Array(),
    "numpy._core.multiarray.scalar": scalar,
    "numpy._core.numeric._frombuffer": from_buffer,
    "builtins.eval": _eval,
    "builtins.bytes": lambda: b"",
    "builtins.complex": complex,
    "builtins.tuple": _collection(tuple),
    "builtins.set": _collection(set),
    "builtins.frozenset": _collection(frozenset),
    "collections.OrderedDict": _collection(OrderedDict),
    "pathlib.PosixPath": PosixPath,
    "_codecs.encode": _encode,
    "paddle.base.libpaddle.GeneratorState": lambda: Record("GeneratorState"),
}
"""For the files of `paddle.save`."""


def _record(kind: str) -> Callable[[], Record]:
    return lambda: Record(kind)


CHECKPOINT_METADATA: Allowed = {
    "builtins.slice": slice,
    **{
        f"paddle.distributed.{package}.metadata.{kind}": _record(kind)
        for package in ("flex_checkpoint.dcp", "checkpoint")
        for kind in ("Metadata", "LocalTensorMetadata", "LocalTensorIndex")
    },
}
"""For the `.metadata` file of `paddle.distributed.save_state_dict`."""
