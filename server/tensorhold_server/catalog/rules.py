"""Queries on the names' rules."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, bindparam, select

from tensorhold.model.versions import Keep
from tensorhold_server.catalog.schema import rules


class Rule(msgspec.Struct, frozen=True, tag="rule"):
    """A name's rule: its row in the catalog, and its mark in storage."""

    name: str
    serial: int
    """It counts the name's rules, so that a rebuild knows the last."""
    keep: Keep | None

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.serial} {self.name}".encode()).hexdigest()[:32]


class Due(NamedTuple):
    name: str
    pending: int
    upsets: int


_r = rules.c
_RULES = select(_r.name, _r.serial, _r.keep)
_OF = _RULES.where(_r.name == bindparam("name"))
_STIR = (
    rules.update()
    .where(_r.name == bindparam("of"))
    .values(pending=_r.pending + 1, upsets=_r.upsets + bindparam("upset"))
)


def _rule(name: str, serial: int, keep: bytes) -> Rule:
    return Rule(name, serial, msgspec.msgpack.decode(keep, type=Keep | None))


def of(db: Connection, name: str) -> Rule | None:
    row = db.execute(_OF, {"name": name}).first()
    return _rule(*row) if row else None


def keep_of(db: Connection, name: str) -> Keep | None:
    return rule.keep if (rule := of(db, name)) else None


def keeps_of(db: Connection, names: Sequence[str]) -> dict[str, Keep]:
    found = (_rule(*row) for row in db.execute(_RULES.where(_r.name.in_(names))))
    return {rule.name: rule.keep for rule in found if rule.keep}


def all_rules(db: Connection) -> list[Rule]:
    return [_rule(*row) for row in db.execute(_RULES)]


def put(db: Connection, rule: Rule) -> None:
    values = {"serial": rule.serial, "keep": msgspec.msgpack.encode(rule.keep)}
    if not db.execute(rules.update().where(_r.name == rule.name).values(values)).rowcount:
        db.execute(rules.insert(), {"name": rule.name, "pending": 0, "upsets": 0, **values})
    stir(db, rule.name, upset=True)


def change(db: Connection, name: str, keep: Keep | None) -> list[Rule]:
    """Returns the rule to mark, if it is another than before."""
    old = of(db, name)
    if keep == (old.keep if old else None):
        return []
    put(db, rule := Rule(name, old.serial + 1 if old else 1, keep))
    return [rule]


def stir(db: Connection, name: str, *, upset: bool = False) -> None:
    """Have the rule applied again. After an `upset` it may want a version that it would have let go."""
    db.execute(_STIR, {"of": name, "upset": int(upset)})


def due(db: Connection, limit: int) -> list[Due]:
    query = select(_r.name, _r.pending, _r.upsets).where(_r.pending > 0).limit(limit)
    return [Due(*row) for row in db.execute(query)]


def is_upset_since(db: Connection, seen: Due) -> bool:
    return bool(db.scalar(select(_r.upsets).where(_r.name == seen.name)) != seen.upsets)


def settle(db: Connection, seen: Due, *, finished: bool) -> Due:
    """It counts as an upset, which voids the choice of any other server that is applying the rule too."""
    left = _r.pending - (seen.pending if finished else 0)
    db.execute(rules.update().where(_r.name == seen.name).values(pending=left, upsets=_r.upsets + 1))
    return seen._replace(upsets=seen.upsets + 1)
