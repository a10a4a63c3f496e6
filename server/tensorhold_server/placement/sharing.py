"""Handing placed packs to readers on this host, over a Unix socket that only its network namespace sees."""

import contextlib
import socket
import threading

import msgspec

from tensorhold.model.places import Sharing
from tensorhold.model.versions import fresh_id
from tensorhold.transports.same_host import ANSWER_SECONDS, MESSAGE_BYTES
from tensorhold_server.placement.memory import Memory

_MOST_BORROWERS = 1024
"""Any more are turned away, and read through the network instead."""


class Lender:
    """A pack is lent for as long as its connection is open, so a killed reader holds nothing."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._granted: dict[str, bool] = {}
        """For each lease that may borrow, whether from a GPU too."""
        self._address = f"\0tensorhold-{fresh_id()}"
        self._lock = threading.Lock()
        self._listener: socket.socket | None = None
        self._seats = threading.Semaphore(_MOST_BORROWERS)

    def grant(self, name: str, lease: str, on_gpu: bool) -> Sharing | None:
        copy = self._memory.leased(lease)
        if copy is None or copy.name != name or (copy.device.is_gpu and not on_gpu):
            return None
        with self._lock:
            self._granted = {it: gpu for it, gpu in self._granted.items() if self._memory.leased(it)}
            self._granted[lease] = on_gpu
            if self._listener is None:
                self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self._listener.bind(self._address)
                self._listener.listen(_MOST_BORROWERS)
                threading.Thread(
                    target=self._accept, args=[self._listener], name="lender", daemon=True
                ).start()
        return Sharing(self._address, copy.device.name)

    def close(self) -> None:
        if self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener:
            while True:
                link, _ = listener.accept()
                if self._seats.acquire(blocking=False):
                    threading.Thread(target=self._serve, args=[link], name="loan", daemon=True).start()
                else:
                    link.close()
        self._listener = None

    def _serve(self, link: socket.socket) -> None:
        try:
            with link, contextlib.suppress(OSError, msgspec.DecodeError):
                link.settimeout(ANSWER_SECONDS)
                self._lend(link, *msgspec.msgpack.decode(link.recv(MESSAGE_BYTES), type=tuple[str, str]))
        finally:
            self._seats.release()

    def _lend(self, link: socket.socket, lease: str, pack_id: str) -> None:
        copy, on_gpu = self._memory.leased(lease), self._granted.get(lease)
        if copy is None or on_gpu is None:
            return
        with self._memory.reading(copy.holder, pack_id) as segment:
            found = segment.share() if segment else None
            # The version may have moved to a GPU since the grant.
            if segment is None or found is None or (found[0].handle and not on_gpu):
                link.send(msgspec.msgpack.encode(None))
                return
            segment.was_shared = True
            socket.send_fds(link, [msgspec.msgpack.encode(found[0])], found[1])
            link.settimeout(None)
            if question := link.recv(1):  # whether the memory was there to the end
                link.send(question)
