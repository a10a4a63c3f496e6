"""How bytes travel over gRPC. The client and the server both go by this.

Each streamed message of protos/tensorhold/v1 has its bytes in field 1. Protobuf would copy them three times
more, so a message that has nothing else is made and taken apart here.
"""

from collections.abc import Iterable, Iterator

from tensorhold.model.limits import MIB
from tensorhold.model.streams import Chunk, scratch

PACKAGE = "tensorhold.v1"
SERVICE = f"{PACKAGE}.Store"
CALL_KEY = "tensorhold-call"
ERROR_KEY = "tensorhold-error"
MESSAGE_BYTES = MIB
_DATA_TAG = 1 << 3 | 2


def keep_freed_messages() -> None:
    """Have malloc reuse the memory of messages, whose page faults would cost a third of the time.

    glibc gives free memory back beyond twice the largest block that it has unmapped; see mallopt(3).
    """
    scratch(16 * MIB)


def _prefix(size: int) -> bytes:
    prefix = bytearray([_DATA_TAG])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


def messages_of(chunks: Iterable[Chunk]) -> Iterator[bytes]:
    """Serialized messages with these bytes, far below any limit on a message's size."""
    for chunk in chunks:
        view = memoryview(chunk)
        for start in range(0, len(view), MESSAGE_BYTES):
            part = view[start : start + MESSAGE_BYTES]
            yield b"".join((_prefix(len(part)), part))


def bare_data(message: bytes) -> memoryview | None:
    """The bytes of a serialized message, if it plainly has nothing else."""
    for start in range(2, min(len(message), 6) + 1):
        if message[start - 1] < 0x80:
            return memoryview(message)[start:] if message[:start] == _prefix(len(message) - start) else None
    return None


def data_of(kind: str, message: bytes) -> Chunk:
    if (data := bare_data(message)) is not None:
        return data
    from tensorhold.formats import protos

    return bytes(protos.parse(f"{PACKAGE}.{kind}", message).data)
