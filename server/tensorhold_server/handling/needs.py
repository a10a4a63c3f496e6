"""Which rights each call of the store needs, and on which names."""

from collections.abc import Callable, Iterator
from typing import Any

from tensorhold.model.access import Rights, TokenAsk, covers
from tensorhold.model.meetings import Seat
from tensorhold.model.service import Upload
from tensorhold.model.versions import Draft, Ref
from tensorhold.model.watching import Watch
from tensorhold_server.catalog import meetings, uploads, versions
from tensorhold_server.store import seating
from tensorhold_server.store.parts import Parts

EVERY_NAME = ""

Need = tuple[Rights, str | None]
"""Rights on a name, or with None on whatever the token covers."""
Needs = Callable[..., Iterator[Need]]
"""It takes the store's parts, the token's prefix, and the call's arguments."""


def _name(subject: str | Ref | Draft) -> str:
    return subject if isinstance(subject, str) else subject.name


def _on_name(rights: Rights, count: int = 1) -> Needs:
    """For a call whose first arguments are names, references or drafts."""
    return lambda parts, prefix, *arguments: ((rights, _name(each)) for each in arguments[:count])


def _fixed(*needs: Need) -> Needs:
    return lambda *_: iter(needs)


# An id that means nothing needs nothing more: the store has nothing to tell of it, or to do with it.
def _on_version(parts: Parts, _: str, version_id: str, *__: Any) -> Iterator[Need]:
    with parts.catalog.reading() as db:
        record = versions.by_id(db, version_id)
    yield "read", record.name if record else None


def _on_upload(parts: Parts, _: str, upload: Upload, *__: Any) -> Iterator[Need]:
    with parts.catalog.reading() as db:
        name, committed = uploads.name_of(db, upload.id), versions.by_id(db, upload.version_id)
    yield from (("write", name), ("write", committed.name if committed else None))


def _on_meeting(parts: Parts, _: str, nonce: str, *__: Any) -> Iterator[Need]:
    with parts.catalog.reading() as db:
        meeting = (row := meetings.seat(db, nonce)) and meetings.by_id(db, row.meeting)
    yield (
        ("read" if seating.is_for_loading(meeting) else "write", meeting.name) if meeting else ("read", None)
    )


def _on_seat(parts: Parts, prefix: str, seat: Seat, *_: Any) -> Iterator[Need]:
    if seat.draft:
        yield "write", seat.draft.name
    if seat.ref:
        yield "read", seat.ref.name
    yield from _on_meeting(parts, prefix, seat.nonce)


def _on_watch(_: Parts, prefix: str, watch: Watch, *__: Any) -> Iterator[Need]:
    # A watch that could never be told anything is refused, rather than left to wait.
    overlaps = prefix.startswith(watch.prefix) or covers(prefix, watch.prefix)
    yield "read", watch.name or (None if overlaps else watch.prefix)


def _on_new_token(_: Parts, __: str, ask: TokenAsk) -> Iterator[Need]:
    yield "admin", ask.prefix


def _each(calls: str, needs: Needs) -> dict[str, Needs]:
    return dict.fromkeys(calls.split(), needs)


_NEEDS = {
    **_each("open search is_pinned share versions rule hold release", _on_name("read")),
    **_each("stats history heat_map tree", _on_name("read")),
    **_each("diff", _on_name("read", 2)),
    **_each("read crop report_damage", _on_version),
    **_each("names close summaries open_uploads", _fixed(("read", None))),
    **_each("start_watch events", _on_watch),
    **_each("vet begin put_small delete place set_rule", _on_name("write")),
    **_each("offer put_pack finish abort", _on_upload),
    **_each("join leave", _on_seat),
    **_each("meeting_of wait deliver", _on_meeting),
    **_each("census", _fixed(("monitor", None))),
    **_each("devices free_bytes storage_use", _fixed(("monitor", EVERY_NAME))),
    **_each("create_token", _on_new_token),
    **_each("tokens revoke_token", _fixed(("admin", None))),
}
_UNLISTED = _fixed(("admin", EVERY_NAME))


def needs_of(call: str) -> Needs:
    return _NEEDS.get(call, _UNLISTED)
