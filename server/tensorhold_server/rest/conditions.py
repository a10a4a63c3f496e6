"""Conditional and range requests (RFC 9110) on a file that has an entity tag."""

import re
from collections.abc import Callable
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response

from tensorhold.model.errors import ConflictError, InvalidDataError
from tensorhold_server.rest.gate import problem

_ONE_RANGE = re.compile(r"bytes=\s*(?:([0-9]{1,19})-([0-9]{1,19})?|-([0-9]{1,19}))\s*", re.IGNORECASE)


def _tags(headers: Headers, field: str) -> set[str]:
    return {tag.strip() for value in headers.getlist(field) for tag in value.split(",")}


def evaluate(
    headers: Headers, etag: str, size: int, version: int, is_pinned: Callable[[], bool]
) -> Response | range | None:
    """The answer that ends the request, or else the bytes to send, or None for all.

    `is_pinned` says whether the URL has always meant this very version.
    """
    if (required := _tags(headers, "if-match")) and not required & {etag, "*"}:
        return problem(HTTPStatus.PRECONDITION_FAILED, ConflictError.code, f"the ETag is now {etag}")
    if _tags(headers, "if-none-match") & {etag, f"W/{etag}", "*"}:
        return Response(status_code=HTTPStatus.NOT_MODIFIED, headers={"etag": etag})
    # A server may answer any range with the whole, as this one does for several ranges at once.
    found = _ONE_RANGE.fullmatch(headers.get("range", ""))
    if not found or headers.get("if-range", etag) != etag:
        return None
    first, last, suffix = (None if number is None else int(number) for number in found.groups())
    if first and last is None and not ("if-range" in headers or etag in required or is_pinned()):
        # `curl -C -` does not say which version its part is from.
        detail = (
            "the part that you have may be from another version. Start again with "
            f"version={version} in the URL, which can be resumed, or send If-Range"
        )
        return problem(HTTPStatus.PRECONDITION_REQUIRED, ConflictError.code, detail)
    if first is None:
        wanted = range(max(size - (suffix or 0), 0), size)
    elif last is not None and last < first:
        return None
    else:
        wanted = range(first, size if last is None else min(last + 1, size))
    if wanted:
        return wanted
    detail, extent = f"the file has {size:,} bytes", {"content-range": f"bytes */{size}"}
    return problem(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, InvalidDataError.code, detail, extent)
