"""The statistics of a pack's records. They are kept with the pack, for all versions that share it."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from sqlalchemy import Connection

from tensorhold.model.checksums import Integers
from tensorhold.model.dtypes import WIDTHS
from tensorhold.model.limits import KIB
from tensorhold.model.manifest import Manifest, PackIndex, from_column, to_column
from tensorhold_server.analysis.elements import CHUNK_ELEMENTS, DTYPES, Array
from tensorhold_server.analysis.moments import measure, merge, row_type
from tensorhold_server.catalog import analyses
from tensorhold_server.catalog.versions import Record
from tensorhold_server.store.blocks import checked_blocks
from tensorhold_server.store.parts import Parts, pack_key

_GATHER_BYTES = 128 * KIB
"""Smaller blocks are measured together, because NumPy's calls would cost more than the copy."""
_ONE_RUN = np.zeros(1, np.int64)


def dtype_codes(manifest: Manifest) -> Array:
    """For each tensor, the position of its dtype in DTYPES."""
    codes = np.array([DTYPES.index(spec.dtype) for spec in manifest.specs], np.uint8)
    return codes[from_column(manifest.spec_column)]


def by_dtype(codes: Array) -> Iterator[tuple[str, Array]]:
    """Each dtype among these, with a mask of where it is."""
    return ((DTYPES[code], codes == code) for code in np.unique(codes).tolist())


class Meter:
    """Gets the statistics of some records, each as a dtype, from the catalog or else from their blocks."""

    def __init__(self, parts: Parts, index: PackIndex, records: Integers, codes: Array) -> None:
        self._parts, self._index, self._key = parts, index, pack_key(index.id)
        with parts.catalog.reading() as db:
            self._known = analyses.moments(db, self._key)
        self.missing: dict[int, list[str]] = {}
        """The dtypes as which each record is still to be measured."""
        for dtype, mask in by_dtype(codes):
            for record in np.setdiff1d(records[mask], self._kept(dtype)[0]).tolist():
                self.missing.setdefault(record, []).append(dtype)
        self._owners: defaultdict[str, list[int]] = defaultdict(list)
        self._rows: defaultdict[str, list[Array]] = defaultdict(list)
        self._gathered: defaultdict[str, tuple[list[int], list[int], bytearray]] = defaultdict(
            lambda: ([], [], bytearray())
        )

    def _kept(self, dtype: str) -> tuple[Integers, Array]:
        records, rows = self._known.get(dtype, (b"", b""))
        return from_column(records), np.frombuffer(rows, row_type(dtype))

    def feed(self, record: int, block: memoryview) -> None:
        for dtype in self.missing.get(record, ()):
            step = 2 * CHUNK_ELEMENTS * WIDTHS[dtype]
            if len(block) >= _GATHER_BYTES:
                for start in range(0, len(block), step):
                    self._measure(dtype, [record], block[start : start + step], _ONE_RUN)
                continue
            owners, starts, data = self._gathered[dtype]
            owners.append(record)
            starts.append(len(data))
            data += block
            if len(data) >= step // 2:
                self._flush(dtype)

    def _flush(self, dtype: str) -> None:
        owners, starts, data = self._gathered.pop(dtype)
        self._measure(dtype, owners, memoryview(data), np.array(starts) // WIDTHS[dtype])

    def _measure(self, dtype: str, owners: list[int], data: memoryview, starts: Integers) -> None:
        self._owners[dtype] += owners
        self._rows[dtype].append(measure(dtype, data, starts))

    def keep(self, db: Connection) -> None:
        """Store what was measured, once every block of the missing records has been fed."""
        for dtype in list(self._gathered):
            self._flush(dtype)
        # Another thread or server may have added other records meanwhile.
        self._known |= analyses.moments(db, self._key)
        for dtype, measured in self._rows.items():
            rows = np.frombuffer(b"".join(it.tobytes() for it in measured), row_type(dtype))
            records, rows = map(
                np.concatenate,
                zip(self._kept(dtype), merge(np.array(self._owners[dtype]), rows), strict=True),
            )
            records, firsts = np.unique(records, return_index=True)
            self._known[dtype] = (to_column(records), rows[firsts].tobytes())
        analyses.set_moments(db, self._key, self._known)

    def read(self, version: Record, pace: Callable[[], None]) -> int | None:
        """Measure and keep the missing records. Returns one that is damaged, if that stopped it."""
        parts = self._parts
        for record, block in checked_blocks(parts, version, self._index, np.array(list(self.missing)), pace):
            if block is None:
                return record
            self.feed(record, block)
        with parts.catalog.writing() as db:
            self.keep(db)
        return None

    def rows(self, dtype: str, records: Integers) -> Array:
        known, rows = self._kept(dtype)
        return rows[np.searchsorted(known, records)]


def measure_rest(parts: Parts, version: Record, pace: Callable[[], None]) -> Iterator[None]:
    """Measure whatever of a version is not yet, with a pause after each pack."""
    manifest = parts.manifest(version)
    codes = dtype_codes(manifest)
    for use in manifest.packs:
        meter = Meter(parts, use.index, use.records, codes[use.tensors])
        if meter.missing:
            meter.read(version, pace)  # damage is for the scan and for readers to report
        yield
