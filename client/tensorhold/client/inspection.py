"""The calls that look into versions without downloading them."""

from collections.abc import Iterable

from tensorhold.client.base import BaseClient, bare_name
from tensorhold.model import inspection
from tensorhold.model.inspection import Diff, HeatMap, Order, Point, TensorStats
from tensorhold.model.keys import Patterns
from tensorhold.model.versions import Ref


def _patterns(keys: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if keys is None else tuple(Patterns(keys).texts)


class InspectionCalls(BaseClient):
    def stats(
        self,
        name: str,
        *,
        version: int | None = None,
        step: int | None = None,
        keys: str | Iterable[str] | None = None,
        nan: bool = False,
        bins: int = 0,
    ) -> list[TensorStats]:
        """The statistics of each tensor of a version, by default the latest, in the tree's order.

        Args:
            keys: Only these keys, subtrees or globs.
            nan: Only the tensors that have NaN.
            bins: Add a histogram with so many bins, for which the server reads the tensors.
        """
        ask = inspection.StatsAsk(keys=_patterns(keys), nan=bool(nan), bins=bins)
        pages = inspection.stats_pages(self._service().stats, Ref(bare_name(name), version, step), ask)
        return [tensor for page in pages for tensor in page.tensors]

    def diff(
        self,
        old: str,
        new: str | None = None,
        *,
        old_version: int | None = None,
        old_step: int | None = None,
        version: int | None = None,
        step: int | None = None,
        keys: str | Iterable[str] | None = None,
        order: Order = "relative",
        unchanged: bool = False,
    ) -> Diff:
        """Compare the latest versions of two names, or a name's latest version with the one before it.

        Args:
            old_version: This, or `old_step`, chooses the old version.
            version: This, or `step`, chooses the new one.
            keys: Only these keys, subtrees or globs.
            order: The largest "relative" or "absolute" change first, or that of the "tree".
            unchanged: List what is unchanged too, rather than just count it.
        """
        first, *rest = inspection.diff_pages(
            self._service().diff,
            [
                Ref(bare_name(old), old_version, old_step),
                Ref(bare_name(old if new is None else new), version, step),
            ],
            inspection.DiffAsk(keys=_patterns(keys), order=order, unchanged=bool(unchanged)),
        )
        return Diff(
            first.old, first.new, first.counts, [it for page in (first, *rest) for it in page.changes]
        )

    def history(self, name: str, key: str = "", *, sample: int = 0) -> list[Point]:
        """One tensor's statistics in each version of a name, or in `sample` versions spread evenly."""
        ask = inspection.HistoryAsk(key=key, sample=sample)
        return list(inspection.history_points(self._service(), Ref(bare_name(name)), ask))

    def heat_map(
        self,
        name: str,
        key: str = "",
        *,
        version: int | None = None,
        step: int | None = None,
        cells: int = 128,
    ) -> HeatMap:
        """A tensor as a matrix, pooled by the server into at most `cells` cells on each side."""
        ref, ask = Ref(bare_name(name), version, step), inspection.HeatMapAsk(key, cells)
        return inspection.finished(self._service().heat_map, [ref], ask)
