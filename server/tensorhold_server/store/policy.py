"""Which versions may go, with no I/O. Each list has the versions of one kind of one name, newest first."""

import math
from collections.abc import Sequence

import msgspec

from tensorhold.model.limits import STEPLESS_KEPT
from tensorhold.model.versions import Keep, Metrics
from tensorhold_server.catalog.schema import Health
from tensorhold_server.catalog.versions import Entry

MEMORY_ONLY_KEPT = 2
_decode_metrics = msgspec.msgpack.Decoder(Metrics).decode


def surplus_without_step(entries: Sequence[Entry]) -> list[Entry]:
    """They replace each other like a file, but one that may be the newest without NaN stays."""
    surplus, outranked = [], False
    for position, entry in enumerate(entries):
        if position >= STEPLESS_KEPT and (outranked or entry.health in (Health.NAN, Health.DAMAGED)):
            surplus.append(entry)
        outranked = outranked or entry.health == Health.HEALTHY
    return surplus


def surplus_by_rule(entries: Sequence[Entry], keep: Keep) -> list[Entry]:
    scanned = [entry for entry in entries if entry.health != Health.UNSCANNED]
    healthy = [entry for entry in scanned if entry.health == Health.HEALTHY]
    kept, steps = {entry.id for entry in scanned[:1] + healthy[:1]}, _last_steps(scanned, keep.last or 0)
    surplus = [
        entry
        for entry in scanned
        if not (entry.id in kept or entry.step in steps or (keep.every and entry.step % keep.every == 0))
    ]
    if surplus and keep.best:
        # A misspelt metric must not cost the versions that the rule was meant to keep.
        if not any(keep.best[0] in _decode_metrics(entry.metrics) for entry in scanned):
            return []
        best = _best(healthy, *keep.best)
        return [entry for entry in surplus if entry.id not in best]
    return surplus


def _last_steps(scanned: Sequence[Entry], count: int) -> set[int]:
    """A damaged version takes no place, and stays while it lies among those that do."""
    counted, steps = set[int](), set[int]()
    for entry in scanned:
        if len(counted) == count:
            break
        steps.add(entry.step)
        if entry.health != Health.DAMAGED:
            counted.add(entry.step)
    return steps


def _best(healthy: Sequence[Entry], metric: str, mode: str, count: int) -> set[str]:
    """The best version of each of the best steps. Of equals, the earlier wins."""
    values = ((_decode_metrics(entry.metrics).get(metric, math.nan), entry) for entry in healthy)
    ranked = sorted(
        (value if mode == "min" else -value, entry.number, entry.step, entry.id)
        for value, entry in values
        if not math.isnan(value)
    )
    best: dict[int, str] = {}
    for _, _, step, version_id in ranked:
        if len(best) == count:
            break
        best.setdefault(step, version_id)
    return set(best.values())
