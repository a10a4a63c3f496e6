"""Marks: a blob for each commit, deletion, rule, hold and token, from which a lost catalog can be rebuilt."""

from collections.abc import Iterable
from typing import Any, cast

import msgspec
from sqlalchemy import Connection

from tensorhold.model.checksums import seal, unseal
from tensorhold.model.errors import Error
from tensorhold.model.parallel import run_all
from tensorhold_server.blobs import COMMITS, TERMS, TOMBSTONES, Blobs
from tensorhold_server.catalog import grants, leases, rules, versions
from tensorhold_server.catalog.grants import Grant
from tensorhold_server.catalog.leases import Lease
from tensorhold_server.catalog.rules import Rule
from tensorhold_server.catalog.schema import VersionState
from tensorhold_server.catalog.versions import Record
from tensorhold_server.store.parts import Parts, log

Term = Rule | Lease | Grant


def leave(
    parts: Parts, committed: Iterable[Record] = (), deleted: Iterable[str] = (), terms: Iterable[Term] = ()
) -> None:
    """Mark what the catalog has just done. That stands even if this fails, so a failure is mended later."""
    try:
        write(parts.blobs, committed, deleted, terms)
    except Error as error:
        parts.marks_missing = True
        log.error("could not write a mark", error=str(error))


def catch_up(parts: Parts) -> None:
    leave(parts, deleted=[parts.displaced.get() for _ in range(parts.displaced.qsize())])
    if parts.marks_missing:
        mend(parts)


def write(
    blobs: Blobs, committed: Iterable[Record], deleted: Iterable[str], terms: Iterable[Term] = ()
) -> None:
    for term in terms:
        blobs.write_bytes(f"{TERMS}/{term.id}", seal(term), essential=True)
        if isinstance(term, Rule) and term.serial > 1:
            remove_terms(blobs, [Rule(term.name, term.serial - 1, None).id])
        if isinstance(term, Grant) and term.revoked:
            remove_terms(blobs, [msgspec.structs.replace(term, revoked=0).id])
    for record in committed:
        blobs.write_bytes(f"{COMMITS}/{record.id}", seal(record.as_committed), essential=True)
    if keys := [f"{TOMBSTONES}/{version_id}" for version_id in deleted]:
        run_all(lambda key: blobs.write_bytes(key, b"", essential=True), keys, blobs.at_once)


def mend(parts: Parts) -> None:
    """Write the marks that a crash or a failure left out."""
    parts.marks_missing = False
    try:
        marked = parts.blobs.ids(TERMS)  # before the catalog is read, so that none of them is newer than that
        with parts.catalog.reading() as db:
            terms = current_terms(db)
            states = versions.states(db)
            # A released version may be halfway through having its marks removed.
            holding = {version_id for version_id, state in states.items() if state != VersionState.RELEASED}
            unmarked = [versions.by_id(db, version_id) for version_id in holding - parts.blobs.ids(COMMITS)]
        deleted = {version_id for version_id, state in states.items() if state != VersionState.LIVE}
        # Tombstones go first, so that no deleted version is ever marked as live.
        write(parts.blobs, (), deleted - parts.blobs.ids(TOMBSTONES))
        write(parts.blobs, filter(None, unmarked), (), [terms[it] for it in terms.keys() - marked])
        remove_terms(parts.blobs, marked - terms.keys())
    except Error:
        parts.marks_missing = True
        raise


def read_commit(blobs: Blobs, version_id: str) -> Record:
    return unseal(blobs.read_bytes(f"{COMMITS}/{version_id}"), Record, f"the mark {COMMITS}/{version_id}")


def current_terms(db: Connection) -> dict[str, Term]:
    terms: list[Term] = [*rules.all_rules(db), *leases.single(db), *grants.all_grants(db)]
    return {term.id: term for term in terms}


def read_term(blobs: Blobs, term_id: str) -> Term:
    key = f"{TERMS}/{term_id}"
    term: Term = unseal(blobs.read_bytes(key), cast(Any, Term), f"the mark {key}")
    return term


def remove_terms(blobs: Blobs, ids: Iterable[str]) -> None:
    blobs.delete(f"{TERMS}/{term_id}" for term_id in ids)


def remove(blobs: Blobs, ids: list[str]) -> None:
    for folder in (COMMITS, TOMBSTONES):  # in this order: a commit without its tombstone would be live
        blobs.delete(f"{folder}/{version_id}" for version_id in ids)
