"""The calls for rules, holds and watching."""

from collections.abc import Iterator
from types import EllipsisType

from tensorhold.client.base import BaseClient, bare_name, checked_timeout
from tensorhold.model.versions import Keep, Ref, checked_rule
from tensorhold.model.watching import Event, Hold, Watch, hold_seconds
from tensorhold.transports.following import follow


class RetentionCalls(BaseClient):
    def keep(self, name: str, rule: Keep | EllipsisType | None = ...) -> Keep | None:
        """Return a name's rule, having set it if one is given, or cleared it for None."""
        bare = Ref(bare_name(name)).name
        if isinstance(rule, EllipsisType):
            return self._service().rule(bare)
        self._service().set_rule(bare, checked_rule(rule))
        return rule

    def hold(self, name: str, seconds: float, *, version: int | None = None, step: int | None = None) -> Hold:
        """Keep a version, by default the latest, from retention for a time."""
        return self._service().hold(Ref(bare_name(name), version, step), hold_seconds(seconds))

    def release(self, hold: Hold) -> None:
        """End a hold early."""
        self._service().release(hold.name, hold.id)

    def watch(
        self, name: str, *, after: int | None = None, timeout: float | None = None, hold: float | None = None
    ) -> Iterator[Event]:
        """Each commit to a name, once and in order, even if its version has been deleted since.

        Args:
            after: Start after the version with this number. The default is to start now.
            timeout: End after so many seconds without a commit. The default is never to end.
            hold: Hold each version for so many seconds as it is told, and meanwhile those still to be told.
        """
        watch = Watch(Ref(bare_name(name)).name, after=after, hold=hold)
        return follow(self._service(), watch, timeout if timeout == 0 else checked_timeout(timeout))
