"""Versions: how one is asked for, announced and described."""

import operator
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from numbers import Integral
from typing import Any, Literal

import msgspec

from tensorhold.model.errors import InvalidDataError, some
from tensorhold.model.limits import MAX_INTEGER, MAX_METRICS_BYTES, check_limit
from tensorhold.model.manifest import Manifest
from tensorhold.model.names import check_name
from tensorhold.model.places import CPU, DISK, LOST, parse_place
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.walk import tensor_keys

Metrics = dict[str, int | float]
Health = Literal["unscanned", "healthy", "nan", "damaged"]
_HEADER_BYTES = 64
"""What a record usually takes in a pack beside its elements."""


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


class Keep(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """Which of a name's versions with a step stay. One stays if any part of the rule wants it.

    Args:
        last: The versions of so many distinct steps, those that were committed last.
        every: The versions whose step is a multiple of this.
        best: A metric, "min" or "max", and how many, such as `("loss", "min", 2)`.
    """

    last: int | None = None
    every: int | None = None
    best: tuple[str, str, int] | None = None

    def __post_init__(self) -> None:
        if self.last is None and self.every is None and self.best is None:
            raise InvalidDataError("Keep() would keep nothing; give last=, every= or best=")
        for field in ("last", "every"):
            msgspec.structs.force_setattr(self, field, whole_number(field, getattr(self, field), 1))
        match self.best:
            case None:
                pass
            case (str(metric), "min" | "max" as mode, count) if metric.isprintable() and count is not None:
                best = (str(metric), mode, whole_number("the count of best", count, 1))
                msgspec.structs.force_setattr(self, "best", best)
            case _:
                raise InvalidDataError(f"best is like ('loss', 'min', 2), or with 'max', not {self.best!r}")


def checked_rule(keep: object) -> Keep | None:
    if keep is None or isinstance(keep, Keep):
        return keep
    raise InvalidDataError(f"a rule is a Keep, such as Keep(last=3), not {keep!r}")


class Draft(msgspec.Struct):
    """A version that is about to be saved. The writer picks its id, so that a retry is recognized."""

    name: str
    step: int | None = None
    metrics: Mapping[str, Any] = {}
    id: str = msgspec.field(default_factory=fresh_id)
    keep: Keep | None = None
    """It becomes the name's rule with the commit. None leaves the rule as it is."""
    place: str = ""
    """By default the disk, or for a version that is not durable, the CPU's memory."""
    durable: bool = True
    nbytes: int = 0
    """About how large its packs will be, so that a full place is known before they are sent."""

    def __post_init__(self) -> None:
        check_name(self.name)
        self.step = whole_number("step", self.step, 0)
        if not isinstance(self.metrics, Mapping):
            raise InvalidDataError("metrics are a dict of numbers, such as {'loss': 2.1}")
        self.metrics = {str(name): _metric(name, value) for name, value in self.metrics.items()}
        check_limit("bytes of metrics", len(msgspec.msgpack.encode(self.metrics)), MAX_METRICS_BYTES)
        if not re.fullmatch("[0-9a-f]{32}", self.id):
            raise InvalidDataError("the id of a version is 32 hexadecimal digits")
        if checked_rule(self.keep) and self.step is None:
            raise InvalidDataError("keep= needs step=; of the versions without a step, the last three stay")
        if not isinstance(self.durable, bool):
            raise InvalidDataError(f"durable is True or False, not {self.durable!r}")
        self.place = (DISK if self.durable else CPU) if self.place == "" else parse_place(self.place)
        if not self.durable and self.place == DISK:
            raise InvalidDataError("a version that is not durable is in memory only, so not on the disk")
        if not self.durable and self.keep:
            raise InvalidDataError("keep= is for durable versions; of the others, the last two stay")
        whole_number("nbytes", self.nbytes, 0)

    def sized(self, nbytes: int, pieces: int) -> "Draft":
        return msgspec.structs.replace(self, nbytes=max(self.nbytes, nbytes + pieces * _HEADER_BYTES))


class Ref(msgspec.Struct):
    """A name's version with this number, its last one with this step, or else its latest."""

    name: str
    version: int | None = None
    step: int | None = None
    id: str = ""
    """Overrides the rest, and finds even a version that has just been deleted."""
    healthy: bool = False
    """Of the versions that match, the newest that is intact now and has no NaN."""

    def __post_init__(self) -> None:
        check_name(self.name)
        self.version = whole_number("version", self.version, 1)
        self.step = whole_number("step", self.step, 0)
        if self.version is not None and self.step is not None:
            raise InvalidDataError("give either a version or a step, not both")


class Version(msgspec.Struct, frozen=True):
    """One committed version of a name. Its place and its health change, and play no part in equality."""

    name: str
    version: int
    id: str
    step: int | None
    metrics: Metrics
    created: datetime
    nbytes: int
    tensor_count: int
    place: str
    health: Health = "unscanned"
    faulty_keys: tuple[str, ...] = ()
    """Some of the keys that have NaN, or are damaged."""
    durable: bool = True

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        lasting = (it for it in self.__struct_fields__ if it not in ("place", "health", "faulty_keys"))
        return all(getattr(self, field) == getattr(other, field) for field in lasting)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def label(self) -> str:
        return f"version {self.version} of {self.name!r}"


def faults_of(versions: list[Version], most: int = 5) -> str:
    """What is wrong with the first few of these versions, for a message."""

    def fault(version: Version) -> str:
        step = "" if version.step is None else f" (step {version.step})"
        if version.place == LOST:
            return f"version {version.version}{step} was in memory only, and is lost"
        keys = [key for key in version.faulty_keys if key]
        what = "has NaN" if version.health == "nan" else "is damaged"
        return f"version {version.version}{step} {what}" + f" in {some(keys, 3)}" * bool(keys)

    return "; ".join(map(fault, versions[:most])) + "; and more" * (len(versions) > most)


class TensorInfo(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    key: str
    dtype: str
    shape: tuple[int, ...]
    lod: tuple[tuple[int, ...], ...]
    nbytes: int
    height: int | None = None
    """Set for `SelectedRows`."""

    @classmethod
    def of(cls, key: str, spec: TensorSpec) -> "TensorInfo":
        return cls(key, spec.dtype, spec.shape, spec.lod or (), spec.nbytes, spec.height)


class Info(Version, frozen=True, kw_only=True):
    """A version with the description of each of its tensors."""

    tensors: list[TensorInfo]

    @classmethod
    def of(cls, version: Version, manifest: Manifest) -> "Info":
        tensors = [TensorInfo.of(key, manifest.tensors[at]) for key, at in tensor_keys(manifest.tree)]
        return cls(**msgspec.structs.asdict(version), tensors=tensors)
