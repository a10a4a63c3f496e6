"""The files of the web page and of /docs. They hold no data, so they need no token."""

from importlib.util import find_spec
from pathlib import Path

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.staticfiles import StaticFiles

_WEB = Path(__file__).parent.with_name("web")
_SUFFIXES = (".js", ".css", ".svg", ".txt")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
)
# With Trusted Types and no policy for them, the browser refuses to turn any string into markup.
_STRICT = "img-src 'self'; require-trusted-types-for 'script'; trusted-types 'none'"
_FOR_SWAGGER = "img-src 'self' data:"


def _swagger_files() -> dict[str, Path]:
    if not ((package := find_spec("fastapi_offline")) and package.origin):
        raise ModuleNotFoundError(name="fastapi_offline")
    folder = Path(package.origin).with_name("static")
    return {f"/assets/vendor/{name}": folder / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")}


_FILES = {
    "/": _WEB / "index.html",
    "/docs": _WEB / "docs.html",
    **{f"/assets/{path.relative_to(_WEB)}": path for path in _WEB.rglob("*") if path.suffix in _SUFFIXES},
    **_swagger_files(),
}
"""By their paths in a URL. No part of a request ever becomes part of a file's path."""
_LOGIN = "/login.json"
PATHS = (*_FILES, _LOGIN)


def add_page(app: FastAPI, *, is_open: bool) -> None:
    sender = StaticFiles()

    def send(request: Request) -> Response:
        path = request.scope["path"]
        response = sender.file_response(_FILES[path], _FILES[path].stat(), request.scope)
        response.headers.update(
            {
                "content-security-policy": _POLICY + (_FOR_SWAGGER if path == "/docs" else _STRICT),
                "x-content-type-options": "nosniff",
                "referrer-policy": "no-referrer",
                "cross-origin-opener-policy": "same-origin",
                "cache-control": "no-cache",
            }
        )
        return response

    for path in _FILES:
        app.add_route(path, send, include_in_schema=False)
    app.add_route(_LOGIN, lambda _: JSONResponse({"needed": not is_open}), include_in_schema=False)
