"""Queries on the servers of a cluster, what they were seen working on, and the storage that they share."""

from collections.abc import Mapping

from sqlalchemy import Connection, bindparam, func, select

from tensorhold_server.catalog.schema import identity, servers, sightings

_s = sightings.c
_BEAT = servers.update().where(servers.c.id == bindparam("of"))
_DROP_SIGHTING = sightings.delete().where(
    _s.server == bindparam("server"), _s.subject == bindparam("subject")
)
_LAST_SEEN = select(func.max(_s.seen)).where(
    _s.subject == bindparam("subject"), _s.server != bindparam("but")
)


def report(db: Connection, server: str, now: float, seen: Mapping[str, float]) -> None:
    """A server tells all that it has worked on, up to now."""
    if not db.execute(_BEAT, {"of": server, "reported": now}).rowcount:
        db.execute(servers.insert(), {"id": server, "reported": now})
    if seen:
        db.execute(_DROP_SIGHTING, [{"server": server, "subject": subject} for subject in seen])
        db.execute(
            sightings.insert(), [{"server": server, "subject": it, "seen": at} for it, at in seen.items()]
        )


def oldest_report(db: Connection, but: str) -> float | None:
    oldest: float | None = db.scalar(select(func.min(servers.c.reported)).where(servers.c.id != but))
    return oldest


def remove(db: Connection, server: str) -> None:
    db.execute(servers.delete().where(servers.c.id == server))


def remove_silent(db: Connection, since: float) -> None:
    db.execute(servers.delete().where(servers.c.reported < since))


def last_seen(db: Connection, subject: str, but: str) -> float:
    return db.scalar(_LAST_SEEN, {"subject": subject, "but": but}) or 0


def oldest_sighting(db: Connection) -> float | None:
    oldest: float | None = db.scalar(select(func.min(_s.seen)))
    return oldest


def forget_sightings(db: Connection, before: float) -> None:
    db.execute(sightings.delete().where(_s.seen < before))


def storage_id(db: Connection) -> str | None:
    known: str | None = db.scalar(select(identity.c.id))
    return known


def set_storage_id(db: Connection, value: str) -> None:
    db.execute(identity.insert(), {"id": value})
