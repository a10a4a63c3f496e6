"""The arguments and options that several commands take, and the way to the server."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorhold.cli.output import note
from tensorhold.model.errors import Error

if TYPE_CHECKING:
    from tensorhold.client import Client
    from tensorhold.transfer.download import StoredSource


def connect(url: str | None, **options: Any) -> "Client":
    from tensorhold.client import Client

    return Client(url, **options)


def bare(name: str) -> str:
    from tensorhold.client.base import bare_name

    return bare_name(name)


@contextlib.contextmanager
def stored(
    url: str | None, name: str, version: int | None, step: int | None, healthy: bool
) -> Iterator["StoredSource"]:
    from tensorhold.model.versions import Ref, faults_of

    ref = Ref(bare(name), version, step, healthy=healthy)
    with connect(url) as client, contextlib.closing(client.source_of(ref)) as source:
        if source.skipped:
            note(f"Taking {source.version.label}, since {faults_of(source.skipped)}")
        yield source


def complete_name(context: typer.Context, incomplete: str) -> list[str]:
    url, prefix = context.params.get("url") or context.find_root().params.get("url"), bare(incomplete)
    with contextlib.suppress(Error), connect(url, timeout=0.5) as client:
        return [incomplete + name[len(prefix) :] for name in client.service().names(prefix, "", 200).names]
    return []


def name_argument(text: str, metavar: str = "NAME") -> Any:
    return typer.Argument(metavar=metavar, help=text, autocompletion=complete_name, show_default=False)


def flag(name: str, text: str, *short: str) -> Any:
    return typer.Option(name, *short, help=text)


def valued(name: str, metavar: str, text: str, *short: str, **more: Any) -> Any:
    return typer.Option(name, *short, metavar=metavar, help=text, show_default=False, **more)


Name = Annotated[str, name_argument("A name such as llama/run7, with or without th://.")]
Url = Annotated[
    str | None, valued("--url", "URL", "The server. By default TENSORHOLD_URL, or the local one.")
]
Json = Annotated[bool, flag("--json", "Print JSON.")]
Number = Annotated[int | None, valued("--version", "N", "This version rather than the latest.", "-v")]
Step = Annotated[int | None, valued("--step", "N", "The last version with this step.", "-s")]
Healthy = Annotated[bool, flag("--healthy", "The newest version that is intact and has no NaN.")]
Slice = Annotated[str | None, valued("--slice", "INDEX", "This part of each tensor, such as 0:4,::2.")]
AllowPickle = Annotated[bool, flag("--allow-pickle", "Carry pickled objects, which can run any code.")]
Quiet = Annotated[bool, flag("--quiet", "No progress bar and no summary.", "-q")]
Prefix = Annotated[bool, flag("--prefix", "Take every name that starts with NAME.")]
