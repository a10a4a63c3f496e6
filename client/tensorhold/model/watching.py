"""What an evaluator works with: the events of commits, and holds against retention."""

from datetime import datetime

import msgspec

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import MAX_HOLD_SECONDS
from tensorhold.model.names import check_name
from tensorhold.model.versions import Version, fresh_id, whole_number


def hold_seconds(seconds: object) -> float:
    if isinstance(seconds, bool) or not (
        isinstance(seconds, int | float) and 0 < seconds <= MAX_HOLD_SECONDS
    ):
        raise InvalidDataError(
            f"a hold lasts above 0 and up to {MAX_HOLD_SECONDS:,} seconds, not {seconds!r}"
        )
    return float(seconds)


class Hold(msgspec.Struct, frozen=True):
    """Until it ends, no rule and no later save removes this version. A `delete` still does."""

    id: str
    name: str
    version: int
    until: datetime


class Event(Version, frozen=True, kw_only=True):
    """A commit, with what had become of its version by the time that it was told."""

    cursor: int
    """The `after` from which to carry on."""
    deleted: bool
    hold: Hold | None = None


class Watch(msgspec.Struct):
    """Which commits to tell: those of a name, or else those of all names with a prefix."""

    name: str | None = None
    prefix: str = ""
    after: int | None = None
    """For a name, a version's number, and for a prefix, an event's. None is for now."""
    hold: float | None = None
    id: str = msgspec.field(default_factory=fresh_id)
    """Of the hold on the versions of the name that have yet to be told."""

    def __post_init__(self) -> None:
        if self.name is not None:
            check_name(self.name)
        if self.prefix and (self.name is not None or not self.prefix.isprintable()):
            raise InvalidDataError("watch either a name or a prefix of names")
        self.after = whole_number("after", self.after, 0)
        self.hold = None if self.hold is None else hold_seconds(self.hold)


class EventPage(msgspec.Struct, frozen=True):
    events: list[Event]
    next: int
    """The `after` of the next call."""
