"""Versions: how one is asked for, announced and described."""

import operator
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from numbers import Integral
from typing import Any

import msgspec

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import MAX_INTEGER, MAX_METRICS_BYTES, check_limit
from tensorhold.model.manifest import Manifest
from tensorhold.model.names import check_name
from tensorhold.model.tree.walk import tensor_keys

Metrics = dict[str, int | float]


def fresh_id() -> str:
    return secrets.token_hex(16)


def whole_number(what: str, value: Any, least: int) -> int | None:
    """Take an integer of any library, but nothing that would have to be rounded."""
    if value is None:
        return None
    try:
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= MAX_INTEGER:
            return number
    except TypeError:
        pass
    raise InvalidDataError(f"{what} must be a whole number from {least} to 2**63 - 1, not {value!r}")


def _metric(name: object, value: Any) -> int | float:
    if not isinstance(name, str) or not name.isprintable():
        raise InvalidDataError(f"the name of a metric is printable text, not {name!r}")
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            fits = isinstance(number, Integral) and abs(int(number)) <= MAX_INTEGER
            return int(number) if fits else float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise InvalidDataError(f"the metric {name!r} is not one real number; other values go in the tree")


class Draft(msgspec.Struct):
    """A version that is about to be saved. The writer picks its id, so that a retry is recognized."""

    name: str
    step: int | None = None
    metrics: Mapping[str, Any] = {}
    id: str = msgspec.field(default_factory=fresh_id)

    def __post_init__(self) -> None:
        check_name(self.name)
        self.step = whole_number("step", self.step, 0)
        if not isinstance(self.metrics, Mapping):
            raise InvalidDataError("metrics are a dict of numbers, such as {'loss': 2.1}")
        self.metrics = {str(name): _metric(name, value) for name, value in self.metrics.items()}
        check_limit("bytes of metrics", len(msgspec.msgpack.encode(self.metrics)), MAX_METRICS_BYTES)
        if not re.fullmatch("[0-9a-f]{32}", self.id):
            raise InvalidDataError("the id of a version is 32 hexadecimal digits")


class Ref(msgspec.Struct):
    """A name's version with this number, its last one with this step, or else its latest."""

    name: str
    version: int | None = None
    step: int | None = None
    id: str = ""
    """Overrides the rest, and finds even a version that has just been deleted."""

    def __post_init__(self) -> None:
        check_name(self.name)
        self.version = whole_number("version", self.version, 1)
        self.step = whole_number("step", self.step, 0)
        if self.version is not None and self.step is not None:
            raise InvalidDataError("give either a version or a step, not both")


class Version(msgspec.Struct, frozen=True):
    """One committed version of a name."""

    name: str
    version: int
    id: str
    step: int | None
    metrics: Metrics
    created: datetime
    nbytes: int
    tensor_count: int
    place: str

    @property
    def label(self) -> str:
        return f"version {self.version} of {self.name!r}"


class TensorInfo(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    key: str
    dtype: str
    shape: tuple[int, ...]
    lod: tuple[tuple[int, ...], ...]
    nbytes: int
    height: int | None = None
    """Set for `SelectedRows`."""


class Info(Version, frozen=True):
    """A version with the description of each of its tensors."""

    tensors: list[TensorInfo]

    @classmethod
    def of(cls, version: Version, manifest: Manifest) -> "Info":
        keyed = ((key, manifest.tensors[tensor]) for key, tensor in tensor_keys(manifest.tree))
        tensors = [
            TensorInfo(key, spec.dtype, spec.shape, spec.lod or (), spec.nbytes, spec.height)
            for key, spec in keyed
        ]
        return cls(**msgspec.structs.asdict(version), tensors=tensors)
