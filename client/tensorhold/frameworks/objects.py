"""Values that the tree's grammar lacks: a framework's own, and pickles for those who ask twice."""

import pickle
from typing import Any

from tensorhold import frameworks
from tensorhold.model.errors import Error, UnsupportedError
from tensorhold.model.tree.nodes import OBJECT, Node

_PICKLE = "pickle"


def encode_object(value: Any, *, allow_pickle: bool) -> Node:
    if framework := frameworks.owning(type(value)):
        for name, codec in framework.objects.items():
            if isinstance(value, codec.kind):
                return [OBJECT, f"{framework.name}.{name}", codec.reduce(value)]
    if not allow_pickle:
        raise UnsupportedError(
            f"this {type(value).__qualname__} is not plain data; {_way_out(value)}, "
            "or pass allow_pickle=True to both save and load"
        )
    return pickled(value)


def pickled(value: object) -> Node:
    try:
        return [OBJECT, _PICKLE, pickle.dumps(value)]
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise UnsupportedError(f"this {type(value).__qualname__} cannot be pickled: {error}") from None


def _way_out(value: object) -> str:
    for method in ("state_dict", "get_state", "getstate", "_asdict"):
        if hasattr(value, method):
            return f"store its {method}()"
    if hasattr(value, "bit_generator"):
        return "store its bit_generator.state"
    return "convert it to dicts, lists, numbers, strings and tensors"


def revive_object(kind: str, state: Any, *, allow_pickle: bool) -> object:
    if kind == _PICKLE:
        if not allow_pickle:
            raise UnsupportedError(
                "it is a pickle, which can run any code; pass allow_pickle=True if you trust its writer, "
                "or leave it out with exclude="
            )
        return pickle.loads(state)
    package, _, name = kind.partition(".")
    try:
        return frameworks.named(package).objects[name].revive(state)
    except (Error, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UnsupportedError(
            f"a {kind} cannot be made here ({error}); leave it out with exclude="
        ) from None
