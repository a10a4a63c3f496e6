"""`Service` over HTTP. Bulk bytes go between the socket and the tensors without a copy."""

import contextlib
import errno
import http.client
import itertools
import ssl
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from tensorhold.model.errors import ConflictError, Error, UnavailableError
from tensorhold.model.limits import KIB, MIB
from tensorhold.model.parallel import interruptible
from tensorhold.model.service import Ranges
from tensorhold.model.streams import Chunk, Reader
from tensorhold.transports import wire
from tensorhold.transports.connections import Connection, Pool
from tensorhold.transports.remote import RemoteService

_NETWORK_ERRORS = (OSError, http.client.HTTPException)
_PASSING_STATUSES = (408, 429, 502, 503, 504)
_SEND_BYTES = 4 * MIB
"""A socket's timeout covers all of one `sendall`, so long chunks go in parts."""
_MAX_PROBLEM_BYTES = 64 * KIB


class HttpService(RemoteService):
    """`stall_seconds` is how long a request may make no progress."""

    def __init__(self, pool: Pool, stall_seconds: float) -> None:
        self._pool = pool
        self._stall_seconds = stall_seconds

    def call(self, name: str, *arguments: Any) -> Any:
        arguments, data, size = wire.split_pack(name, arguments)
        with self._request(name, arguments, data, size) as response:
            try:
                # http.client takes a head that is cut off for whole.
                if not (answer := response.read()) and response.getheader("content-length") is None:
                    raise http.client.IncompleteRead(b"")
                return wire.decode_answer(name, answer, self._pool.url)
            except _NETWORK_ERRORS as error:
                raise self.explain(error, name) from error

    @contextlib.contextmanager
    def read(self, version_id: str, pack_id: str, ranges: Ranges) -> Iterator[Reader]:
        with self._request("read", (version_id, pack_id, ranges)) as response:
            yield _ResponseReader(self, response, sum(stop - start for start, stop in ranges))

    @contextlib.contextmanager
    def _request(
        self, name: str, arguments: tuple[object, ...], data: Iterable[Chunk] = (), size: int = 0
    ) -> Iterator[http.client.HTTPResponse]:
        encoded = wire.encode_arguments(arguments)
        try:
            connection = self._pool.take(wire.silence_allowed(name, self._stall_seconds))
        except _NETWORK_ERRORS as error:
            raise self.explain(error, "a connection") from error
        reusable = False
        try:
            with (
                interruptible(connection.hang_up),
                self._exchange(
                    connection, name, itertools.chain([encoded], data), len(encoded) + size
                ) as response,
            ):
                yield response
                reusable = response.isclosed()
        finally:
            if reusable:
                self._pool.give_back(connection)
            else:
                connection.http.close()

    def _exchange(
        self, connection: Connection, name: str, body: Iterable[Chunk], size: int
    ) -> http.client.HTTPResponse:
        link = connection.http
        link.putrequest("POST", f"{self._pool.path}{wire.ROUTE}/{name}", skip_accept_encoding=True)
        link.putheader("Content-Type", wire.MEDIA_TYPE)
        link.putheader("Content-Length", str(size))
        if connection.token:
            link.putheader("Authorization", f"Bearer {connection.token}")
        failure = _send(link, body)
        if failure and failure.errno == errno.EFAULT:
            raise ConflictError("a tensor's memory was freed while it was being sent, so nothing was saved")
        if isinstance(failure, TimeoutError):
            raise self.explain(failure, name) from failure
        try:
            # If sending failed, the server has probably refused the request, and its answer says why.
            response = link.getresponse()
            if response.status == 200:
                return response
            with response:
                raise self._refusal(response)
        except Error:
            raise
        except _NETWORK_ERRORS as error:
            raise self.explain(failure or error, name) from error

    def _refusal(self, response: http.client.HTTPResponse) -> Error:
        answer = response.read(_MAX_PROBLEM_BYTES)
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(answer, type=wire.Problem).error()
        if response.status == 400 and (mismatch := self._pool.wrong_scheme()):
            return mismatch
        kind = UnavailableError if response.status in _PASSING_STATUSES else Error
        return kind(f"{self._pool.url} answered {response.status}, and not as a Tensorhold server does")

    def explain(self, error: BaseException, awaited: str) -> Error:
        if isinstance(error, TimeoutError):
            return self._pool.stalled(awaited, self._stall_seconds)
        if isinstance(error, ssl.SSLCertVerificationError):
            return self._pool.untrusted(error.verify_message.rstrip("."))
        return self._pool.broken(error)


def _send(link: http.client.HTTPConnection, body: Iterable[Chunk]) -> OSError | None:
    """Returns the socket's error, if any. An error in making the body is raised as it is."""
    try:
        link.endheaders()
    except OSError as error:
        return error
    for chunk in body:
        try:
            for start in range(0, len(chunk), _SEND_BYTES):
                link.sock.sendall(memoryview(chunk)[start : start + _SEND_BYTES])
        except OSError as error:
            return error
    return None


class _ResponseReader:
    def __init__(self, service: HttpService, response: http.client.HTTPResponse, size: int) -> None:
        self._service = service
        self._response = response
        self._remaining = size

    def readinto(self, into: memoryview, /) -> int:
        try:
            count = self._response.readinto(into)
            if not count and self._remaining and into:
                raise ConnectionResetError(f"{self._remaining:,} bytes were still to come")
        except _NETWORK_ERRORS as error:
            raise self._service.explain(error, "read") from error
        self._remaining -= count
        return count
