"""Places: where a version's tensors are kept, and how a reader on the server's host reaches them."""

import re

import msgspec

from tensorhold.model.errors import InvalidDataError

DISK, CPU, AUTO = "disk", "cpu", "auto"
LOST = "lost"
"""The place of a version that was in memory only when the server stopped."""


def parse_place(spelling: object) -> str:
    """One of "disk", "cpu", "auto" and "cuda:N", from text or a framework's device."""
    text = str(spelling).strip().lower()
    if text in (DISK, CPU, AUTO):
        return text
    if gpu := re.fullmatch("(?:cuda|gpu)(?::([0-9]{1,4}))?", text):
        return f"cuda:{int(gpu[1] or 0)}"
    raise InvalidDataError(f"{spelling!r} is not a place; the places are disk, cpu, cuda:N and auto")


class DeviceUse(msgspec.Struct, frozen=True):
    """How much of a server's memory on one device holds tensors."""

    name: str
    budget: int
    used: int
    """Bytes, with those that are set aside for uploads under way."""
    versions: int


class DeviceList(msgspec.Struct, frozen=True):
    devices: list[DeviceUse]
    no_gpu: str | None
    """Why there is no GPU among them."""


class Sharing(msgspec.Struct, frozen=True):
    """Where a reader on the server's host may ask for a placed version's packs."""

    address: str
    """Of a Unix socket, which takes a lease and a pack's id, and answers with a `Shared`."""
    place: str


class Shared(msgspec.Struct, frozen=True):
    """A pack's memory, which stays as it is while the socket is open. Host memory comes as a descriptor."""

    size: int
    handle: bytes = b""
    """For GPU memory, its CUDA IPC handle."""
