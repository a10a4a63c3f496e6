"""The `tensorhold` command. The server's commands join it by entry point."""

import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from tensorhold.model.errors import Error


def _print_version(asked: bool) -> None:
    if asked:
        print(version("tensorhold"))
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """An exact, durable and fast store for tensors and checkpoints."""


def main() -> None:
    app = typer.Typer(callback=_root, no_args_is_help=True, pretty_exceptions_enable=False)
    for command in entry_points(group="tensorhold.commands"):
        app.command(command.name)(command.load())
    try:
        app()
    except Error as error:
        sys.exit(f"tensorhold: {error}")
