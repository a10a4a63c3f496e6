"""`place` and `devices`: versions in the server's memory."""

from typing import Annotated

import typer

from tensorhold.cli import output
from tensorhold.cli.options import Json, Name, Number, Step, Url, connect


def place(
    name: Name,
    place: Annotated[
        str,
        typer.Argument(
            metavar="PLACE",
            help="disk, cpu, cuda:N or auto.",
            autocompletion=lambda: ["disk", "cpu", "cuda:0", "auto"],
        ),
    ],
    version: Number = None,
    step: Step = None,
    json: Json = False,
    url: Url = None,
) -> None:
    """Move a version into the server's CPU or GPU memory, or out.

    Examples:
        tensorhold place llama/base cuda:0
        tensorhold place run7 disk --step 1000
    """
    with connect(url) as client:
        placed = client.place(name, place, version=version, step=step)
    if json:
        output.say_json(placed)
    else:
        output.say(f"{output.title(placed)} is on {placed.place}")


def devices(json: Json = False, url: Url = None) -> None:
    """List the server's places in memory, and how full they are.

    Examples:
        tensorhold devices
    """
    with connect(url) as client:
        found = client.service().devices()
    if json:
        output.say_json(found.devices)
        return
    heads = ["PLACE", "VERSIONS", "USED", "BUDGET"]
    rows = [[it.name, it.versions, output.size(it.used), output.size(it.budget)] for it in found.devices]
    output.say_table(heads, rows, right=heads[1:])
    if found.no_gpu:
        output.note(f"The server has no GPU place, since {found.no_gpu}.")
