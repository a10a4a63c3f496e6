"""`save` and `load` on `th://` names, through a client made from the environment."""

import functools
import os
import re
from typing import Any

from tensorhold.client import SCHEME, Client
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.versions import Version


def save(obj: Any, path: str, **options: Any) -> Version:
    """Store a tensor or a tree as the next version of `th://NAME`. The options are `Client.save`'s."""
    return _client_for(path).save(obj, path, **options)


def load(path: str, **options: Any) -> Any:
    """Give back what was saved to `th://NAME`. The options are `Client.load`'s."""
    return _client_for(path).load(path, **options)


@functools.lru_cache(maxsize=8)
def _client(url: str | None, token: str | None) -> Client:
    return Client(url, token=token)


def _client_for(path: object) -> Client:
    if isinstance(path, str) and path.startswith(SCHEME):
        return _client(os.environ.get("TENSORHOLD_URL"), os.environ.get("TENSORHOLD_TOKEN"))
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if text.lower().startswith("th:"):
        raise InvalidDataError(
            f"{text!r} is not th://NAME; pass a str, since pathlib drops one of the slashes"
        )
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", text):
        raise InvalidDataError(f"{text!r} is not th://NAME; the server's address goes in TENSORHOLD_URL")
    raise UnsupportedError("only th://NAME can be saved to and loaded from, not a local file or buffer")
