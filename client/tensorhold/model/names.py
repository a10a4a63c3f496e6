"""The rules for names."""

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import MAX_NAME_BYTES, check_limit

# These mean something else in a URL or a glob. U+FFFD is what any undecodable byte turns into.
_RESERVED = frozenset("?#*\\\ufffd")


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise InvalidDataError(f"a name is a string, not a {type(name).__name__}")
    check_limit("bytes in a name", len(name.encode(errors="replace")), MAX_NAME_BYTES)
    if why := _fault(name):
        raise InvalidDataError(f"{name!r} is not a valid name: {why}")


def _fault(name: str) -> str | None:
    if not name:
        return "it is empty"
    if not name.isprintable() or not _RESERVED.isdisjoint(name):
        found = next(char for char in name if char in _RESERVED or not char.isprintable())
        return f"it contains {found!r}"
    for part in name.split("/"):
        if not part:
            return "it starts or ends with '/', or has two in a row"
        if part in (".", ".."):
            return f"{part!r} cannot be a part of it"
        if part != part.strip():
            return "a part of it starts or ends with a space"
    return None
