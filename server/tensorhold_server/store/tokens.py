"""Making, listing and revoking tokens. `by` is the grant of the token that asks."""

import re

import msgspec
from sqlalchemy import Connection

from tensorhold.model.access import Token, TokenAsk, covers, id_of
from tensorhold.model.errors import (
    ConflictError,
    DeniedError,
    ForbiddenError,
    InvalidDataError,
    NotFoundError,
)
from tensorhold_server.catalog import clock, grants
from tensorhold_server.catalog.grants import ROOT, Grant
from tensorhold_server.store import marks
from tensorhold_server.store.parts import Part, log


def _in_force(db: Connection, digest: str) -> Grant:
    if (grant := grants.by_digest(db, digest)) is None:
        raise DeniedError("the token is wrong")
    if grant.revoked:
        raise DeniedError("the token has been revoked")
    if grant.is_expired:
        raise DeniedError(f"the token expired on {grant.token.expires:%Y-%m-%d at %H:%M:%S} UTC")
    return grant


def _expiry(ask: TokenAsk, by: Grant, now: float) -> float | None:
    if ask.seconds is None:
        return by.expires
    if by.expires is not None and now + ask.seconds > by.expires:
        raise ForbiddenError(f"a token cannot outlast its maker, which has {by.expires - now:,.0f} s left")
    return now + ask.seconds


class Tokens(Part):
    def grant_of(self, digest: str) -> Grant:
        with self.parts.catalog.reading() as db:
            grant = _in_force(db, digest)
        self.parts.require_agreement()  # an old catalog may lack the token's revocation
        return grant

    def create_token(self, ask: TokenAsk, by: Grant = ROOT) -> Token:
        self.parts.require_agreement()
        maker = by.digest or None
        with self.parts.catalog.writing() as db:
            if maker:  # a revocation must not miss a token that is being made
                _in_force(db, maker)
            if (grant := grants.by_digest(db, ask.digest)) is None:
                now = clock.now()
                grant = Grant(
                    ask.digest, ask.rights, ask.prefix, now, _expiry(ask, by, now), ask.note, maker, 0
                )
                grants.put(db, grant)
            elif (grant.maker, grant.rights, grant.prefix) != (maker, ask.rights, ask.prefix):
                raise ConflictError("another token has this secret")
        marks.leave(self.parts, terms=[grant])
        log.info("made a token", made=id_of(grant.digest), rights=grant.rights, prefix=grant.prefix)
        return grant.token

    def tokens(self, by: Grant = ROOT) -> list[Token]:
        self.parts.require_agreement()
        with self.parts.catalog.reading() as db:
            return [grant.token for grant in grants.all_grants(db) if covers(by.prefix, grant.prefix)]

    def revoke_token(self, token_id: str, by: Grant = ROOT) -> list[Token]:
        if not re.fullmatch("[0-9a-f]{12}", token_id):  # it is not shown, since it may be a secret
            raise InvalidDataError(
                "the id of a token is 12 hexadecimal digits; the server's own changes only with a restart"
            )
        self.parts.require_agreement()
        with self.parts.catalog.writing() as db:
            known = [grant for grant in grants.all_grants(db) if covers(by.prefix, grant.prefix)]
            ended = [grant for grant in known if id_of(grant.digest) == token_id]
            if not ended:
                raise NotFoundError(f"there is no token {token_id}")
            for maker in ended:  # which grows by each one's offspring
                ended += [grant for grant in known if grant.maker == maker.digest]
            revoked = [msgspec.structs.replace(grant, revoked=1) for grant in ended]
            for grant in revoked:
                grants.put(db, grant)
        marks.leave(self.parts, terms=revoked)
        log.info("revoked tokens", revoked=",".join(id_of(grant.digest) for grant in revoked))
        return [grant.token for grant in revoked]
