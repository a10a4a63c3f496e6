"""`rm`: deleting versions."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tensorhold.cli import output
from tensorhold.cli.ls import histories
from tensorhold.cli.options import Json, Prefix, Url, bare, connect, flag, name_argument, valued
from tensorhold.model.errors import Error, InvalidDataError, NotFoundError, NoVersionError

if TYPE_CHECKING:
    from tensorhold.client import Client
    from tensorhold.model.versions import Version

_LISTED = 8


def rm(
    names: Annotated[list[str], name_argument("The names, with or without th://.", "NAME...")],
    version: Annotated[
        list[int] | None, valued("--version", "N", "Only this version. It can be repeated.", "-v")
    ] = None,
    step: Annotated[
        list[int] | None, valued("--step", "N", "Only the versions with this step. It can be repeated.", "-s")
    ] = None,
    prefix: Prefix = False,
    dry_run: Annotated[bool, flag("--dry-run", "Say what would go, and delete nothing.", "-n")] = False,
    yes: Annotated[bool, flag("--yes", "Do not ask.", "-y")] = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """Delete versions, or whole names.

    It asks before it deletes more than one version. A version that is saved meanwhile stays.

    Examples:
        tensorhold rm run7 --step 1000
        tensorhold rm scratch/ --prefix --dry-run
        tensorhold rm run7 --yes
    """
    if prefix and (version or step or not all(map(bare, names))):
        raise InvalidDataError("--prefix takes the start of some names, and no --version or --step")
    with connect(url) as client:
        doomed = {
            versions[0].name: _chosen(client, versions, version or [], step or [])
            for name in names
            for versions in (_below(client, name) if prefix else [client.versions(name)])
        }
        everything = [it for versions in doomed.values() for it in versions]
        if len(everything) > 1 and not (yes or dry_run):
            _confirm(list(doomed.values()), len(everything))
        for name, versions in doomed.items():
            if not dry_run:
                _delete(client, name, versions, whole=not (version or step))
            if not json:
                output.say(f"{'Would delete' if dry_run else 'Deleted'} {_described(versions)}")
    if json:
        output.say_json(everything)


def _below(client: "Client", prefix: str) -> list[list["Version"]]:
    if not (found := histories(client, client.names(prefix))):
        raise NotFoundError(f"no name starts with {bare(prefix)!r}")
    return found


def _chosen(
    client: "Client", versions: list["Version"], numbers: list[int], steps: list[int]
) -> list["Version"]:
    """What is asked for and absent raises, in the server's words."""
    name = versions[0].name
    for number in set(numbers) - {it.version for it in versions}:
        versions = [*versions, client.info(name, version=number)]
    for step in set(steps) - {it.step for it in versions}:
        versions = [*versions, client.info(name, step=step)]
    return [it for it in versions if it.version in numbers or it.step in steps or not (numbers or steps)]


def _described(versions: list["Version"]) -> str:
    if len(versions) == 1:
        return output.title(versions[0])
    numbers = [str(it.version) for it in versions]
    listed = numbers if len(numbers) <= _LISTED else [*numbers[:3], "...", *numbers[-3:]]
    return f"{len(versions):,} versions of {versions[0].name} ({', '.join(listed)})"


def _confirm(doomed: list[list["Version"]], count: int) -> None:
    if not sys.stdin.isatty():
        raise InvalidDataError(f"this would delete {count:,} versions; pass --yes, or --dry-run to list them")
    for versions in doomed:
        output.note(f"  {_described(versions)}")
    if not typer.confirm(f"Delete these {count:,} versions for good?", err=True):
        raise Error("nothing was deleted")


def _delete(client: "Client", name: str, versions: list["Version"], *, whole: bool) -> None:
    """By number, so that nothing goes that was not shown."""
    for version in versions:
        with contextlib.suppress(NotFoundError):  # retention was quicker
            client.delete(name, version=version.version)
    if whole:
        try:
            client.versions(name)
        except NoVersionError:
            client.keep(name, None)  # it would lie in wait for the name's next user
