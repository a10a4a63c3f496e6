"""What HTTP adds to a download: its headers, conditions and ranges."""

import contextlib
import itertools
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response

from tensorhold.model.checksums import digest
from tensorhold.model.limits import SMALL_BYTES
from tensorhold.model.streams import Chunk
from tensorhold_server.handling.downloads import exported
from tensorhold_server.handling.queries import DownloadQuery
from tensorhold_server.rest import conditions
from tensorhold_server.rest.exchange import Exchange
from tensorhold_server.store import Store


def send(
    store: Store, name: str, query: DownloadQuery, request: Headers, head_only: bool, exchange: Exchange
) -> Response | None:
    ref = query.ref(name)
    with exported(store, ref, query) as (opened, file, format_name, media_type, lone):
        version = opened.version
        form = (format_name, file.size, query.key, query.slice, query.sequences, query.dtype, query.lossy)
        etag = f'"{version.id}-{digest(ascii(form).encode())[:8].hex()}"'
        wanted = conditions.evaluate(request, etag, file.size, version.version, lambda: store.is_pinned(ref))
        if isinstance(wanted, Response):
            return wanted
        headers = {
            "content-type": media_type,
            "x-content-type-options": "nosniff",
            "etag": etag,
            "accept-ranges": "bytes",
            "tensorhold-version": str(version.version),
        }
        if opened.skipped:
            headers["tensorhold-skipped"] = ",".join(str(skipped.version) for skipped in opened.skipped)
        if lone:
            headers |= {"tensorhold-dtype": lone.dtype, "tensorhold-shape": ",".join(map(str, lone.shape))}
        if wanted:
            headers["content-range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{file.size}"
        status, wanted = (HTTPStatus.PARTIAL_CONTENT, wanted) if wanted else (HTTPStatus.OK, range(file.size))
        with contextlib.closing(
            file.chunks(wanted.start, wanted.start if head_only else wanted.stop)
        ) as chunks:
            # A small file is checked in full before the answer starts, so that damage gets a proper error.
            ready: list[Chunk] = [b"".join(map(bytes, chunks))] if len(wanted) <= SMALL_BYTES else []
            channel = exchange.respond(len(wanted), headers, status)
            for chunk in itertools.chain(ready, chunks):
                channel.write(chunk)
    return None
