"""Make, list and revoke access tokens.

Examples:
    tensorhold token create write team/a --expires 30d
    tensorhold token show
"""

import os
import socket
import urllib.parse
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tensorhold.cli import output
from tensorhold.cli.options import Json, Url, connect, flag, name_argument, valued
from tensorhold.model.errors import DeniedError, InvalidDataError


def _scope(token: Any) -> str:
    return f"{token.rights} rights on {token.prefix or 'every name'}"


def _day(moment: Any) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else "never"


def create(
    rights: Annotated[
        Any,
        typer.Argument(
            metavar="RIGHTS",
            help="monitor, read, write or admin. Each includes those before it.",
            parser=str,
            autocompletion=lambda: ["monitor", "read", "write", "admin"],
        ),
    ],
    prefix: Annotated[str, name_argument("It covers this name and those below it.", "[PREFIX]")] = "",
    everything: Annotated[bool, flag("--all", "It covers every name.")] = False,
    expires: Annotated[
        str | None, valued("--expires", "TIME", "How long it lasts, such as 12h or 30d.")
    ] = None,
    note: Annotated[str, valued("--note", "TEXT", "Whose it is, or what it is for.")] = "",
    json: Json = False,
    url: Url = None,
) -> None:
    """Make a token, and print it. It cannot be shown again.

    Examples:
        tensorhold token create write team/a --expires 30d --note "trainers of team A"
        tensorhold token create monitor --all > prometheus.token
    """
    if bool(prefix) == everything:  # an unset variable in a script must not open every name
        raise InvalidDataError("say which names the token covers: either a prefix, or --all")
    with connect(url) as client:
        made = client.create_token(rights, prefix, expires=expires, note=note)
    if json:
        output.say_json(made)
    else:
        output.say(made.secret)
        output.note(f"Token {made.id} has {_scope(made)}. It expires: {_day(made.expires)}.")


def list_(
    everything: Annotated[bool, flag("--all", "Also those that are expired or revoked.")] = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """List the tokens, without their secrets.

    Examples:
        tensorhold token list
    """
    with connect(url) as client:
        found = [token for token in client.tokens() if everything or token.state == "active"]
    if json:
        output.say_json(found)
    elif not found:
        output.note("There is no token but the server's own. `tensorhold token create` makes one.")
    else:
        heads = ["ID", "RIGHTS", "PREFIX", "CREATED", "EXPIRES", "STATE", "NOTE"]
        rows = [
            [it.id, it.rights, it.prefix or "*", _day(it.created), _day(it.expires), it.state, it.note]
            for it in found
        ]
        output.say_table(heads, rows)


def revoke(
    token: Annotated[
        str, typer.Argument(metavar="ID", help="As `token list` shows it, or the token itself.")
    ],
    json: Json = False,
    url: Url = None,
) -> None:
    """End a token at once, and those that it has made.

    Examples:
        tensorhold token revoke 3f9a1c0b72de
    """
    with connect(url) as client:
        revoked = client.revoke_token(token)
    if json:
        output.say_json(revoked)
        return
    for each in revoked:
        output.say(f"Revoked {each.id}, which had {_scope(each)}")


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


COMMANDS: list[Callable[..., None]] = [create, list_, revoke, show]
