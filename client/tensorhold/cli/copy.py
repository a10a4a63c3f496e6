"""`copy`: names from one server to another."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tensorhold.cli import output
from tensorhold.cli.options import Prefix, Quiet, bare, connect, flag, name_argument, valued
from tensorhold.model.errors import ConflictError, CorruptError, DeniedError, InvalidDataError, NoVersionError

if TYPE_CHECKING:
    from tensorhold.client import Client
    from tensorhold.transfer.copying import Outcome


def copy(
    names: Annotated[list[str] | None, name_argument("The names to copy.", "[NAME]...")] = None,
    origin: Annotated[str | None, valued("--from", "URL", "The source. By default the usual server.")] = None,
    target: Annotated[str | None, valued("--to", "URL", "The target. By default the usual server.")] = None,
    prefix: Prefix = False,
    everything: Annotated[bool, flag("--all", "Copy every name.")] = False,
    append: Annotated[bool, flag("--append", "Also add to names that have versions of their own.")] = False,
    from_token_file: Annotated[
        Path | None, valued("--from-token-file", "FILE", "The source's token, or set TENSORHOLD_FROM_TOKEN.")
    ] = None,
    to_token_file: Annotated[
        Path | None, valued("--to-token-file", "FILE", "The target's token, or set TENSORHOLD_TO_TOKEN.")
    ] = None,
    quiet: Quiet = False,
    json: Annotated[bool, flag("--json", "Print a line of JSON for each version.")] = False,
) -> None:
    """Copy names with all their versions to another server.

    Steps, metrics and rules come along. Run it again to carry on, or to send what is new.

    Examples:
        tensorhold copy --all --to https://backup.example --to-token-file backup.token
        TENSORHOLD_FROM_TOKEN=... tensorhold copy llama/ --prefix --from http://old-host:7470
    """
    from tensorhold.client.base import server_url
    from tensorhold.transfer.copying import copy_name

    if bool(names) == everything:
        raise InvalidDataError("say what to copy: either some names, or --all")
    if server_url(origin) == server_url(target):
        raise InvalidDataError("the source and the target are one server; name the other with --to or --from")
    results: Counter[str] = Counter()
    sent = refused = 0
    with _side("from", origin, from_token_file) as source, _side("to", target, to_token_file) as sink:
        for name in _names(source, names or [""], prefix or everything):
            outcomes = copy_name(source.service(), sink.service(), name, append=append, progress=not quiet)
            try:
                for outcome in outcomes:
                    results[outcome.result] += 1
                    sent += outcome.sent_bytes
                    _tell(outcome, quiet, json)
            except NoVersionError:  # it was deleted since the listing
                continue
            except ConflictError as error:
                refused += 1
                output.note(f"Left out {name}: {error}")
    if not (quiet or json):
        copied = output.counted(results["copied"], "version")
        output.say(f"Copied {copied} and sent {output.size(sent)}; {results['present']:,} already there")
    if left_out := results["damaged"] + results["out of order"] + refused:
        kind = CorruptError if results["damaged"] else ConflictError
        raise kind(f"the copy is incomplete: {left_out:,} left out, as listed above")


@contextlib.contextmanager
def _side(side: str, url: str | None, token_file: Path | None) -> Iterator["Client"]:
    from tensorhold.client.base import server_url
    from tensorhold.transports import tokens

    variable = f"TENSORHOLD_{side.upper()}_TOKEN"
    token = tokens.read(token_file) if token_file else os.environ.get(variable)
    # A blank token is none, so TENSORHOLD_TOKEN goes to the usual server alone.
    with connect(url, token=token or (None if server_url(url) == server_url(None) else " ")) as client:
        try:
            client.service().names("", "", 1)
        except DeniedError:
            advice = f"give its token in {variable}, or with --{side}-token-file"
            raise DeniedError(f"{server_url(url)} denies access; {advice}") from None
        yield client


def _names(source: "Client", given: list[str], prefix: bool) -> list[str]:
    found: list[str] = []
    for name in map(bare, given):
        matching = source.names(name) if prefix else [source.service().versions(name, 0, 1).versions[0].name]
        if name and not matching:
            raise NoVersionError(f"no name starts with {name!r}")
        found += matching
    return list(dict.fromkeys(found))


def _tell(outcome: "Outcome", quiet: bool, json: bool) -> None:
    title = output.title(outcome.version)
    if outcome.result == "damaged":
        output.note(f"Left out {title}, which is damaged: {outcome.detail}")
    elif outcome.result == "out of order":
        output.note(f"Left out {title}: the target has later ones; remove the name there and copy again")
    if json:
        output.say_json(outcome._asdict(), one_line=True)
    elif outcome.copy and outcome.result == "copied" and not quiet:
        output.say(f"{title} -> version {outcome.copy.version}, {output.size(outcome.sent_bytes)} sent")
