"""The search for the newest healthy version, a moment at a time.

It reads every byte again, since damage may have come after the scan. Only NaN is taken on trust.
"""

import time

from sqlalchemy import Connection

from tensorhold.model.errors import Error, InvalidDataError, UnhealthyError
from tensorhold.model.service import Search
from tensorhold.model.versions import Ref, Version, faults_of, whole_number
from tensorhold_server.catalog import versions
from tensorhold_server.catalog.schema import Health
from tensorhold_server.store.examination import Examination
from tensorhold_server.store.listings import not_found
from tensorhold_server.store.parts import Parts

ROUND_SECONDS = 0.25
_PACKS_AT_ONCE = 4
_SKIPPED_TOLD = 100


def search_on(parts: Parts, ref: Ref, search: Search, is_trusted: bool) -> Search:
    parts.require_agreement()
    for number in search.rejected:
        whole_number("a rejected version", number, 1)
    with parts.catalog.reading(at_one_moment=True) as db:
        # It stays with its candidate, or a stream of commits could keep it from ever finishing.
        record = versions.find(db, Ref(ref.name, id=search.candidate)) if search.candidate else None
        if record and record.health == Health.NAN:  # in a pack that the cursor may have passed
            record = None
        position = search.packs_read if record else 0
        record = record or versions.newest_without_nan(db, ref, search.rejected)
        if record is None:
            raise _nothing_healthy(parts, db, ref)
    with parts.activity.on(record.id):
        examination, deadline = Examination(parts, record), time.monotonic() + ROUND_SECONDS
        if position and examination.verdict is None and not 0 < position < len(examination.packs):
            raise InvalidDataError(
                f"a search cannot go on at pack {position:,} of {len(examination.packs):,}"
            )
        examination.may_acquit = is_trusted or not position
        while examination.verdict is None:
            examination.read(position, _PACKS_AT_ONCE)
            position += _PACKS_AT_ONCE
            if examination.verdict is None and time.monotonic() >= deadline:
                return Search(record.id, position, search.rejected)
        if examination.verdict != Health.HEALTHY:
            return Search(rejected=[*search.rejected, record.number])
        with parts.catalog.reading() as db:
            found = versions.by_id(db, record.id) or record
            return Search(found=parts.version(found), skipped=_unhealthy(parts, db, ref, record.number))


def _unhealthy(parts: Parts, db: Connection, ref: Ref, after: int) -> list[Version]:
    return [parts.version(record) for record in versions.unhealthy(db, ref, after, _SKIPPED_TOLD)]


def _nothing_healthy(parts: Parts, db: Connection, ref: Ref) -> Error:
    plain = Ref(ref.name, ref.version, ref.step)
    if versions.find(db, plain) is None:
        return not_found(db, plain)
    asked = "" if plain == Ref(ref.name) else " of those asked for"
    return UnhealthyError(
        f"{ref.name!r} has no healthy version{asked}: {faults_of(_unhealthy(parts, db, ref, 0))}"
    )
