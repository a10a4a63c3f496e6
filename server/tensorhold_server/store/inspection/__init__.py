"""Statistics, diffs and heat maps, in calls that work for a moment and keep what they have found."""

import contextlib
import functools
import threading
from bisect import bisect_right
from collections.abc import Iterator

import msgspec
import numpy as np

from tensorhold.model.checksums import Integers
from tensorhold.model.errors import CorruptError, InvalidDataError, NotFoundError
from tensorhold.model.inspection import (
    DiffAsk,
    DiffPage,
    HeatMap,
    HeatMapAsk,
    Histogram,
    HistoryAsk,
    HistoryPage,
    Pending,
    Point,
    StatsAsk,
    StatsPage,
    TensorStats,
)
from tensorhold.model.versions import Ref
from tensorhold_server.analysis.elements import per_element, reals
from tensorhold_server.analysis.pictures import Grid, bin_counts, bin_edges
from tensorhold_server.catalog import analyses, versions
from tensorhold_server.catalog.schema import Health
from tensorhold_server.catalog.versions import Record
from tensorhold_server.store.inspection.diffs import Pairing
from tensorhold_server.store.inspection.folding import Chunk, Fold
from tensorhold_server.store.inspection.turns import Turn
from tensorhold_server.store.inspection.views import View
from tensorhold_server.store.listings import not_found
from tensorhold_server.store.parts import Part, Parts

_VIEWS_KEPT = 3
_POINTS_KEPT = 20_000
_BINS_IN_A_PAGE = 1 << 16


def _next(after: int, count: int, total: int) -> int | None:
    return after + count if after + count < total else None


class Inspection(Part):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._turn_lock = threading.Lock()
        self._views = functools.lru_cache(_VIEWS_KEPT)(functools.partial(View, parts))
        # Apart, so that a walk through many versions does not push out those that are being looked at.
        self._passing_views = functools.lru_cache(1)(functools.partial(View, parts))
        self._pairings = functools.lru_cache(1)(Pairing)
        self._points: dict[tuple[str, str], TensorStats] = {}

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Turn]:
        self.parts.require_agreement()
        with contextlib.closing(Turn(self._turn_lock, self.parts.activity)) as turn:
            yield turn

    def _inspected(self, ref: Ref) -> Record:
        if ref.healthy:
            raise InvalidDataError("a version to inspect is chosen by its number or step, not by its health")
        with self.parts.catalog.reading() as db:
            if (record := versions.find(db, ref)) is None:
                raise not_found(db, ref)
        self.parts.activity.touch(record.id)
        return record

    def stats(self, ref: Ref, ask: StatsAsk) -> StatsPage | Pending:
        with self._turn() as turn:
            record = self._inspected(ref)
            view, version = self._views(record.as_committed), self.parts.version(record)
            positions, tensors = view.chosen_tensors(ask.keys, ask.contains)
            if ask.nan:
                if record.health != Health.HEALTHY and (done := view.measure(tensors, turn)) is not None:
                    return Pending([version], done)
                with_nan = view.has_nan(tensors)
                positions, tensors = positions[with_nan], tensors[with_nan]
            page = slice(ask.after, ask.after + min(ask.limit, _BINS_IN_A_PAGE // max(ask.bins, 1)))
            if (done := view.measure(tensors[page], turn)) is not None:
                return Pending([version], done)
            found = [
                view.stats(view.leaves.keys[at], tensor, view.leaves.ranks[at])
                for at, tensor in zip(positions[page].tolist(), tensors[page].tolist(), strict=True)
            ]
            if ask.bins and (done := _add_histograms(view, tensors[page], found, ask.bins, turn)) is not None:
                return Pending([version], done)
        return StatsPage(version, len(tensors), _next(ask.after, len(found), len(tensors)), found)

    def diff(self, old: Ref, new: Ref, ask: DiffAsk) -> DiffPage | Pending:
        with self._turn() as turn:
            after = self._inspected(new)
            if old == Ref(new.name):
                with self.parts.catalog.reading() as db:
                    if (number := analyses.number_before(db, new.name, after.number)) is None:
                        raise NotFoundError(
                            f"there is no version before {after.version.label} to compare it with"
                        )
                old = Ref(new.name, number)
            records = self._inspected(old), after
            found = self._pairings(*(self._views(it.as_committed) for it in records)).compare(ask, turn)
        was, now = map(self.parts.version, records)
        if isinstance(found, float):
            return Pending([was, now], found)
        counts, total, changes = found
        return DiffPage(was, now, counts, changes, total, _next(ask.after, len(changes), total))

    def heat_map(self, ref: Ref, ask: HeatMapAsk) -> HeatMap | Pending:
        with self._turn() as turn:
            record = self._inspected(ref)
            view, version = self._views(record.as_committed), self.parts.version(record)
            tensor = view.tensor_at(ask.key)
            spec = view.manifest.tensors[tensor]
            grid = Grid(spec.shape, numbers := per_element(spec.dtype), ask.cells)
            done = Fold(f"heat map {ask.cells}", [(view, np.array([tensor]))]).run(
                grid.cells, lambda chunk: grid.add(chunk.offset * numbers, reals(*chunk.sides[0])), turn
            )
        if done is not None:
            return Pending([version], done)
        layers = {name: layer.tolist() for name, layer in grid.layers().items()}
        return HeatMap(version, ask.key, grid.row_edges.tolist(), grid.column_edges.tolist(), **layers)

    def history(self, ref: Ref, ask: HistoryAsk) -> HistoryPage:
        with self._turn() as turn:
            with self.parts.catalog.reading() as db:
                if not (numbers := analyses.version_numbers(db, ref.name)):
                    raise not_found(db, Ref(ref.name))
            if 0 < ask.sample < len(numbers):
                numbers = [numbers[round(at)] for at in np.linspace(len(numbers) - 1, 0, ask.sample)[::-1]]
            points: list[Point] = []
            after = ask.after
            for number in numbers[bisect_right(numbers, after) :]:
                if after > ask.after and (len(points) == ask.limit or turn.is_over):
                    return HistoryPage(points, after)
                with self.parts.catalog.reading() as db:
                    record = versions.find(db, Ref(ref.name, number))
                if record:
                    if (point := self._point(record, ask.key, turn)) is None:
                        return HistoryPage(points, after)
                    points.append(point)
                after = number
        return HistoryPage(points, None)

    def _point(self, record: Record, key: str, turn: Turn) -> Point | None:
        """None if the turn ends first."""
        if (found := self._points.get((record.id, key))) is None:
            # One version that lacks the tensor, or is damaged or lost, must not hide the others.
            with contextlib.suppress(NotFoundError, InvalidDataError, CorruptError):
                view = self._passing_views(record.as_committed)
                tensor = view.tensor_at(key)
                if view.measure(np.array([tensor]), turn) is not None:
                    return None
                if len(self._points) >= _POINTS_KEPT:
                    self._points.clear()
                found = self._points[record.id, key] = view.stats(key, tensor)
        return Point(record.number, record.step, found)


def _add_histograms(
    view: View, tensors: Integers, found: list[TensorStats], bins: int, turn: Turn
) -> float | None:
    """Returns the share that is done, if the turn ends first."""
    edges = [bin_edges(float(it.min or 0), float(it.max or 0), bins) for it in found]
    counts = np.zeros((len(found), bins), np.int64)

    def add(chunk: Chunk) -> None:
        dtype, data = chunk.sides[0]
        runs = np.split(reals(dtype, data), chunk.starts[1:] * per_element(dtype))
        for item, values in zip(chunk.items.tolist(), runs, strict=True):
            counts[item, : len(edges[item]) - 1] += bin_counts(values, edges[item])

    if (done := Fold(f"histogram {bins}", [(view, tensors)]).run(counts, add, turn)) is None:
        for at, stats in enumerate(found):
            histogram = Histogram(edges[at].tolist(), counts[at, : len(edges[at]) - 1].tolist())
            found[at] = msgspec.structs.replace(
                stats, histogram=Histogram([], []) if stats.min is None else histogram
            )
    return done
