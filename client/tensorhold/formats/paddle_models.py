"""Exported Paddle models: the program names the nameless streams of a combined parameter file."""

import json
from math import prod
from typing import Any

from tensorhold.formats.inputs import MemoryInput
from tensorhold.formats.pickles.allowed import DATA
from tensorhold.formats.pickles.machine import unpickle
from tensorhold.formats.var_desc import VarType, read_program
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.source import Source

Parameters = dict[str, list[int] | None]
"""The shape of each parameter that has one, by name."""

_NOT_SAVED = (VarType.FEED_MINIBATCH, VarType.FETCH_LIST, VarType.READER, VarType.RAW)


class MismatchError(InvalidDataError, RuntimeError):
    """The program and the parameter file are not of one export."""


def parameters(program: bytes) -> Parameters:
    """Those of a `.json` or `.pdmodel` program."""
    if not program.startswith(b"{"):
        return {
            var.name(): var.shape() if var.type() == VarType.DENSE_TENSOR else None
            for var in read_program(program)
            if var.persistable() and var.type() not in _NOT_SAVED
        }
    try:
        operations = json.loads(program)["program"]["regions"][0]["blocks"][0]["ops"]
        return dict(filter(None, map(_pir_parameter, operations)))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidDataError(f"the .json is not a Paddle program: {error!r}") from None


def _pir_parameter(operation: dict[str, Any]) -> tuple[str, list[int]] | None:
    if operation["#"] == "p":
        if not operation["OA"][0]:  # not persistable, as the dropout state of a recurrent layer is
            return None
        name, result = operation["A"][3], operation["O"]
    elif operation["#"] == "1.data":
        attributes = {entry["N"]: entry["AT"] for entry in (*operation["A"], *operation.get("OA", ()))}
        if "persistable" not in attributes or not attributes["persistable"]["D"][0]["D"]:
            return None
        name, result = attributes["name"]["D"], operation["O"][0]
    else:
        return None
    return str.__str__(name), list(map(int, result["TT"]["D"][1]))


def name_streams(streams: Source, found: Parameters) -> None:
    """Make a dict of a combined file's tensors, which lie in the order of their names' code points."""
    names = sorted(found)
    if len(names) != len(streams.tensors):
        raise MismatchError(
            f"its program has {len(names)} parameters, but it has {len(streams.tensors)} tensors"
        )
    for name, spec in zip(names, streams.tensors, strict=True):
        # Older releases give a scalar the shape [1] in one place and [] in the other.
        if (shape := found[name]) and min(shape) >= 0 and prod(shape) != prod(spec.shape):
            raise MismatchError(
                f"its program gives {name!r} the shape {list(shape)}, but it has {spec} there"
            )
    streams.tree = ["dict", names, list(range(len(names))), None]
    streams.names = dict(enumerate(names))


def use_structured_names(named: Source, info: bytes) -> None:
    """Change the keys from variable names to those of `state_dict()`, by a `.pdiparams.info` file."""
    entries = unpickle(MemoryInput(info), DATA)
    try:
        keys = [str.__str__(entries.get(name, {}).get("structured_name", name)) for name in named.tree[1]]
    except (AttributeError, TypeError):
        raise InvalidDataError("the .info file does not describe parameters") from None
    if len(set(keys)) < len(keys):
        raise MismatchError("the .info file gives two parameters one name")
    named.tree[1] = keys
