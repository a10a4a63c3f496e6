"""Whether a version has NaN or is damaged. What is found is kept with the pack, for all that share it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorhold.model.errors import CorruptError, InvalidDataError
from tensorhold.model.manifest import Manifest, PackUse, from_column
from tensorhold.model.parallel import run_all
from tensorhold_server.analysis.nans import has_nan, kind_of
from tensorhold_server.catalog import clock, health, versions
from tensorhold_server.catalog.schema import Health
from tensorhold_server.catalog.versions import Kind, Record
from tensorhold_server.store import marks
from tensorhold_server.store.blocks import checked_blocks
from tensorhold_server.store.measuring import Meter, dtype_codes
from tensorhold_server.store.parts import Parts, log, pack_key
from tensorhold_server.store.retention import displace

_UNKNOWN, _CLEAN, _NAN = range(3)
"""A pack's findings have one of these for each record, for each kind of float that it was read as."""
_MEASURING_SECONDS = 2.0
"""The scan takes statistics as it goes until a version is this old. After that the verdict comes first."""
_KEYS_KEPT = 10
_KEY_CHARACTERS = 1000


class _Result(NamedTuple):
    key: str
    damaged: list[int]
    with_nan: list[int]
    """Both are tensors."""
    findings: dict[str, bytes] | None
    """If there are new ones."""
    meter: Meter | None
    """If it has new statistics."""


def is_free_of_nan(manifest: Manifest, pack: bytes) -> bool:
    """For a version of one small pack, which is at hand."""
    for use in manifest.packs:
        starts = use.index.layout.starts[use.records]
        for tensor, start, size in zip(
            use.tensors.tolist(), starts.tolist(), use.sizes.tolist(), strict=True
        ):
            if has_nan(kind_of(manifest.tensors[tensor].dtype), memoryview(pack)[start : start + size]):
                return False
    return True


class Examination:
    """In the background, with a `pace`, it reads only what has no findings. Otherwise it reads all."""

    def __init__(self, parts: Parts, record: Record, pace: Callable[[], None] | None = None) -> None:
        self._parts = parts
        self._record = record
        self._pace = pace
        self.packs: list[PackUse] = []
        self.verdict: Health | None = None
        self.packs_measured = 0
        self.may_acquit = True
        """Whether a verdict of health is kept. It is not if packs were passed over on a reader's word."""
        try:
            self._manifest = parts.manifest(record)
            self.packs = self._manifest.packs
        except (CorruptError, InvalidDataError):
            self._conclude([], Health.DAMAGED, [])

    def read(self, first: int, count: int) -> None:
        """Read some packs at once. The first fault, or else the last pack, brings the verdict."""
        results = run_all(self._read_pack, self.packs[first : first + count], count)
        if damaged := [tensor for result in results for tensor in result.damaged]:
            self._conclude(results, Health.DAMAGED, damaged)
        elif with_nan := [tensor for result in results for tensor in result.with_nan]:
            self._conclude(results, Health.NAN, with_nan)
        else:
            self._conclude(results, Health.HEALTHY if first + count >= len(self.packs) else None, [])

    @cached_property
    def _kinds(self) -> np.ndarray:
        return np.array([kind_of(spec.dtype) for spec in self._manifest.specs])

    @cached_property
    def _dtype_codes(self) -> np.ndarray:
        return dtype_codes(self._manifest)

    def _meter(self, use: PackUse) -> Meter | None:
        if not self._pace or clock.now() - self._record.created > _MEASURING_SECONDS:
            return None
        self.packs_measured += 1
        meter = Meter(self._parts, use.index, use.records, self._dtype_codes[use.tensors])
        return meter if meter.missing else None

    def _read_pack(self, use: PackUse) -> _Result:
        key, count = pack_key(use.index.id), len(use.index.layout.sizes)
        with self._parts.catalog.reading() as db:
            known = health.findings(db, key)
        kinds = self._kinds[from_column(self._manifest.spec_column)[use.tensors]]
        found: dict[str, bytearray] = {}
        untested: dict[int, list[str]] = {}
        for kind, record in zip(kinds.tolist(), use.records.tolist(), strict=True):
            if kind not in found:
                found[kind] = bytearray(known.get(kind, bytes(count)))
            if found[kind][record] == _UNKNOWN:
                found[kind][record] = _CLEAN
                untested.setdefault(record, []).append(kind)
        meter = self._meter(use)
        wanted = (
            np.array([*untested, *(meter.missing if meter else ())], np.int64) if self._pace else use.records
        )
        damaged = set()
        for record, block in checked_blocks(self._parts, self._record, use.index, wanted, self._pace):
            if block is None:
                damaged.add(record)
                continue
            for kind in untested.get(record, ()):
                if has_nan(kind, block):
                    found[kind][record] = _NAN
            if meter:
                meter.feed(record, block)
        with_nan = np.zeros(len(kinds), bool)
        for kind, column in found.items():
            with_nan |= (kinds == kind) & (np.frombuffer(column, np.uint8)[use.records] == _NAN)
        return _Result(
            key,
            use.tensors[np.isin(use.records, list(damaged))].tolist(),
            use.tensors[with_nan].tolist(),
            known | {kind: bytes(column) for kind, column in found.items()} if untested else None,
            meter,
        )

    def _conclude(self, results: Sequence[_Result], verdict: Health | None, faulty: list[int]) -> None:
        record, self.verdict = self._record, verdict
        if verdict == Health.HEALTHY and not self.may_acquit:
            verdict = None
        is_news = verdict not in (None, record.health)
        if not (is_news or any(result.findings or result.damaged or result.meter for result in results)):
            return
        keys = (
            [key[:_KEY_CHARACTERS] for key in self._manifest.keys_of(faulty)[:_KEYS_KEPT]] if faulty else []
        )
        with self._parts.catalog.writing() as db:
            for result in results:
                if result.damaged:
                    health.suspect(db, result.key)
                    continue
                if result.findings:
                    health.set_findings(db, result.key, result.findings)
                if result.meter:
                    result.meter.keep(db)
            if verdict is not None:
                health.set_verdict(db, record, verdict, keys)
            # The memory of a deleted version is freed at once, even under the scan.
            is_news = is_news and versions.is_live(db, record.id)
            displaced = (
                displace(self._parts, db, record.name, Kind.of(record), clock.now()) if is_news else []
            )
        marks.leave(self._parts, deleted=displaced)
        if is_news and verdict in (Health.NAN, Health.DAMAGED):
            log.warning("unhealthy", name=record.name, version=record.number, why=verdict.name, keys=keys)
