"""A server's URL and token, checked, whatever the transport."""

import codecs
import contextlib
import os
import re
import socket
import ssl
import urllib.parse
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from tensorhold.model.errors import DeadlineError, DeniedError, Error, InvalidDataError, UnavailableError

MAX_IDLE_SECONDS = 30
"""Less than the server's, and than that of the usual load balancers, which drop connections silently."""
_PROBE_SECONDS = 0.5
_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 7471, "grpcs": 443}


def target_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def pem_in(path: str | Path) -> bytes:
    """For gRPC, which unlike OpenSSL does not skip a byte-order mark."""
    return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)


def _trusting(ca: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        why = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidDataError(f"cannot use {ca!r} as the CA: {why}") from None


class Endpoint(ABC):
    connections = min(max(os.cpu_count() or 4, 4), 8)
    """How many packs travel at once, by default."""

    def __init__(self, url: str, token: str | None, ca: str | None) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            port = parts.port
        except ValueError as error:
            raise InvalidDataError(f"the server's URL is malformed: {error}") from None
        if parts.username or parts.query:
            raise InvalidDataError("the server's URL has no user or query; pass the token separately")
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or not re.fullmatch("[!-~]+", url):
            raise InvalidDataError(
                "the server's URL looks like http://HOST:7470, https://HOST, grpc://HOST:7471 or "
                f"grpcs://HOST, not {url!r}"
            )
        if token is not None and not (token.isascii() and token.isprintable()):
            raise DeniedError("the token has characters that no token has")
        self.url = url.rstrip("/")
        self.path = parts.path.rstrip("/")
        self.has_connected = False
        self._host = parts.hostname
        self._port = port or _DEFAULT_PORTS[parts.scheme]
        self._tls = _trusting(ca) if parts.scheme.endswith("s") else None
        self._ca = ca
        self._token = token
        self._found_token = False

    def __reduce__(self) -> tuple[type[Self], tuple[str, str | None, str | None]]:
        return type(self), (self.url, self._token, self._ca)

    @abstractmethod
    def close(self) -> None:
        """Close the idle connections."""

    def _kept(self, token: str | None) -> str | None:
        """A server whose token has gone is restarting, and to go on without would only be denied."""
        if token is None and self._found_token:
            raise UnavailableError("the server whose token was found has stopped")
        self._found_token = token is not None
        return token

    def stalled(self, awaited: str, seconds: float) -> DeadlineError:
        return DeadlineError(f"{self.url} made no progress on {awaited} for {seconds:g} s")

    def untrusted(self, why: object) -> Error:
        return Error(f"the certificate of {self.url} is not trusted: {why}; TENSORHOLD_CA names a private CA")

    def broken(self, why: object) -> Error:
        """For a request that got no answer. With the wrong scheme, no retry would help."""
        if self._tls and "WRONG_VERSION_NUMBER" in str(why):
            scheme, _, rest = self.url.partition(":")
            return Error(f"{self.url} does not speak TLS; the server's URL may be {scheme[:-1]}:{rest}")
        return (None if self.has_connected else self.wrong_scheme()) or self.unreachable(why)

    def wrong_scheme(self) -> Error | None:
        """An error if the URL is plain, and the port is not."""
        if not self._tls and self.probe_tls() is not None:
            return Error(f"{self.url} speaks TLS; set the server's URL to {self.url.replace(':', 's:', 1)}")
        return None

    def probe_tls(self) -> str | None:
        """None if the port does not speak TLS, else "h2" if it takes HTTP/2. Nothing is sent over it."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(["h2", "http/1.1"])
        with (
            contextlib.suppress(OSError, UnicodeError),
            socket.create_connection((self._host, self._port), _PROBE_SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=self._host) as link,
        ):
            return link.selected_alpn_protocol() or ""
        return None

    def wrong_port(self, scheme: str) -> Error:
        """The port seems to speak `scheme`. A proxy in trouble can look the same, so it is tried again."""
        self.has_connected = False
        kind = "gRPC" if scheme.startswith("grpc") else "HTTP"
        return UnavailableError(
            f"{self.url} seems to be the server's {kind} port; give its other port, or set the server's URL "
            f"to {scheme}://{target_of(self._host, self._port)}"
        )

    def unreachable(self, why: object) -> UnavailableError:
        if self.has_connected:
            return UnavailableError(f"lost the connection to {self.url}: {why}")
        return UnavailableError(
            f"cannot reach {self.url} ({why}); start a server with `tensorhold serve`, or set TENSORHOLD_URL"
        )
