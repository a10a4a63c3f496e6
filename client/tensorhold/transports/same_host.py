"""Reading a placed version straight from the server's memory, where that is on this host."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

import msgspec

from tensorhold.model.errors import UnavailableError
from tensorhold.model.places import CPU, Shared, Sharing
from tensorhold.model.service import Opened, Ranges
from tensorhold.model.streams import RangeReader, Reader
from tensorhold.transports.remote import RemoteService

MESSAGE_BYTES = 1024
ANSWER_SECONDS = 2.0


def nearest(service: RemoteService, opened: Opened) -> RemoteService:
    """The service through which to read this version."""
    is_off = os.environ.get("TENSORHOLD_SAME_HOST", "1").strip().lower() in ("0", "false", "no", "off")
    if is_off or not opened.lease or opened.packs:
        return service
    sharing = service.share(opened.version.name, opened.lease, True)
    return SameHostService(service, sharing, opened.lease) if sharing else service


class SameHostService(RemoteService):
    """Whatever cannot be shared, for whatever reason, comes through `inner`."""

    def __init__(self, inner: RemoteService, sharing: Sharing, lease: str) -> None:
        self._inner = inner
        self._sharing: Sharing | None = sharing
        self._lease = lease
        self.is_on_gpu = sharing.place != CPU

    def call(self, name: str, *arguments: Any) -> Any:
        return self._inner.call(name, *arguments)

    @contextlib.contextmanager
    def read(self, version_id: str, pack_id: str, ranges: Ranges) -> Iterator[Reader]:
        if not self.is_on_gpu:
            with self._borrowed(pack_id) as (_, files, _):
                if files:
                    yield RangeReader(lambda offset, into: os.preadv(files[0], [into], offset), ranges)
                    return
        with self._inner.read(version_id, pack_id, ranges) as reader:
            yield reader

    @contextlib.contextmanager
    def gpu_memory(self, pack_id: str) -> Iterator[Shared]:
        """Raises OSError if the pack is not lent, or on leaving if the server may have let go of it."""
        with self._borrowed(pack_id) as (shared, _, link):
            if not (link and shared and shared.handle):
                raise UnavailableError("the pack is not shared")
            yield shared
            # No checksum is taken on a GPU, and the memory of a server that has died may hold anything.
            link.send(b"?", socket.MSG_NOSIGNAL)
            if not link.recv(1):
                raise UnavailableError("the server has stopped")

    @contextlib.contextmanager
    def _borrowed(self, pack_id: str) -> Iterator[tuple[Shared | None, list[int], socket.socket | None]]:
        with contextlib.ExitStack() as stack:
            shared, descriptors, link = None, list[int](), None
            try:
                if sharing := self._sharing:
                    link = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                    link.settimeout(ANSWER_SECONDS)
                    link.connect(sharing.address)
                    link.send(msgspec.msgpack.encode((self._lease, pack_id)))
                    answer, descriptors, _, _ = socket.recv_fds(
                        link, MESSAGE_BYTES, 1, socket.MSG_CMSG_CLOEXEC
                    )
                    for descriptor in descriptors:
                        stack.callback(os.close, descriptor)
                    shared = msgspec.msgpack.decode(answer, type=Shared | None)
            except (OSError, msgspec.DecodeError):  # another host or container, or the server has stopped
                self._sharing = None
            yield shared, descriptors, link
