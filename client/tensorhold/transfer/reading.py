"""A load from a store, alone or as one of several ranks."""

from collections.abc import Callable
from typing import TypeVar

from tensorhold.model import keys
from tensorhold.model.meetings import Meetings, Seat, World
from tensorhold.model.service import Opened, Search, open_found
from tensorhold.model.versions import Ref, fresh_id
from tensorhold.transfer.history import history_of
from tensorhold.transfer.into import Settle
from tensorhold.transfer.meeting import Meeting

T = TypeVar("T")


def read_version(
    service: Meetings,
    server: str,
    ref: Ref,
    world: World | None,
    patience: float,
    read: Callable[[Opened, Settle | None], T],
) -> T:
    """Run `read` on the version that all ranks get. It must settle, if it can, before it changes anything."""
    if world is None or world.size == 1:
        return read(service.open(ref, True), None)
    if ref.version is not None and not ref.healthy:
        opened = service.open(ref, True)
        return read(opened, lambda spare: _held_by_all(opened, spare))
    meeting = Meeting(service, Seat(fresh_id(), world, ref=ref), patience)

    def take_part() -> T:
        opened = open_found(service, meeting.join(b"", Search), True)
        return read(opened, lambda spare: meeting.deliver(spare, list[str]))

    try:
        return meeting.attend(take_part)
    finally:
        if meeting.completed:
            history_of(server, ref.name, world).last_load = meeting.completed


def _held_by_all(opened: Opened, spare: list[str]) -> list[str]:
    """Ranks that name a version do not meet, so only what was another rank's may be left to one."""
    staged = opened.manifest().rank_keys if spare else {}
    return [key for key in spare if staged.keys().isdisjoint(keys.lineage(key))]
