"""What HTTP adds to an upload: its headers, and hints on curl."""

from starlette.datastructures import Headers

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.versions import Draft, Version
from tensorhold_server.handling.queries import UploadQuery
from tensorhold_server.handling.uploads import store_file
from tensorhold_server.rest.bodies import file_in
from tensorhold_server.rest.exchange import Exchange
from tensorhold_server.store import Store

_REFUSED_HEADERS = {
    "content-range": "an upload cannot be resumed (Content-Range); send the whole file, without curl's -C",
    "content-encoding": "a compressed body (Content-Encoding) is not supported; send the file as it is",
    "if-match": "an upload cannot be conditional (If-Match); each one makes a new version",
    "if-none-match": "an upload cannot be conditional (If-None-Match); each one makes a new version",
}


def refuse_unsupported(headers: Headers) -> None:
    """To ignore one of these headers would store something other than what was meant."""
    for header, why in _REFUSED_HEADERS.items():
        if headers.get(header, "identity") != "identity":
            raise InvalidDataError(why)


def receive(store: Store, draft: Draft, query: UploadQuery, headers: Headers, exchange: Exchange) -> Version:
    def hint(is_json: bool) -> str | None:
        # Nothing in the request tells `-d` from `--data-binary`, or a dead pipe from a short file.
        if not is_json and headers.get("content-type") == "application/x-www-form-urlencoded":
            return "If you used curl -d, that drops bytes from a binary file: use -T or --data-binary"
        if exchange.length is None:
            return "If it came from a pipe, check that the command which wrote it succeeded"
        return None

    return store_file(store, draft, query, *file_in(exchange.body, exchange.length, headers), hint)
