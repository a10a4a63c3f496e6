"""The calls of `Service`, as the Python client makes them."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from tensorhold.model.errors import Error, InvalidDataError
from tensorhold.model.streams import Reader, scratch
from tensorhold.transports import wire
from tensorhold_server.store import Store
from tensorhold_server.store.packs import BlobRanges


class Answer(NamedTuple):
    encoded: bytes
    signal: Future[None] | None = None
    """If set, the answer says nothing new. It is held back until this comes, or for `wire.WAIT_SECONDS`."""


def check_call(call: str) -> None:
    if call not in wire.CALLS:
        raise Error(f"this server has no call {call!r}; it is older than the client")


def streams(call: str) -> bool:
    """Whether the call's thread sends the answer, and so waits on the client."""
    return call == "read"


def make_call(store: Store, call: str, body: Reader, send: Callable[[BlobRanges], None]) -> Answer | None:
    """A call that `streams` gives its bytes to `send`, and has no other answer."""
    arguments = wire.read_arguments(call, body)
    if call == "put_pack":
        arguments += (body,)
    elif body.readinto(scratch(1)):
        raise InvalidDataError(f"the body is longer than the arguments of {call}")
    if streams(call):
        with store.read(*arguments) as reader:
            send(reader)
        return None
    if call == "wait":
        nonce, stage = arguments
        signal = store.parts.signals.next_on(store.meeting_of(nonce))
        standing = store.wait(nonce, stage)
        return Answer(msgspec.msgpack.encode(standing), signal if standing.stage == stage else None)
    if call == "events":
        watch, may_wait = arguments
        signal = store.next_commit(watch)
        page = store.events(watch, may_wait)
        return Answer(msgspec.msgpack.encode(page), signal if may_wait and not page.events else None)
    return Answer(msgspec.msgpack.encode(getattr(store, call)(*arguments)))
