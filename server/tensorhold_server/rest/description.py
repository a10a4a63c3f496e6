"""What FastAPI cannot see of the routes: the gate's token and errors, and the file that an upload streams."""

from collections.abc import Callable
from typing import Any

import msgspec

from tensorhold.transports.wire import PROBLEM_MEDIA_TYPE, Problem
from tensorhold_server.rest.gate import PUBLIC_PATHS

_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
TAKES_FILE: dict[str, Any] = {"requestBody": {"content": _FILE}}
GIVES_FILE: dict[int | str, dict[str, Any]] = {
    200: {"description": "The file", "content": {**_FILE, "application/json": {}, "text/plain": {}}},
    206: {"description": "The bytes that Range asks for", "content": {"*/*": {}}},
    304: {"description": "If-None-Match has the file's ETag"},
}


def completed(describe: Callable[[], dict[str, Any]]) -> Callable[[], dict[str, Any]]:
    def describe_all() -> dict[str, Any]:
        document = describe()
        components = document.setdefault("components", {})
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        (problem,), own = msgspec.json.schema_components(
            [Problem], ref_template="#/components/schemas/{name}"
        )
        schemas = components["schemas"] = components.get("schemas", {}) | own
        # FastAPI's own answer to a bad parameter is never sent.
        for unused in ("HTTPValidationError", "ValidationError"):
            schemas.pop(unused, None)
        error = {"description": "An error", "content": {PROBLEM_MEDIA_TYPE: {"schema": problem}}}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["responses"].pop("422", None)
                operation["responses"] |= {"4XX": error, "5XX": error}
                operation["security"] = [] if path in PUBLIC_PATHS else [{"token": []}]
        return document

    return describe_all
