"""Named tuples and JAX's pytree nodes. They are stored as dicts, and made anew by `into=`."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorhold import frameworks


class Record(NamedTuple):
    fields: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]


def _open_named_tuple(value: Any) -> Record:
    return Record(value._asdict(), lambda fields: value._make(fields.values()))


def opener_for(kind: type) -> Callable[[Any], Record] | None:
    """How to take apart a value of this type, if it is a record."""
    if issubclass(kind, tuple) and hasattr(kind, "_asdict"):
        return _open_named_tuple
    # Only a process that has imported JAX can have registered a node. A JAX too old to tell has none.
    is_node = getattr(sys.modules.get("jax.tree_util"), "is_tree_node", None)
    if is_node and kind.__module__ not in ("builtins", "collections") and is_node(kind):
        return lambda value: Record(*frameworks.named("jax").open_node(value))
    return None
