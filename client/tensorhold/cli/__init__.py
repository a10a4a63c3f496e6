"""The `tensorhold` command. The server's commands join it by entry point.

To add a command, write a function whose docstring ends in `Examples:`, and list it in `_COMMANDS`, or in its
group. Help must not wait for NumPy, so a command imports the client inside its function.
"""

import inspect
import os
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points, version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tensorhold.cli import copy, diff, failures, files, keep, ls, place, rm, show, token, watch
from tensorhold.cli.options import Url

_COMMANDS: list[Callable[..., None]] = [
    files.push,
    files.pull,
    files.convert,
    ls.ls,
    show.show,
    diff.diff,
    rm.rm,
    keep.keep,
    watch.watch,
    place.place,
    place.devices,
    copy.copy,
]
_GROUPS = [token]
"""Modules with `COMMANDS`. The module's name and docstring are the group's."""
_SERVER_EXAMPLES = {
    "serve": "tensorhold serve --data /srv/tensorhold",
    "fsck": "tensorhold fsck --data /srv/tensorhold",
}
# Plain help takes no text for markup, and spares the import of Rich, which would double its time.
_STYLE: dict[str, Any] = {
    "no_args_is_help": True,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
}


class _Command(TyperCommand):
    """Arguments are shown as their metavars alone, without Typer's braces and types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(it.metavar) for it in self.params if it.param_type_name == "argument")]

    def get_help(self, ctx: Any) -> str:
        return re.sub(r" <(list\[)?str\]?>", lambda found: " " * len(found[0]), super().get_help(ctx))


def _print_version(asked: bool) -> None:
    if asked:
        print(version("tensorhold"))
        raise typer.Exit


def _root(
    url: Url = None,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """An exact, durable and fast store for tensors and checkpoints.

    Examples:
        tensorhold serve
        tensorhold push model.safetensors demo/model
        tensorhold show demo/model
        tensorhold pull demo/model model.pdparams
    """
    if url:
        os.environ["TENSORHOLD_URL"] = url


def _help(documented: object, examples: str = "") -> dict[str, Any]:
    text, _, found = (inspect.getdoc(documented) or "").partition("Examples:\n")
    lines = textwrap.indent(textwrap.dedent(found or examples), "  ")
    return {"help": text, "epilog": f"\b\nExamples:\n{lines}"}  # \b keeps the lines as they are


def application(first_argument: str) -> typer.Typer:
    # To parse an option imports pydantic, which a command's help should not wait for.
    has_options = not first_argument.isalpha()
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    app = typer.Typer(
        callback=_root if has_options else None,
        add_completion=has_options,
        add_help_option=has_options,
        context_settings=settings,
        **_help(_root),
        **_STYLE,
    )
    for command in _COMMANDS:
        app.command(cls=_Command, **_help(command))(failures.tidy_on_signals(command))
    for entry in entry_points(group="tensorhold.commands"):
        command = entry.load()
        app.command(entry.name, **_help(command, _SERVER_EXAMPLES.get(entry.name, "")))(command)
    for module in _GROUPS:
        group = typer.Typer(**_help(module), **_STYLE)
        for command in module.COMMANDS:
            name = command.__name__.rstrip("_")
            group.command(name, cls=_Command, **_help(command))(failures.tidy_on_signals(command))
        app.add_typer(group, name=module.__name__.rpartition(".")[2])
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    # An environment file from Windows leaves "\r" on each value, which would make a folder another one.
    os.environ.update({name: it.strip() for name, it in os.environ.items() if name.startswith("TENSORHOLD_")})
    with failures.reported():
        arguments = sys.argv[1:] if arguments is None else arguments
        application("".join(arguments[:1]))(arguments, prog_name="tensorhold")
