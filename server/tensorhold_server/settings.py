"""What an operator can set."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import platformdirs

from tensorhold.model.errors import InvalidDataError

LogFormat = Literal["logfmt", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]


@dataclass(frozen=True)
class Settings:
    data: Path = field(default_factory=lambda: platformdirs.user_data_path("tensorhold"))
    host: str = "127.0.0.1"
    http_port: int = 7470
    grpc_port: int = 7471
    admin_token: str | None = field(default=None, repr=False)
    read_grace: float = 60
    """For how many seconds after its deletion, or its last read, a deleted version can still be read."""
    upload_expiry: float = 900
    """After how many silent seconds an unfinished upload is reclaimed."""
    idle_timeout: float = 60
    """For how many seconds a request may make no progress."""
    cpu_budget: int | None = None
    gpu_budget: int | None = None
    """The bytes that placed versions may take on each device. None leaves it to the device."""
    storage: str | None = None
    catalog: str | None = field(default=None, repr=False)
    """The URLs of a cluster's bucket and database, which take the place of `data`."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    insecure: bool = False
    """Whether it may serve beyond loopback without TLS."""
    no_token: bool = False
    log_format: LogFormat = "logfmt"
    log_level: LogLevel = "info"

    def __post_init__(self) -> None:
        if (self.storage is None) != (self.catalog is None):
            raise InvalidDataError(
                "a cluster needs both --storage s3://... and --catalog postgresql://...; "
                "one server on a folder needs neither"
            )
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidDataError("TLS needs both --tls-cert and --tls-key")
        if (token := self.admin_token) is not None and not (token.isascii() and token.isprintable()):
            raise InvalidDataError("TENSORHOLD_ADMIN_TOKEN must be printable ASCII, to fit in a header")
        if self.no_token and self.admin_token:
            raise InvalidDataError("there is both an admin token and --no-token; leave one out")

    @property
    def is_cluster(self) -> bool:
        return self.storage is not None
