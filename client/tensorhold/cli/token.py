"""Work with access tokens.

Examples:
    tensorhold token show
"""

import os
import socket
import urllib.parse
from collections.abc import Callable

from tensorhold.cli import output
from tensorhold.cli.options import Url, connect
from tensorhold.model.errors import DeniedError


def show(url: Url = None) -> None:
    """Print the token that this client would use.

    That is TENSORHOLD_TOKEN, or else the token of a server that this account runs.

    Examples:
        curl -H "Authorization: Bearer $(tensorhold token show)" localhost:7470/v1/names
    """
    output.say(os.environ.get("TENSORHOLD_TOKEN", "").strip() or _published(url))


def _published(url: str | None) -> str:
    from tensorhold.client.base import server_url
    from tensorhold.transports import tokens

    with connect(url) as client:
        client.service().names("", "", 1)  # which says so if there is no server, or no token for it
    address = urllib.parse.urlsplit(server_url(url))
    with socket.create_connection((address.hostname, address.port or address.scheme), timeout=10) as link:
        if token := tokens.find(*link.getpeername()[:2]):
            return token
    raise DeniedError("this account has no token for that server; set TENSORHOLD_TOKEN")


COMMANDS: list[Callable[..., None]] = [show]
