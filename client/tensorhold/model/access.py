"""Tokens: what each may do, and on which names."""

import hashlib
import re
import secrets
from datetime import datetime, timedelta
from typing import Literal, get_args

import msgspec

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import check_limit
from tensorhold.model.names import check_name

Rights = Literal["monitor", "read", "write", "admin"]
RIGHTS: tuple[Rights, ...] = get_args(Rights)
"""Each includes those before it."""
SECRET_START = "th_"
_ID_DIGITS = 12
_MAX_NOTE_BYTES = 200
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_MAX_SECONDS = 36500 * _UNIT_SECONDS["d"]


def covers(prefix: str, name: str) -> bool:
    """By whole parts, so that `team/a` covers `team/a/x` and not `team/ab`. The empty prefix covers all."""
    return not prefix or name == prefix or name.startswith(f"{prefix}/")


def digest_of(secret: str) -> str:
    """A secret is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def id_of(digest: str) -> str:
    return digest[:_ID_DIGITS]


class Token(msgspec.Struct, frozen=True):
    """All that is known of a token but its secret."""

    id: str
    rights: Rights
    prefix: str
    created: datetime
    expires: datetime | None
    note: str
    state: Literal["active", "expired", "revoked"]


class NewToken(Token, frozen=True, kw_only=True):
    secret: str
    """What a client sends. It cannot be shown again."""

    def __repr__(self) -> str:
        return f"NewToken(id={self.id!r}, rights={self.rights!r}, prefix={self.prefix!r}, secret=...)"

    @staticmethod
    def of(token: Token, secret: str) -> "NewToken":
        return NewToken(**msgspec.structs.asdict(token), secret=secret)


class TokenAsk(msgspec.Struct, frozen=True):
    """The asker makes the secret and sends its digest, so that a retry is recognized."""

    digest: str
    rights: Rights
    prefix: str
    seconds: float | None
    note: str

    def __post_init__(self) -> None:
        if not re.fullmatch("[0-9a-f]{64}", self.digest):
            raise InvalidDataError("the digest of a token is 64 hexadecimal digits")
        if self.rights not in RIGHTS:
            raise InvalidDataError(f"a token's rights are one of {', '.join(RIGHTS)}, not {self.rights!r}")
        if self.prefix != "":
            check_name(self.prefix)
        if self.seconds is not None and not 0 < self.seconds <= _MAX_SECONDS:
            raise InvalidDataError(
                f"a token lasts above 0 seconds and up to 100 years, not {self.seconds:g} s"
            )
        if not (isinstance(self.note, str) and self.note.isprintable()):
            raise InvalidDataError(f"a token's note is printable text, not {self.note!r}")
        check_limit("bytes in a token's note", len(self.note.encode()), _MAX_NOTE_BYTES)


def _seconds(lifetime: object) -> float | None:
    match lifetime:
        case None:
            return None
        case timedelta():
            return lifetime.total_seconds()
        case int() | float() if not isinstance(lifetime, bool):
            return float(lifetime)
        case str() if found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhdw])", lifetime.strip()):
            return float(found[1]) * _UNIT_SECONDS[found[2]]
    raise InvalidDataError(f"a token's lifetime is like 90s, 15m, 12h, 30d or 2w, not {lifetime!r}")


def new_secret(rights: Rights, prefix: str, lifetime: object, note: str) -> tuple[str, TokenAsk]:
    secret = SECRET_START + secrets.token_urlsafe(32)
    if isinstance(prefix, str) and prefix != "/":  # which would become every name
        prefix = prefix.removesuffix("/")
    return secret, TokenAsk(digest_of(secret), rights, prefix, _seconds(lifetime), note)
