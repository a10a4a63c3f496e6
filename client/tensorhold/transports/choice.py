"""Which transport a URL means."""

import functools
from collections.abc import Callable

from tensorhold.model.errors import Error
from tensorhold.transports.connections import Pool
from tensorhold.transports.endpoints import Endpoint
from tensorhold.transports.http import HttpService
from tensorhold.transports.remote import RemoteService


def transport_for(
    url: str, token: str | None, ca: str | None
) -> tuple[Endpoint, Callable[[float], RemoteService]]:
    """The connections, and what makes a service on them from the seconds for which a request may stall."""
    if not url.lower().startswith(("grpc://", "grpcs://")):
        pool = Pool(url, token, ca)
        return pool, functools.partial(HttpService, pool)
    try:
        from tensorhold.transports.grpc import GrpcService
        from tensorhold.transports.grpc_channels import Channels
    except ModuleNotFoundError as error:
        raise Error(f"{error.name} is missing; install Tensorhold with its extra [grpc]") from None
    channels = Channels(url, token, ca)
    return channels, functools.partial(GrpcService, channels)
