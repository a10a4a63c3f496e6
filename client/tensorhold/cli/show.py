"""`show`: what is in a version or a file."""

import contextlib
import os
from collections.abc import Iterator
from typing import Annotated

import typer

from tensorhold.cli import output
from tensorhold.cli.options import (
    AllowPickle,
    Healthy,
    Json,
    Number,
    Slice,
    Step,
    Url,
    flag,
    name_argument,
    stored,
    valued,
)
from tensorhold.model.errors import InvalidDataError, NoVersionError


def _is_local(where: str) -> bool:
    """No name starts like a path."""
    looks_local = where == "-" or where.startswith(("/", "./", "../"))
    return looks_local or (not where.startswith("th://") and os.path.isfile(where))


@contextlib.contextmanager
def _or_a_file(where: str) -> Iterator[None]:
    """What is no name may have been meant as a path."""
    try:
        yield
    except NoVersionError as error:
        if os.path.isdir(where):
            raise NoVersionError(f"{error}; for the folder write ./{where}") from None
        if os.path.splitext(where)[1] and not where.startswith("th://"):
            raise NoVersionError(f"there is no file {where!r}, and {error}") from None
        raise


def show(
    where: Annotated[str, name_argument("A name, a file, ./FOLDER, or - for standard input.", "NAME|FILE")],
    key: Annotated[
        str | None,
        typer.Argument(
            metavar="[KEY]", help="A subtree to list, or a tensor to print. With --stats, also a glob."
        ),
    ] = None,
    version: Number = None,
    step: Step = None,
    healthy: Healthy = False,
    depth: Annotated[int | None, valued("--depth", "N", "List only so many levels.", "-d", min=1)] = None,
    slice: Slice = None,
    stats: Annotated[bool, flag("--stats", "Each tensor's statistics, which the server works out.")] = False,
    nan: Annotated[bool, flag("--nan", "The statistics of only the tensors that have NaN.")] = False,
    bins: Annotated[int | None, valued("--bins", "N", "The statistics with histograms.", min=1)] = None,
    allow_pickle: AllowPickle = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """Show the tree of a version or a file, or print one tensor.

    A file that exists goes before a name that is spelled the same; th:// always means the name.

    Examples:
        tensorhold show run7 --depth 2
        tensorhold show run7 model/wte.weight --slice 0:2,:8
        tensorhold show run7 'model/*.weight' --stats
        tensorhold show run7 model/wte.weight --stats --bins 20
        tensorhold show model.safetensors
    """
    if stats or nan or bins:
        from tensorhold.cli import statistics

        if _is_local(where):
            raise InvalidDataError(f"statistics are of stored versions: push the file, or write th://{where}")
        if depth is not None or slice is not None:
            raise InvalidDataError("statistics are of whole tensors, and take neither --depth nor --slice")
        with _or_a_file(where):
            if healthy:
                with stored(url, where, version, step, healthy) as held:
                    version, step = held.version.version, None
            statistics.show(url, where, version, step, key, nan, bins or 0, json)
        return
    from tensorhold.cli import sources, trees

    if _is_local(where):
        if version is not None or step is not None or healthy:
            raise InvalidDataError(f"a file has no versions; for the stored name write th://{where}")
        with sources.opened(where, allow_pickle) as source:
            part = sources.part_of(source, key, slice)
            if json:
                output.say_json({"file": output.plain(where), **trees.document(part, key)})
            else:
                output.say(f"{'Standard input' if where == '-' else f'File {where}'}: {trees.totals(source)}")
                trees.say(part, key, depth)
        return
    with _or_a_file(where), stored(url, where, version, step, healthy) as held:
        part, found = sources.part_of(held, key, slice), held.version
        if json:
            import msgspec

            output.say_json({**msgspec.structs.asdict(found), **trees.document(part, key)})
            return
        output.say(output.summary(found))
        ranks, faults = held.manifest.world_size, ", ".join(filter(None, found.faulty_keys))
        output.say(
            f"Saved {output.when(found)}{f' by {ranks:,} ranks' * (ranks > 1)}; place: {found.place}; "
            f"health: {found.health}{f' in {faults}' * bool(faults)}"
        )
        trees.say(part, key, depth)
