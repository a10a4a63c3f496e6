"""Looking into stored versions: what is asked, and what comes back."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Protocol, TypeVar, get_args

import msgspec

from tensorhold.model.boxes import Shape
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import MAX_PAGE
from tensorhold.model.versions import Ref, Version, whole_number

MAX_BINS = 4096
MAX_CELLS = 256

Status = Literal["changed", "retyped", "reshaped", "added", "removed", "unchanged"]
Order = Literal["tree", "relative", "absolute"]
STATUSES: tuple[Status, ...] = get_args(Status)


def _settle(ask: msgspec.Struct, field: str, least: int, most: int | None = None) -> None:
    given = getattr(ask, field)
    number = whole_number(field, given, least)
    if number is None or (most is not None and number > most):
        raise InvalidDataError(
            f"{field} must be from {least}{f' to {most:,}' if most else ' up'}, not {given}"
        )
    msgspec.structs.force_setattr(ask, field, number)


class _PageAsk(msgspec.Struct, frozen=True, kw_only=True):
    after: int = 0
    """The `next` of the page before."""
    limit: int = MAX_PAGE

    def __post_init__(self) -> None:
        _settle(self, "after", 0)
        _settle(self, "limit", 1, MAX_PAGE)


class KeysAsk(_PageAsk, frozen=True, kw_only=True):
    keys: tuple[str, ...] | None = None
    """Keys, subtrees or globs."""
    contains: str = ""
    """Text that a key must have, in either case."""


class StatsAsk(KeysAsk, frozen=True, kw_only=True):
    nan: bool = False
    """Only the tensors that have NaN."""
    bins: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _settle(self, "bins", 0, MAX_BINS)


class DiffAsk(KeysAsk, frozen=True, kw_only=True):
    order: Order = "relative"
    unchanged: bool = False
    """Whether to list those too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order not in get_args(Order):
            raise InvalidDataError(f"the order is 'tree', 'relative' or 'absolute', not {self.order!r}")


class HistoryAsk(_PageAsk, frozen=True, kw_only=True):
    key: str
    sample: int = 0
    """Only so many versions, evenly spread from the first to the latest. 0 is all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _settle(self, "sample", 0)


class HeatMapAsk(msgspec.Struct, frozen=True):
    key: str
    cells: int = 128
    """The most on each side."""

    def __post_init__(self) -> None:
        _settle(self, "cells", 1, MAX_CELLS)


class Histogram(msgspec.Struct, frozen=True):
    """As NumPy's: a bin has its lower edge, and the last one both."""

    edges: list[float]
    counts: list[int]


class TensorStats(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """The figures from `min` to `norm` are of the finite elements, and None if there is none."""

    key: str
    dtype: str
    shape: Shape
    count: int
    nans: int
    infinities: int
    zeros: int
    min: int | float | None
    max: int | float | None
    mean: float | None
    std: float | None
    norm: float | None
    rank: int = 0
    """Above 0 for a rank's own tensor, where the ranks saved different ones under one key."""
    histogram: Histogram | None = None


class StatsPage(msgspec.Struct, frozen=True):
    version: Version
    total: int
    """How many tensors all pages have."""
    next: int | None
    tensors: list[TensorStats]


class Leaf(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A tensor's dtype and shape, or the start of a plain value as Python prints it."""

    dtype: str | None = None
    shape: Shape | None = None
    value: str | None = None


class Change(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """The figures are there for two tensors of one shape that are not the same."""

    key: str
    status: Status
    old: Leaf | None
    new: Leaf | None
    rank: int = 0
    largest: float | None = None
    """The largest absolute difference, among the elements that are finite in both."""
    relative: float | None = None
    """The L2 norm of those differences over that of the old elements."""
    differing: int | None = None
    """How many elements have another value. One NaN equals another."""
    nonfinite: int | None = None
    """How many of those are NaN or infinite on either side."""


class Diff(msgspec.Struct, frozen=True):
    old: Version
    new: Version
    counts: dict[Status, int]
    changes: list[Change]


class DiffPage(Diff, frozen=True):
    total: int
    next: int | None


class Point(msgspec.Struct, frozen=True):
    version: int
    step: int | None
    stats: TensorStats | None
    """None if the version has no such tensor, or it cannot be read."""


class HistoryPage(msgspec.Struct, frozen=True):
    """It ends early, and may even be empty, when the call's time is up."""

    points: list[Point]
    next: int | None


class HeatMap(msgspec.Struct, frozen=True):
    """A tensor as a matrix, pooled into cells. The edges say which rows and columns each cell has."""

    version: Version
    key: str
    row_edges: list[int]
    column_edges: list[int]
    mean: list[list[float | None]]
    min: list[list[float | None]]
    max: list[list[float | None]]
    nans: list[list[int]]
    infinities: list[list[int]]


class Pending(NamedTuple):
    """The store has worked for a moment, and kept the result. The call is to be repeated with `refs`."""

    versions: list[Version]
    done: float
    """Roughly what share of the present stage."""

    @property
    def refs(self) -> list[Ref]:
        return pinned(*self.versions)


class Inspecting(Protocol):
    """The calls that look at elements. Each is short, however large the versions are."""

    def stats(self, ref: Ref, ask: StatsAsk) -> StatsPage | Pending:
        """The statistics of a version's tensors, in the tree's order."""

    def diff(self, old: Ref, new: Ref, ask: DiffAsk) -> DiffPage | Pending:
        """If `old` is just the name of `new`, it stands for the version before that one."""

    def history(self, ref: Ref, ask: HistoryAsk) -> HistoryPage:
        """One tensor's statistics in the versions of the reference's name, oldest first."""

    def heat_map(self, ref: Ref, ask: HeatMapAsk) -> HeatMap | Pending: ...


T = TypeVar("T")


def pinned(*versions: Version) -> list[Ref]:
    return [Ref(version.name, id=version.id) for version in versions]


def finished(call: Callable[..., T | Pending], refs: list[Ref], ask: object) -> T:
    """Repeat a call, on the versions that it found at first, until it is done."""
    while isinstance(answer := call(*refs, ask), Pending):
        refs = answer.refs
    return answer


def stats_pages(stats: Callable[..., StatsPage | Pending], ref: Ref, ask: StatsAsk) -> Iterator[StatsPage]:
    page: StatsPage = finished(stats, [ref], ask)
    yield page
    while page.next is not None:
        yield (page := finished(stats, pinned(page.version), _from(ask, page.next)))


def diff_pages(diff: Callable[..., DiffPage | Pending], refs: list[Ref], ask: DiffAsk) -> Iterator[DiffPage]:
    """The references are the old version's and the new one's."""
    page: DiffPage = finished(diff, refs, ask)
    yield page
    while page.next is not None:
        yield (page := finished(diff, pinned(page.old, page.new), _from(ask, page.next)))


def history_points(service: Inspecting, ref: Ref, ask: HistoryAsk) -> Iterator[Point]:
    after: int | None = ask.after
    while after is not None:
        page = service.history(ref, _from(ask, after))
        yield from page.points
        after = page.next


Ask = TypeVar("Ask", bound=_PageAsk)


def _from(ask: Ask, after: int) -> Ask:
    return msgspec.structs.replace(ask, after=after)
