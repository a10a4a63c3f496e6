"""The file in a request's body: out of its multipart wrapping, and checked against its digest."""

import base64
import binascii
import hashlib
import re

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.streams import ChunkReader, Reader, fill, scratch

_ALGORITHMS = {"sha-256": "sha256", "sha-512": "sha512"}
_DIGEST_ENTRY = re.compile(r"\s*([\w-]+)=:([^:]*):\s*")


def file_in(body: Reader, length: int | None, headers: Headers) -> tuple[Reader, int | None]:
    """A reader of the file, and its size if known. Faults show when it is read to its end, at the latest."""
    for field in ("content-digest", "repr-digest"):
        if values := headers.getlist(field):
            body = _DigestReader(body, field.title(), ",".join(values))
    media_type, options = parse_options_header(headers.get("content-type"))
    if media_type.lower() == b"multipart/form-data":
        return _MultipartReader(body, options.get(b"boundary", b"")), None
    return body, length


class _DigestReader:
    """Checks an RFC 9530 digest."""

    def __init__(self, body: Reader, field: str, value: str) -> None:
        self._body, self._field = body, field
        entries = [_DIGEST_ENTRY.fullmatch(entry) for entry in value.split(",")]
        known = [entry for entry in entries if entry and entry[1].lower() in _ALGORITHMS]
        advice = f"{field} is written sha-256=:BASE64: or sha-512=:BASE64:, with the colons"
        if not known or None in entries:
            raise InvalidDataError(advice)
        try:
            self._expected = [base64.b64decode(entry[2], validate=True) for entry in known]
        except (binascii.Error, ValueError):
            raise InvalidDataError(advice) from None
        self._hashes = [hashlib.new(_ALGORITHMS[entry[1].lower()]) for entry in known]
        if [len(expected) for expected in self._expected] != [each.digest_size for each in self._hashes]:
            raise InvalidDataError(f"{advice}; this one has another length, as a hexadecimal one would")

    def readinto(self, into: memoryview, /) -> int:
        count = self._body.readinto(into)
        for each in self._hashes:
            each.update(into[:count])
        if into and not count and [each.digest() for each in self._hashes] != self._expected:
            raise InvalidDataError(
                f"the body does not match its {self._field}, which with -F covers the whole form"
            )
        return count


class _MultipartReader:
    """The only part of a form, as `curl -F file=@FILE` sends it."""

    def __init__(self, body: Reader, boundary: bytes) -> None:
        self._body = body
        self._staging = scratch(BLOCK_BYTES)
        self._parts = 0
        self._ended = False
        self._found: list[memoryview] = []
        self._ready = ChunkReader([])
        if not re.fullmatch(rb"[ -~]{1,70}", boundary):
            raise InvalidDataError("the multipart body has no valid boundary")
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_part_data": lambda data, start, stop: self._found.append(memoryview(data)[start:stop]),
                "on_end": lambda: setattr(self, "_ended", True),
            },
        )

    def _begin_part(self) -> None:
        self._parts += 1
        if self._parts > 1:
            raise InvalidDataError("the form has several parts; send one file, and put parameters in the URL")

    def readinto(self, into: memoryview, /) -> int:
        while not (count := self._ready.readinto(into)) and into:
            if not (received := fill(self._body, self._staging)):
                if not self._ended:
                    raise InvalidDataError("the multipart body is cut off")
                return 0
            self._found = []
            try:
                self._parser.write(bytes(self._staging[:received]))
            except FormParserError as error:
                raise InvalidDataError(f"the multipart body is malformed: {error}") from None
            self._ready = ChunkReader(self._found)
        return count
