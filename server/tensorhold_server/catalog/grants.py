"""Queries on tokens, of which only a digest is kept."""

from datetime import UTC, datetime

import msgspec
from sqlalchemy import Connection, bindparam, select

from tensorhold.model.access import Rights, Token, digest_of, id_of
from tensorhold_server.catalog import clock
from tensorhold_server.catalog.schema import tokens


class Grant(msgspec.Struct, frozen=True, tag="token"):
    """What a token may do: its row in the catalog, and its mark in storage."""

    digest: str
    rights: Rights
    prefix: str
    created: float
    expires: float | None
    note: str
    maker: str | None
    revoked: int

    @property
    def id(self) -> str:
        """Of its mark. A revocation is a mark of its own."""
        return digest_of(f"{self.revoked} {self.digest}")[:32]

    @property
    def is_expired(self) -> bool:
        return self.expires is not None and self.expires <= clock.now()

    @property
    def token(self) -> Token:
        return Token(
            id_of(self.digest),
            self.rights,
            self.prefix,
            datetime.fromtimestamp(self.created, UTC),
            None if self.expires is None else datetime.fromtimestamp(self.expires, UTC),
            self.note,
            "revoked" if self.revoked else "expired" if self.is_expired else "active",
        )


ROOT = Grant("", "admin", "", 0, None, "", None, 0)
"""That of the server's own token, which is in no catalog."""

_t = tokens.c
_GRANTS = select(*(_t[field] for field in Grant.__struct_fields__))
_BY_DIGEST = _GRANTS.where(_t.digest == bindparam("digest"))


def by_digest(db: Connection, digest: str) -> Grant | None:
    row = db.execute(_BY_DIGEST, {"digest": digest}).first()
    return Grant(*row) if row else None


def all_grants(db: Connection) -> list[Grant]:
    return [Grant(*row) for row in db.execute(_GRANTS.order_by(_t.created))]


def is_news(db: Connection, grant: Grant) -> bool:
    known = by_digest(db, grant.digest)
    return known is None or known.revoked < grant.revoked


def put(db: Connection, grant: Grant) -> None:
    db.execute(tokens.delete().where(_t.digest == grant.digest))
    db.execute(tokens.insert(), msgspec.structs.asdict(grant))
