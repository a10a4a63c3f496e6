"""Blobs as objects in S3. Each is one PUT, which is atomic and leaves no parts behind when a server dies."""

import contextlib
import mmap
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import IO, Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tensorhold.model.errors import Error, InvalidDataError, NoSpaceError, NotFoundError, UnavailableError
from tensorhold.model.limits import MIB, PACK_BYTES, SMALL_BYTES
from tensorhold.model.streams import Reader, scratch
from tensorhold_server.blobs import IDENTITY, Blob, Blobs, FarBlob, ids_among
from tensorhold_server.blobs.aligned import BufferPool
from tensorhold_server.blobs.local import disk_errors, take

_BUFFERS = 4
_BUFFER_BYTES = PACK_BYTES + 8 * MIB
_CHUNK_BYTES = MIB // 4
"""obstore allocates each chunk afresh, and larger ones cost page faults."""
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_METADATA_ENDPOINT",),
)
"""With none of these sets, obstore would ask the cloud's metadata address of its own accord."""
# `timeout` covers a whole body, which goes at its reader's pace.
_CLIENT: Any = {"allow_http": True, "read_timeout": timedelta(seconds=50), "timeout": timedelta(hours=1)}
# Well within the time that a client gives one request. It then tries again itself.
_RETRIES: Any = {
    "max_retries": 10,
    "retry_timeout": timedelta(seconds=20),
    "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=3), "base": 2},
}


def _explain(error: Exception) -> Error:
    """An answer's body may quote the request with its session token, so only its code is passed on."""
    said = str(error).partition("<")[0].partition("\n")[0].strip()
    code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", str(error))) else ""
    if "507 Insufficient Storage" in said or re.search("QuotaExceeded|StorageFull", code):
        return NoSpaceError(
            "the cluster's object storage is full; delete some versions or give it more space"
        )
    return UnavailableError(f"object storage failed: {said} {code}".strip())


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (BaseError, OSError) as error:
        raise _explain(error) from None


class _Object(FarBlob):
    descriptor: int | None = None

    def __init__(self, blobs: "S3Blobs", key: str) -> None:
        self._blobs, self._key = blobs, key
        with blobs.reading(key) as store:
            found = store.head(key)
        self.size, self.modified = found["size"], found["last_modified"].timestamp()

    def read_at(self, offset: int, into: memoryview) -> int:
        if (count := min(len(into), self.size - offset)) <= 0:
            return 0
        with self._blobs.reading(self._key) as store:
            data = memoryview(store.get_range(self._key, start=offset, length=count))
        into[: len(data)] = data
        return len(data)

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        if start < stop:
            with self._blobs.reading(self._key) as store:
                for chunk in store.get(self._key, options={"range": (start, stop)}).stream(_CHUNK_BYTES):
                    yield memoryview(chunk)


class S3Blobs(Blobs):
    at_once = 16

    def __init__(self, url: str) -> None:
        if not re.fullmatch(r"s3://[\w.-]+(/[\w!=+,.-]+)*/?", url, re.ASCII):
            raise InvalidDataError("storage looks like s3://BUCKET/PREFIX; keys go in the AWS_* variables")
        if not any(all(map(os.environ.get, variables)) for variables in _CREDENTIALS):
            raise InvalidDataError(
                "S3 needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for an "
                "instance's role AWS_METADATA_ENDPOINT"
            )
        # The bytes have checksums from end to end already, and SHA-256 would halve the rate.
        config: Any = {} if "AWS_UNSIGNED_PAYLOAD" in os.environ else {"unsigned_payload": True}
        with _storage_errors():
            self._store, self._impatient = (
                S3Store.from_url(url.rstrip("/"), config=config, client_options=_CLIENT, retry_config=retries)
                for retries in (_RETRIES, _RETRIES | {"max_retries": 1})
            )
        self._buffers = BufferPool(_BUFFERS, _BUFFER_BYTES)

    def write(self, key: str, size: int, data: Reader, *, essential: bool = False) -> None:
        if size <= 2 * SMALL_BYTES:
            return self._put(key, take(data, scratch(size)))
        with self._buffers.borrow() as buffer:
            if size <= len(buffer):
                return self._put(key, take(data, buffer[:size]))
            # More packs than there are buffers wait in the page cache, which the kernel can take back.
            with self.spool() as file:
                for start in range(0, size, len(buffer)):
                    file.write(take(data, buffer[: size - start]))
                file.flush()
                return self._put(key, memoryview(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)))

    def write_bytes(self, key: str, data: bytes, *, essential: bool = False) -> None:
        self._put(key, memoryview(data))

    def _put(self, key: str, data: memoryview) -> None:
        with _storage_errors():
            self._store.put(key, data or b"", use_multipart=False)

    @contextlib.contextmanager
    def reading(self, key: str) -> Iterator[S3Store]:
        with _storage_errors():
            try:
                yield self._store
            except FileNotFoundError:
                self.probe()  # a bucket that is out of reach must not pass for damage to every version
                raise NotFoundError(f"{key} is missing from storage") from None

    @contextlib.contextmanager
    def open(self, key: str, *, cached: bool = True) -> Iterator[Blob]:
        yield _Object(self, key)

    def read_bytes(self, key: str) -> bytes:
        with self.reading(key) as store:
            return store.get(key).bytes().to_bytes()

    def delete(self, keys: Iterable[str]) -> None:
        if keys := list(keys):
            with _storage_errors():
                self._store.delete(keys)

    def ids(self, folder: str) -> set[str]:
        with _storage_errors():
            pages = self._store.list(folder, chunk_size=1000)
            return ids_among(found["path"].removeprefix(f"{folder}/") for page in pages for found in page)

    def probe(self) -> None:
        with _storage_errors():
            self._impatient.list(IDENTITY).collect()

    @contextlib.contextmanager
    def spool(self) -> Iterator[IO[bytes]]:
        with disk_errors(), tempfile.TemporaryFile() as file:
            yield file

    def close(self) -> None:
        """obstore closes its connections when it is freed."""
