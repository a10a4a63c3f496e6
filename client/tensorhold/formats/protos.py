"""The messages of protos/, built from the descriptor set that `make protos` writes beside this file.

Generated code would demand a protobuf as new as its generator, and trainers pin older ones. Importing
this module imports protobuf, so do that only where a message is needed.
"""

import functools
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, unknown_fields
from google.protobuf.message import DecodeError

from tensorhold.model.errors import InvalidDataError

POOL = descriptor_pool.DescriptorPool()
"""Private, so that nothing clashes with the messages of other libraries."""

_DESCRIPTOR_SET = resources.files(__package__).joinpath("protos.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTOR_SET).file:
    POOL.AddSerializedFile(_file.SerializeToString())


@functools.cache
def message(full_name: str) -> type[Any]:
    """The class of a message, such as "tensorhold.paddle.VarDesc"."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


def parse(full_name: str, data: bytes) -> Any:
    try:
        return message(full_name).FromString(bytes(memoryview(data)))
    except (DecodeError, UnicodeDecodeError):
        raise InvalidDataError(f"not a {full_name} message: the bytes are cut off or damaged") from None


def has_unknown_value(parsed: Any, field: str) -> bool:
    """Whether an enum field came with a number that its enum lacks. proto2 then reads as the default."""
    number = parsed.DESCRIPTOR.fields_by_name[field].number
    unknown: Any = unknown_fields.UnknownFieldSet(parsed)
    return not parsed.HasField(field) and any(found.field_number == number for found in unknown)
