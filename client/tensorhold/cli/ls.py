"""`ls`: names and versions."""

import contextlib
from typing import TYPE_CHECKING, Annotated

from tensorhold.cli import output
from tensorhold.cli.options import Json, Prefix, Url, bare, connect, name_argument
from tensorhold.model.errors import NoVersionError

if TYPE_CHECKING:
    from tensorhold.client import Client
    from tensorhold.model.versions import Version


def ls(
    name: Annotated[str, name_argument("A name, or the start of some.", "[NAME]")] = "",
    prefix: Prefix = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """List the names, or the versions of one.

    Examples:
        tensorhold ls
        tensorhold ls llama/
        tensorhold ls llama/run7 --json
    """
    name = bare(name)
    with connect(url) as client:
        names = client.names(name)
        if name and not prefix and (name in names or not names):
            _versions(client, name.rstrip("/") or name, json)  # of an unknown name, it suggests the near ones
            if len(names) > 1 and not json:
                output.note(f"--prefix lists the {len(names):,} names that start so.")
        else:
            _names(client, names, json)


def histories(client: "Client", names: list[str]) -> list[list["Version"]]:
    """The versions of each name that is still there."""
    found = []
    for name in names:
        with contextlib.suppress(NoVersionError):
            found.append(client.versions(name))
    return found


def _names(client: "Client", names: list[str], json: bool) -> None:
    found = [(versions[-1], len(versions)) for versions in histories(client, names)]
    if json:
        output.say_json([{"name": it.name, "versions": count, "latest": it} for it, count in found])
    elif not found:
        output.note("Nothing is stored there yet. Try: tensorhold push FILE NAME")
    else:
        heads = ["NAME", "VERSIONS", "LATEST", "STEP", "SIZE", "SAVED"]
        rows = [[it.name, n, it.version, it.step, output.size(it.nbytes), output.when(it)] for it, n in found]
        output.say_table(heads, rows, right=heads[1:5])


def _versions(client: "Client", name: str, json: bool) -> None:
    versions = client.versions(name)
    if json:
        output.say_json(versions)
        return
    heads = ["VERSION", "STEP", "TENSORS", "SIZE", "SAVED", "PLACE", "HEALTH", "METRICS"]
    rows = [
        [
            *(it.version, it.step, it.tensor_count, output.size(it.nbytes), output.when(it)),
            it.place + " only" * (not it.durable and it.place != "lost"),
            *(it.health, output.metrics(it)),
        ]
        for it in versions
    ]
    output.say_table(heads, rows, right=heads[:4])
    if keep := client.keep(name):
        output.note(f"Rule: {output.rule(keep)}")
