"""The store as one token may use it. Every request of either port goes through this."""

import functools
import time
from concurrent.futures import Future
from typing import Any

from tensorhold.model import keys
from tensorhold.model.access import RIGHTS, Rights, covers
from tensorhold.model.errors import ForbiddenError, NoVersionError
from tensorhold.model.places import Sharing
from tensorhold.model.service import Search
from tensorhold.model.versions import Ref
from tensorhold.model.watching import Watch
from tensorhold_server.catalog.grants import ROOT, Grant
from tensorhold_server.handling.needs import needs_of
from tensorhold_server.store import Store
from tensorhold_server.store.listings import UnknownNameError

_TRUSTED_SECONDS = 1.0
"""A request that goes on for longer has its token checked again, so that a revocation ends a stream."""
_SUGGESTED_FROM = 500
_FILTERED = ("names", "events", "census", "summaries", "open_uploads")
_ON_BEHALF = ("create_token", "tokens", "revoke_token")


class Guard:
    """It has the methods of `Store`, with their arguments given by position."""

    def __init__(self, store: Store, grant: Grant) -> None:
        self.parts = store.parts
        self._store = store
        self._grant = grant
        self._checked = time.monotonic()

    def __getattr__(self, call: str) -> Any:
        return functools.partial(self._call, call)

    def next_commit(self, watch: Watch) -> Future[None]:
        """It tells nothing, and is called on the event loop."""
        return self._store.next_commit(watch)

    def share(self, name: str, lease: str, on_gpu: bool) -> Sharing | None:
        """A handle to a GPU's memory is writable."""
        sharing: Sharing | None = self._call("share", name, lease, on_gpu and self._has("write"))
        return sharing

    def search(self, ref: Ref, search: Search) -> Search:
        """The caller keeps the cursor, and a verdict decides what rules delete."""
        found: Search = self._call("search", ref, search, self._has("write"))
        return found

    def _has(self, rights: Rights) -> bool:
        return RIGHTS.index(self._grant.rights) >= RIGHTS.index(rights)

    def _call(self, call: str, *arguments: Any) -> Any:
        grant = self._grant
        if grant is not ROOT:
            self._check(call, arguments)
        more = {"within": grant.prefix} if call in _FILTERED else {"by": grant} if call in _ON_BEHALF else {}
        try:
            return getattr(self._store, call)(*arguments, **more)
        except UnknownNameError as error:
            known = self._store.names(error.name[:1], "", _SUGGESTED_FROM, grant.prefix).names
            hint = keys.suggestion(error.name, [name for name in known if name != error.name])
            raise NoVersionError(f"{error}{hint}") from None

    def _check(self, call: str, arguments: tuple[Any, ...]) -> None:
        grant = self._grant
        if time.monotonic() - self._checked > _TRUSTED_SECONDS:
            self._store.grant_of(grant.digest)
            self._checked = time.monotonic()
        for rights, name in needs_of(call)(self.parts, grant.prefix, *arguments):
            # The name is left out, since it may have been found from an id.
            if name is not None and not covers(grant.prefix, name):
                raise ForbiddenError(
                    f"the token is only for {grant.prefix!r} and the names below it"
                    + ", and this needs one for every name" * (not name)
                )
            if not self._has(rights):
                raise ForbiddenError(f"this needs {rights} rights, and the token has {grant.rights} rights")
