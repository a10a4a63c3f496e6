"""The parameters of the public routes and gRPC methods. One that is not declared is refused."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator

from tensorhold.model import dtypes
from tensorhold.model.inspection import DiffAsk, HeatMapAsk, HistoryAsk, Order, StatsAsk
from tensorhold.model.slices import parse_index, parse_sequences, parse_shape
from tensorhold.model.versions import Draft, Ref

_PLACES = "One of disk, cpu, cuda:N and auto."


def _parsed(parse: Callable[[str], object]) -> PlainValidator:
    return PlainValidator(lambda text: None if text is None else parse(text), json_schema_input_type=str)


def _parse_best(text: str) -> tuple[str, str, int]:
    if not (found := re.fullmatch(r"(.+),(min|max),(\d{1,19})", text)):
        raise ValueError("it is like loss,min,2")
    return found[1], found[2], int(found[3])


def explain_faults(faults: Iterable[Any]) -> str:
    """Pydantic's findings as a message."""
    return "; ".join(
        f"{fault['loc'][-1]!r} is not a parameter of this route"
        if fault["type"] == "extra_forbidden"
        else f"the parameter {fault['loc'][-1]!r} is wrong: {fault['msg'].removeprefix('Value error, ')}"
        for fault in faults
    )


Dtype = Annotated[str | None, _parsed(dtypes.parse)]


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")


class UploadQuery(Query):
    step: int | None = Field(None, description="A version with a step stays until it is deleted.")
    format: Literal["dense", "npy", "safetensors", "json", "raw"] | None = Field(
        None, description="The default goes by the content."
    )
    dtype: Dtype = Field(None, description="For raw bytes and JSON, such as float32.")
    shape: Annotated[Any, _parsed(parse_shape)] = Field(None, description="For raw bytes, such as 2,3.")
    place: str = Field("", description=f"{_PLACES} The default is disk, or cpu if not durable.")
    durable: bool = Field(True, description="With false it is in memory only, and a restart loses it.")

    def draft(self, name: str, metrics: dict[str, float] | None = None) -> Draft:
        return Draft(name, self.step, metrics or {}, place=self.place, durable=self.durable)


class VersionQuery(Query):
    version: int | None = Field(None, description="The version's number. The default is the latest.")
    step: int | None = Field(None, description="The last version with this step.")

    def ref(self, name: str) -> Ref:
        return Ref(name, self.version, self.step)


class DownloadQuery(VersionQuery):
    healthy: bool = Field(False, description="Take the newest such version that is intact and has no NaN.")
    key: str | None = Field(None, description="The tensor or subtree to take.")
    slice: Annotated[Any, _parsed(parse_index)] = Field(None, description="As for NumPy, such as 0:4,::2.")
    sequences: Annotated[Any, _parsed(parse_sequences)] = Field(None, description="Of a LoD tensor, as i:j.")
    dtype: Dtype = Field(None, description="Cast floats to this float dtype.")
    format: Literal["dense", "npy", "safetensors", "raw", "text", "json"] | None = Field(
        None, description="The default is dense for a lone tensor, and safetensors for a tree."
    )
    lossy: bool = Field(False, description="Go without what the format cannot hold, rather than refuse.")

    def ref(self, name: str) -> Ref:
        return Ref(name, self.version, self.step, healthy=self.healthy)


class WorkQuery(Query):
    wait: float | None = Field(
        None, ge=0, le=1e6, description="Work for about so many seconds at most. The default is until done."
    )


class _KeysQuery(VersionQuery, WorkQuery):
    key: str | None = Field(None, description="Only this key, subtree or glob.")
    contains: str = Field("", description="Only the keys that have this text, in either case.")
    after: int = Field(0, description="The `next` of the page before.")
    limit: int = 1000

    def _choice(self) -> dict[str, Any]:
        keys = None if self.key is None else (self.key,)
        return {"keys": keys, "contains": self.contains, "after": self.after, "limit": self.limit}


class StatsQuery(_KeysQuery):
    nan: bool = Field(False, description="Only the tensors that have NaN.")
    bins: int = Field(0, description="Add a histogram with so many bins.")

    def ask(self) -> StatsAsk:
        return StatsAsk(**self._choice(), nan=self.nan, bins=self.bins)


class DiffQuery(_KeysQuery):
    old: str | None = Field(None, description="The old version's name, if it is another.")
    old_version: int | None = Field(
        None, description="The default is the version before the new one, or the latest of another name."
    )
    old_step: int | None = None
    order: Order = Field("relative", description="Which change comes first: the largest, or by the tree.")
    unchanged: bool = Field(False, description="List what is unchanged too, rather than just count it.")

    def refs(self, name: str) -> list[Ref]:
        return [Ref(name if self.old is None else self.old, self.old_version, self.old_step), self.ref(name)]

    def ask(self) -> DiffAsk:
        return DiffAsk(**self._choice(), order=self.order, unchanged=self.unchanged)


class HistoryQuery(WorkQuery):
    key: str = Field("", description="The tensor's. A lone tensor needs none.")
    sample: int = Field(0, description="Only so many versions, evenly spread. The default is all.")
    after: int = Field(0, description="The `next` of the page before.")
    limit: int = 1000

    def ask(self) -> HistoryAsk:
        return HistoryAsk(key=self.key, sample=self.sample, after=self.after, limit=self.limit)


class HeatMapQuery(VersionQuery, WorkQuery):
    key: str = Field("", description="The tensor's. A lone tensor needs none.")
    cells: int = Field(128, description="The most on each side.")

    def ask(self) -> HeatMapAsk:
        return HeatMapAsk(self.key, self.cells)


class DeleteQuery(VersionQuery):
    all: bool = Field(False, description="Delete every version of the name.")


class PlaceQuery(VersionQuery):
    place: str = Field(description=_PLACES)


class NamesQuery(Query):
    prefix: str = ""
    after: str = Field("", description="The `next` of the page before.")
    limit: int = 1000


class VersionsQuery(Query):
    after: int = Field(0, description="The `next` of the page before.")
    limit: int = 1000


class KeepQuery(Query):
    last: int | None = Field(None, description="Keep so many distinct steps, those committed last.")
    every: int | None = Field(None, description="Keep the steps that are multiples of this.")
    best: Annotated[Any, _parsed(_parse_best)] = Field(None, description="Such as loss,min,2.")


class HoldQuery(VersionQuery):
    seconds: float


class IdQuery(Query):
    id: str


class EventsQuery(Query):
    name: str | None = None
    prefix: str = Field("", description="Without a name, watch all that start with this.")
    after: int | None = Field(
        None, description="An event's id; Last-Event-ID overrides it. The default is now."
    )
    hold: float | None = Field(None, description="Hold each version for so many seconds as it is told.")
    timeout: float | None = Field(
        None, ge=0, le=1e6, description="End after so many seconds without a commit."
    )
