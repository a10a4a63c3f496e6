"""The server's commands. They import it only when run: the bare client lacks its packages."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorhold.model.errors import Error, InvalidDataError
from tensorhold_server.settings import LogFormat, LogLevel, Settings

_DEFAULTS = Settings()


def _option(variable: str, text: str, **limits: Any) -> Any:
    return typer.Option(envvar=f"TENSORHOLD_{variable}", help=text, **limits)


def _seconds(variable: str, text: str) -> Any:
    return _option(variable, text, min=0.01, max=1e9, metavar="SECONDS")


def _flag(variable: str, text: str) -> Any:
    return typer.Option(f"--{variable.lower().replace('_', '-')}", envvar=f"TENSORHOLD_{variable}", help=text)


def _file(variable: str, text: str) -> Any:
    return _option(variable, text, metavar="FILE")


def _parse_size(text: str) -> int:
    with _explained():
        from pydantic import ByteSize, TypeAdapter

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a size, such as 500MB or 8GiB") from None


def _size(variable: str, text: str) -> Any:
    return _option(variable, text, parser=_parse_size, metavar="SIZE")


Data = Annotated[Path, _option("DATA", "The folder that holds the store.", file_okay=False)]
Storage = Annotated[str | None, _option("STORAGE", "A cluster's s3://BUCKET/PREFIX.", metavar="URL")]
Catalog = Annotated[str | None, _option("CATALOG", "A cluster's postgresql://... database.", metavar="URL")]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        extra = "cluster" if error.name in ("obstore", "psycopg") else "server"
        raise Error(f"{error.name} is missing; install Tensorhold with its extra [{extra}]") from None
    except OSError as error:
        raise error if isinstance(error, Error) else Error(str(error)) from None


def _admin_token(file: Path | None) -> str | None:
    from tensorhold.transports import tokens

    given = os.environ.get("TENSORHOLD_ADMIN_TOKEN", "").strip()
    if file and given:
        raise InvalidDataError("there is both TENSORHOLD_ADMIN_TOKEN and a file with one; leave one out")
    if file and not (given := tokens.read(file)):
        raise InvalidDataError(f"{file} has no token in it")
    return given or None


def serve(
    data: Data = _DEFAULTS.data,
    storage: Storage = None,
    catalog: Catalog = None,
    host: Annotated[str, _option("HOST", "The address to listen on.")] = _DEFAULTS.host,
    http_port: Annotated[int, _option("HTTP_PORT", "0 takes a free one.", min=0, max=65535)] = (
        _DEFAULTS.http_port
    ),
    grpc_port: Annotated[int, _option("GRPC_PORT", "0 takes a free one.", min=0, max=65535)] = (
        _DEFAULTS.grpc_port
    ),
    tls_cert: Annotated[
        Path | None, _file("TLS_CERT", "The certificate and its chain, for both ports.")
    ] = None,
    tls_key: Annotated[Path | None, _file("TLS_KEY", "The certificate's private key.")] = None,
    insecure: Annotated[bool, _flag("INSECURE", "Serve beyond loopback without TLS.")] = False,
    no_token: Annotated[bool, _flag("NO_TOKEN", "Ask for no token. On loopback only.")] = False,
    admin_token_file: Annotated[
        Path | None, _file("ADMIN_TOKEN_FILE", "A file with the server's token.")
    ] = None,
    log_format: Annotated[
        LogFormat, _option("LOG_FORMAT", "Of the log's lines.", case_sensitive=False)
    ] = _DEFAULTS.log_format,
    log_level: Annotated[
        LogLevel, _option("LOG_LEVEL", "debug logs each request.", case_sensitive=False)
    ] = _DEFAULTS.log_level,
    read_grace: Annotated[
        float, _seconds("READ_GRACE", "How long a deleted version stays for those who are reading it.")
    ] = _DEFAULTS.read_grace,
    upload_expiry: Annotated[
        float, _seconds("UPLOAD_EXPIRY", "How long an unfinished upload waits for its client.")
    ] = _DEFAULTS.upload_expiry,
    idle_timeout: Annotated[
        float, _seconds("IDLE_TIMEOUT", "How long a request may make no progress.")
    ] = _DEFAULTS.idle_timeout,
    cpu_budget: Annotated[
        int | None, _size("CPU_BUDGET", "For versions in CPU memory. The default is half of what there is.")
    ] = None,
    gpu_budget: Annotated[
        int | None, _size("GPU_BUDGET", "For versions on each GPU. The default is half of what is free.")
    ] = None,
) -> None:
    """Run the server until it gets SIGTERM or Ctrl-C.

    Its token is TENSORHOLD_ADMIN_TOKEN, or else one that it makes and keeps in the data folder.
    """
    options = dict[str, Any](locals(), data=data.expanduser().resolve())  # each is the setting of its name
    with _explained():
        from tensorhold_server import serving

        serving.serve(Settings(admin_token=_admin_token(options.pop("admin_token_file")), **options))


def fsck(
    data: Data = _DEFAULTS.data,
    storage: Storage = None,
    catalog: Catalog = None,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="First replace the catalog with one made from storage alone.")
    ] = False,
) -> None:
    """Check every stored byte and name the damaged versions. Stop a lone server first."""
    with _explained():
        from tensorhold_server.store.fsck import fsck

        faults = 0
        for finding in fsck(
            Settings(data.expanduser().resolve(), storage=storage, catalog=catalog), rebuild=rebuild
        ):
            print(finding.text)
            faults += finding.is_damage
    if faults:
        raise Error(f"damaged versions: {faults}")
    print("Every version is intact.")
