"""`Service` over gRPC. Every call is `Store.Call`, with the bodies that HTTP carries, cut into messages."""

import contextlib
import itertools
import re
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from tensorhold.model.errors import BY_CODE, Error
from tensorhold.model.parallel import interruptible
from tensorhold.model.service import Ranges
from tensorhold.model.streams import Chunk, ChunkReader, Reader
from tensorhold.transports import grpc_wire, wire
from tensorhold.transports.grpc_channels import Channels
from tensorhold.transports.remote import RemoteService

_FOREIGN = (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
_UNTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer certificate")


class _Watchdog:
    """Cancels a call that stays silent. gRPC's own deadline is for a whole call, however much it moves."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._silent_since: float | None = None
        self.ended = threading.Event()
        self.has_fired = False

    def expect(self) -> None:
        self._silent_since = time.monotonic()

    def rest(self) -> None:
        """The time from here on is the client's own."""
        self._silent_since = None

    def watch(self, call: Any) -> None:
        left = self._seconds
        while not self.ended.wait(left):
            since = self._silent_since
            left = self._seconds if since is None else since + self._seconds - time.monotonic()
            if left <= 0:
                self.has_fired = True
                call.cancel()
                return


class _Body:
    """A request's messages, for the thread that grpcio starts to send them."""

    def __init__(self, chunks: Iterable[Chunk], watchdog: _Watchdog) -> None:
        self._messages = grpc_wire.messages_of(chunks)
        self._watchdog = watchdog
        self._lock = threading.Lock()
        self.failure: Exception | None = None

    def __iter__(self) -> "_Body":
        return self

    def __next__(self) -> bytes:
        with self._lock:
            self._watchdog.rest()
            try:
                return next(self._messages)
            except StopIteration:
                raise
            except Exception as failure:
                # grpcio would only log it. The server knows the body's size, and refuses a short one.
                self.failure = failure
                raise StopIteration from None
            finally:
                self._watchdog.expect()

    def close(self) -> None:
        """From here on nothing touches the caller's tensors."""
        with self._lock:
            self._messages = iter(())


class GrpcService(RemoteService):
    """`stall_seconds` is how long a request may make no progress."""

    def __init__(self, channels: Channels, stall_seconds: float) -> None:
        self._channels = channels
        self._stall_seconds = stall_seconds

    def call(self, name: str, *arguments: Any) -> Any:
        with self._request(name, *wire.split_pack(name, arguments)) as answer:
            return wire.decode_answer(name, b"".join(answer), self._channels.url)

    @contextlib.contextmanager
    def read(self, version_id: str, pack_id: str, ranges: Ranges) -> Iterator[Reader]:
        def whole(answer: Iterator[Chunk]) -> Iterator[Chunk]:
            left = sum(stop - start for start, stop in ranges)
            for chunk in answer:
                if not (left := left - len(chunk)):
                    next(answer, None)  # the reader will not ask again, and a call that has ended is reused
                yield chunk
            if left:
                raise self._channels.unreachable(f"{left:,} bytes were still to come")

        with self._request("read", (version_id, pack_id, ranges)) as answer:
            chunks = whole(answer)
            yield ChunkReader(itertools.chain([next(chunks, b"")], chunks))  # a refusal is raised here

    @contextlib.contextmanager
    def _request(
        self, name: str, arguments: tuple[object, ...], data: Iterable[Chunk] = (), size: int = 0
    ) -> Iterator[Iterator[Chunk]]:
        encoded = wire.encode_arguments(arguments)
        watchdog = _Watchdog(wire.silence_allowed(name, self._stall_seconds))
        body = _Body(itertools.chain([encoded], data), watchdog)
        line, token = self._channels.take()
        metadata = ((grpc_wire.CALL_KEY, name), *([("authorization", f"Bearer {token}")] if token else []))
        reusable = False

        def answer(call: Iterator[bytes]) -> Iterator[Chunk]:
            nonlocal reusable
            try:
                watchdog.expect()
                for message in call:
                    watchdog.rest()
                    self._channels.has_connected = True
                    yield grpc_wire.data_of("CallResponse", message)
                    watchdog.expect()
            except grpc.RpcError as error:
                if watchdog.has_fired:
                    raise self._channels.stalled(name, self._stall_seconds) from None
                raise body.failure or self._explain(error) from None
            if body.failure:
                raise body.failure
            reusable = True

        try:
            if size or len(encoded) > grpc_wire.MESSAGE_BYTES:
                call: Any = line.send(body, metadata=metadata)
            else:
                call = line.ask(next(body), metadata=metadata)
            threading.Thread(
                target=watchdog.watch, args=(call,), name="tensorhold-watchdog", daemon=True
            ).start()
            with interruptible(call.cancel):
                yield answer(call)
        finally:
            watchdog.ended.set()
            body.close()
            # A channel that has failed would wait out gRPC's own back-off before it connected again.
            if reusable:
                self._channels.give_back(line)
            else:
                line.close()

    def _explain(self, error: Any) -> Error:
        url, details = self._channels.url, error.details() or ""
        if code := dict(error.trailing_metadata() or ()).get(grpc_wire.ERROR_KEY):
            self._channels.has_connected = True
            return BY_CODE.get(code, Error)(details)
        if error.code() in _FOREIGN:
            return Error(f"{url} answered {error.code().name}, and not as a Tensorhold server does")
        why = details.rpartition("last error: ")[2]
        return self._channels.untrusted(why) if _UNTRUSTED.search(details) else self._channels.broken(why)
