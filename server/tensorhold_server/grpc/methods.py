"""The methods of `tensorhold.v1.Store`."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from typing import Any

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.inspection import diff_pages, stats_pages
from tensorhold.model.streams import Chunk, ChunkReader
from tensorhold.transports import grpc_wire, wire
from tensorhold_server.grpc.messages import (
    batches,
    decode,
    encode,
    of_change,
    of_stats,
    of_tensor,
    of_version,
    query_of,
)
from tensorhold_server.grpc.streams import Stream
from tensorhold_server.handling import calls
from tensorhold_server.handling.downloads import describe, exported
from tensorhold_server.handling.queries import (
    DeleteQuery,
    DiffQuery,
    DownloadQuery,
    StatsQuery,
    UploadQuery,
    VersionQuery,
)
from tensorhold_server.handling.uploads import store_file
from tensorhold_server.handling.workers import await_signal
from tensorhold_server.store import Store
from tensorhold_server.store.packs import BlobRanges

Messages = Generator[bytes, None, None]

_PAGE = 1000
"""So many of the longest names still fit a message."""


async def call(store: Store, stream: Stream) -> None:
    calls.check_call(name := stream.metadata.get(grpc_wire.CALL_KEY, ""))
    # The loop reads a body of one message, so that a slow client holds no thread.
    start: list[bytes] = []
    while len(start) < 2 and (message := await stream.receive()) is not None:
        start.append(message)
    is_long = len(start) == 2
    messages = itertools.chain(start, stream.incoming() if is_long else ())
    # A cancelled body is shorter than it has declared, so nothing comes of it.
    body = ChunkReader(grpc_wire.data_of("CallRequest", message) for message in messages)

    def send(reader: BlobRanges) -> None:
        stream.write(grpc_wire.messages_of(reader.chunks))

    answer = await stream.work(
        lambda: calls.make_call(store, name, body, send), is_transfer=is_long or calls.streams(name)
    )
    if answer:
        if answer.signal:
            await await_signal(answer.signal, wire.WAIT_SECONDS)
        await stream.send(grpc_wire.messages_of([answer.encoded]))


def _uploaded(first: Any, rest: Iterable[bytes], size: int | None) -> Iterator[Chunk]:
    """The file of a Put. It ends without an error only if the client has said that it is whole."""

    def parts() -> Iterator[Chunk]:
        yield first.data
        committed = first.commit
        for message in rest:
            if committed:
                raise InvalidDataError("a message follows the one with commit")
            if (data := grpc_wire.bare_data(message)) is None:
                request = decode("PutRequest", message)
                if request.HasField("header"):
                    raise InvalidDataError("only the first message of a Put has a header")
                data, committed = request.data, request.commit
            yield data
        if not committed:
            raise InvalidDataError("nothing was stored, because the last message did not set commit")

    received = 0
    for part in parts():
        received += len(part)
        if size is not None and received > size:
            raise InvalidDataError(f"the data is longer than the header's size of {size:,} bytes")
        yield part
    if size is not None and received < size:
        raise InvalidDataError(f"the data has {received:,} bytes, and the header's size is {size:,}")


async def put(store: Store, stream: Stream) -> None:
    first = decode("PutRequest", await stream.receive())
    if not first.HasField("header"):
        raise InvalidDataError("the first message of a Put needs a header")
    header = first.header
    query = query_of(UploadQuery, header)
    draft = query.draft(header.name, dict(header.metrics))
    await stream.work(lambda: store.vet(draft), is_transfer=False)
    size = header.size if header.HasField("size") else None
    file = ChunkReader(_uploaded(first, stream.incoming(), size))
    version = await stream.work(lambda: store_file(store, draft, query, file, size), is_transfer=True)
    await stream.send([encode("PutResponse", version=of_version(version))])


async def get(store: Store, stream: Stream) -> None:
    request = decode("GetRequest", await stream.receive())
    query = query_of(DownloadQuery, request)

    def messages() -> Messages:
        with exported(store, query.ref(request.name), query) as (opened, file, format_name, _, lone):
            header = {
                "version": of_version(opened.version),
                "format": format_name,
                "size": file.size,
                "skipped": [skipped.version for skipped in opened.skipped],
                **({"dtype": lone.dtype, "shape": {"dims": lone.shape}} if lone else {}),
            }
            yield encode("GetResponse", header=header)
            with contextlib.closing(file.chunks()) as chunks:
                yield from grpc_wire.messages_of(chunks)

    await _stream_out(stream, messages())


async def info(store: Store, stream: Stream) -> None:
    request = decode("InfoRequest", await stream.receive())

    def messages() -> Messages:
        found = describe(store, query_of(VersionQuery, request).ref(request.name))
        yield encode("InfoResponse", version=of_version(found))
        yield from batches("InfoResponse", "tensors", map(of_tensor, found.tensors))

    await _stream_out(stream, messages())


async def list_(store: Store, stream: Stream) -> None:
    request = decode("ListRequest", await stream.receive())

    def names() -> Messages:
        after: str | None = ""
        while after is not None:
            page = store.names(request.prefix, after, _PAGE)
            yield encode("ListResponse", names=page.names)
            after = page.next

    def versions() -> Messages:
        after: int | None = 0
        while after is not None:
            page = store.versions(request.name, after, _PAGE)
            yield from batches("ListResponse", "versions", map(of_version, page.versions))
            after = page.next

    await _stream_out(stream, versions() if request.HasField("name") else names())


async def stats(store: Store, stream: Stream) -> None:
    request = decode("StatsRequest", await stream.receive())
    query = query_of(StatsQuery, request)

    def messages() -> Messages:
        pages = stats_pages(stream.while_wanted(store.stats), query.ref(request.name), query.ask())
        first = next(pages)
        yield encode("StatsResponse", version=of_version(first.version))
        for page in itertools.chain([first], pages):
            yield from batches("StatsResponse", "tensors", map(of_stats, page.tensors))

    await _stream_out(stream, messages())


async def diff(store: Store, stream: Stream) -> None:
    request = decode("DiffRequest", await stream.receive())
    query = query_of(DiffQuery, request)

    def messages() -> Messages:
        pages = diff_pages(stream.while_wanted(store.diff), query.refs(request.name), query.ask())
        first = next(pages)
        header = {"old": of_version(first.old), "new": of_version(first.new), "counts": first.counts}
        yield encode("DiffResponse", header=header)
        for page in itertools.chain([first], pages):
            yield from batches("DiffResponse", "changes", map(of_change, page.changes))

    await _stream_out(stream, messages())


async def delete(store: Store, stream: Stream) -> None:
    request = decode("DeleteRequest", await stream.receive())
    query = query_of(DeleteQuery, request)
    deleted = await stream.work(lambda: store.delete(query.ref(request.name), query.all), is_transfer=False)
    await stream.send([encode("DeleteResponse", deleted=deleted)])


async def _stream_out(stream: Stream, messages: Messages) -> None:
    def write() -> None:
        with contextlib.closing(messages):
            stream.write(messages)

    await stream.work(write, is_transfer=True)


Method = Callable[[Store, Stream], Awaitable[None]]
METHODS: dict[str, Method] = {
    "Put": put,
    "Get": get,
    "Info": info,
    "List": list_,
    "Stats": stats,
    "Diff": diff,
    "Delete": delete,
    "Call": call,
}
