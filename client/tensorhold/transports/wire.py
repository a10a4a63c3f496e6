"""How the calls of `Service` look on the wire. The client and the server both go by this."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from tensorhold.model import errors, inspection
from tensorhold.model.access import Token, TokenAsk
from tensorhold.model.boxes import Box
from tensorhold.model.checksums import decoded
from tensorhold.model.limits import MAX_MANIFEST_BYTES, check_limit
from tensorhold.model.manifest import Layout
from tensorhold.model.meetings import Failure, Seat, Stage, Standing
from tensorhold.model.places import DeviceList, Sharing
from tensorhold.model.service import (
    Cropped,
    NamePage,
    Opened,
    Ranges,
    Receipt,
    Reuse,
    Search,
    Upload,
    VersionPage,
)
from tensorhold.model.streams import Chunk, Reader, fill, scratch
from tensorhold.model.versions import Draft, Keep, Ref, Version
from tensorhold.model.watching import EventPage, Hold, Watch

ROUTE = "/v1/calls"
MEDIA_TYPE = "application/vnd.tensorhold.call"
PROBLEM_MEDIA_TYPE = "application/problem+json"
WAIT_SECONDS = 1.0
"""For how long a server may hold back its answer to `wait` or `events`, or work on a call that repeats."""
_LINGERING_CALLS = ("join", "wait", "events", "search", "place", "stats", "diff", "history", "heat_map")
_TIDYING_CALLS = ("abort", "close")
"""Nobody should wait long for these: what they free expires anyway."""
_COURTESY_SECONDS = 2.0
_LENGTH = struct.Struct("<Q")


class Call(NamedTuple):
    arguments: Any
    result: Any


CALLS = {
    "begin": Call(tuple[Draft], Upload),
    "offer": Call(tuple[Upload, list[bytes]], Reuse),
    "put_pack": Call(tuple[Upload, Layout], Receipt),  # the pack follows the arguments
    "finish": Call(tuple[Upload, bytes], Version),
    "abort": Call(tuple[Upload], None),
    "put_small": Call(tuple[Draft, bytes, bytes], Version),
    "open": Call(tuple[Ref, bool], Opened),
    "close": Call(tuple[str], None),
    "share": Call(tuple[str, str, bool], Sharing | None),
    "place": Call(tuple[Ref, str], Version | None),
    "devices": Call(tuple[()], DeviceList),
    "search": Call(tuple[Ref, Search], Search),
    "read": Call(tuple[str, str, Ranges], None),  # the answer is the bytes themselves
    "crop": Call(tuple[str, list[tuple[int, Box]]], Cropped),
    "join": Call(tuple[Seat, bytes], Standing),
    "wait": Call(tuple[str, Stage], Standing),
    "deliver": Call(tuple[str, bytes], Standing),
    "leave": Call(tuple[Seat, Failure | None], Standing),
    "report_damage": Call(tuple[str, str], None),
    "names": Call(tuple[str, str, int], NamePage),
    "versions": Call(tuple[str, int, int], VersionPage),
    "delete": Call(tuple[Ref, bool], list[int]),
    "stats": Call(tuple[Ref, inspection.StatsAsk], inspection.StatsPage | inspection.Pending),
    "diff": Call(tuple[Ref, Ref, inspection.DiffAsk], inspection.DiffPage | inspection.Pending),
    "history": Call(tuple[Ref, inspection.HistoryAsk], inspection.HistoryPage),
    "heat_map": Call(tuple[Ref, inspection.HeatMapAsk], inspection.HeatMap | inspection.Pending),
    "rule": Call(tuple[str], Keep | None),
    "set_rule": Call(tuple[str, Keep | None], None),
    "hold": Call(tuple[Ref, float], Hold),
    "release": Call(tuple[str, str], None),
    "start_watch": Call(tuple[Watch], int),
    "events": Call(tuple[Watch, bool], EventPage),
    "create_token": Call(tuple[TokenAsk], Token),
    "tokens": Call(tuple[()], list[Token]),
    "revoke_token": Call(tuple[str], list[Token]),
}


def silence_allowed(call: str, stall_seconds: float) -> float:
    if call in _TIDYING_CALLS:
        return min(stall_seconds, _COURTESY_SECONDS)
    return stall_seconds + WAIT_SECONDS * (call in _LINGERING_CALLS)


def split_pack(call: str, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], Iterable[Chunk], int]:
    """The arguments to encode, the bytes that follow them, and how many those are."""
    return (arguments[:-1], arguments[-1], arguments[-2].size) if call == "put_pack" else (arguments, (), 0)


def decode_answer(call: str, answer: Chunk, url: str) -> Any:
    try:
        return msgspec.msgpack.decode(answer, type=CALLS[call].result)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise errors.Error(f"{url} does not answer like a Tensorhold server: {error}") from None


def encode_arguments(arguments: tuple[object, ...]) -> bytes:
    try:
        encoded = msgspec.msgpack.encode(arguments)
    except (UnicodeError, TypeError) as error:
        raise errors.InvalidDataError(f"an argument cannot be sent: {error}") from None
    check_limit("bytes in a manifest", len(encoded), MAX_MANIFEST_BYTES)
    return _LENGTH.pack(len(encoded)) + encoded


def read_arguments(call: str, body: Reader) -> tuple[Any, ...]:
    def take(count: int) -> memoryview:
        data = scratch(count)
        if fill(body, data) < count:
            raise errors.InvalidDataError(f"the arguments of {call} are cut off")
        return data

    (length,) = _LENGTH.unpack(take(_LENGTH.size))
    check_limit("bytes of arguments", length, MAX_MANIFEST_BYTES)
    arguments: tuple[Any, ...] = decoded(take(length), CALLS[call].arguments, f"the call {call}")
    return arguments


class Problem(msgspec.Struct):
    """An error as an RFC 9457 document."""

    title: str
    status: int
    detail: str
    code: str
    type: str = "about:blank"

    def error(self) -> errors.Error:
        return errors.BY_CODE.get(self.code, errors.Error)(self.detail)
