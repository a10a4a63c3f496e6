"""Rules and holds: setting them, and deleting what they do not keep."""

from collections.abc import Sequence

from sqlalchemy import Connection

from tensorhold.model.names import check_name
from tensorhold.model.versions import Keep, Ref, fresh_id
from tensorhold.model.watching import Hold, hold_seconds
from tensorhold_server.catalog import clock, leases, rules, versions
from tensorhold_server.catalog.leases import Lease
from tensorhold_server.catalog.schema import VersionState
from tensorhold_server.catalog.versions import Entry, Kind, Record
from tensorhold_server.store import marks, policy
from tensorhold_server.store.listings import not_found
from tensorhold_server.store.parts import Part, Parts, log

_NAMES_AT_ONCE = 50
_BATCH = 500


class Retention(Part):
    def rule(self, name: str) -> Keep | None:
        check_name(name)
        self.parts.require_agreement()
        with self.parts.catalog.reading() as db:
            return rules.keep_of(db, name)

    def set_rule(self, name: str, keep: Keep | None) -> None:
        check_name(name)
        self.parts.require_agreement()
        with self.parts.catalog.writing() as db:
            changed = rules.change(db, name, keep)
        marks.leave(self.parts, terms=changed)
        self.parts.garbage_waiting.set()

    def hold(self, ref: Ref, seconds: float) -> Hold:
        self.parts.require_agreement()
        with self.parts.catalog.writing() as db:
            if (record := versions.find(db, ref)) is None or not versions.is_live(db, record.id):
                raise not_found(db, ref)
            lease = lease_on(db, record, hold_seconds(seconds))
        marks.leave(self.parts, terms=[lease])
        return lease.hold

    def release(self, name: str, hold_id: str) -> None:
        self.parts.require_agreement()
        with self.parts.catalog.writing() as db:
            lease = leases.by_id(db, hold_id)
            if lease and lease.name == name:  # the collector does the rest, as for any that has run out
                leases.put(db, Lease(lease.id, name, lease.number, lease.onward, 0))
        self.parts.garbage_waiting.set()


def lease_on(db: Connection, record: Record, seconds: float) -> Lease:
    leases.put(db, lease := Lease(fresh_id(), record.name, record.number, 0, clock.now() + seconds))
    return lease


def displace(parts: Parts, db: Connection, name: str, kind: Kind, now: float) -> list[str]:
    """Delete what later versions have replaced. Returns the ids, which need tombstones."""
    if kind is Kind.STEPPED:
        return []
    entries = versions.entries(db, name, kind)
    is_stepless = kind is Kind.STEPLESS
    surplus = policy.surplus_without_step(entries) if is_stepless else entries[policy.MEMORY_ONLY_KEPT :]
    return _delete(parts, db, _unheld(db, name, surplus, now), now)


def expire_holds(parts: Parts, now: float) -> int:
    with parts.catalog.reading() as db:
        if not leases.due(db, now, 1):
            return 0
    deleted: list[str] = []
    with parts.catalog.writing() as db:
        due = leases.due(db, now, _BATCH)
        for lease in due:
            leases.remove(db, lease.name, lease.id)
        for name in {lease.name for lease in due}:
            rules.stir(db, name)
            for kind in Kind:
                deleted += displace(parts, db, name, kind, now)
    marks.leave(parts, deleted=deleted)
    marks.remove_terms(parts.blobs, [lease.id for lease in due if not lease.onward])
    return len(due)


def enforce_rules(parts: Parts, now: float) -> bool:
    """Apply the rules of some names on which something has changed. Returns whether there is more to do."""
    with parts.catalog.reading() as db:
        due = rules.due(db, _NAMES_AT_ONCE)
    begun, parts.rotating = parts.rotating, {}
    unfinished = [_enforce(parts, *_choice(parts, each, begun.get(each.name)), now) for each in due]
    return any(unfinished) or len(due) == _NAMES_AT_ONCE


def _choice(
    parts: Parts, due: rules.Due, begun: tuple[rules.Due, list[Entry]] | None
) -> tuple[rules.Due, list[Entry]]:
    """A name may have 100,000 versions, so saves do not wait for the choice, and one serves all batches."""
    if begun and begun[0].upsets == due.upsets:
        return begun
    with parts.catalog.reading(at_one_moment=True) as db:
        keep = rules.keep_of(db, due.name)
        return due, policy.surplus_by_rule(versions.entries(db, due.name, Kind.STEPPED), keep) if keep else []


def _enforce(parts: Parts, due: rules.Due, surplus: list[Entry], now: float) -> bool:
    with parts.catalog.writing() as db:
        if rules.is_upset_since(db, due):
            return True
        batch, keep = _unheld(db, due.name, surplus[-_BATCH:], now), rules.keep_of(db, due.name)
        del surplus[-_BATCH:]
        deleted = _delete(parts, db, batch, now)
        due = rules.settle(db, due, finished=not surplus)
    if surplus:
        parts.rotating[due.name] = due, surplus
    if deleted:
        marks.leave(parts, deleted=deleted)
        log.info("rotated out", name=due.name, versions=[it.number for it in batch], rule=keep)
    return bool(surplus)


def _unheld(db: Connection, name: str, entries: list[Entry], now: float) -> list[Entry]:
    if not entries:
        return []
    is_held = leases.covering(db, name, now)
    return [entry for entry in entries if not is_held(entry.number)]


def _delete(parts: Parts, db: Connection, entries: Sequence[Entry], now: float) -> list[str]:
    ids = [entry.id for entry in entries]
    versions.move(db, ids, VersionState.DELETED, now + parts.settings.read_grace)
    return ids
