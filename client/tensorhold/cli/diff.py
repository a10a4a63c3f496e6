"""`diff`: what has changed between two versions."""

from typing import TYPE_CHECKING, Annotated, Literal

from tensorhold.cli import output
from tensorhold.cli.files import Only
from tensorhold.cli.options import Json, Url, connect, flag, name_argument, valued

if TYPE_CHECKING:
    from tensorhold.model.inspection import Change, Leaf

_HEADS = ["KEY", "STATUS", "RELATIVE", "LARGEST", "DIFFERING", "NONFINITE", "DETAIL"]


def diff(
    old: Annotated[str, name_argument("The old version's name.")],
    new: Annotated[str | None, name_argument("The new version's, if it is another.", "[NEW_NAME]")] = None,
    old_version: Annotated[int | None, valued("--old-version", "N", "The old version.")] = None,
    old_step: Annotated[int | None, valued("--old-step", "N", "The old version, by its step.")] = None,
    version: Annotated[int | None, valued("--version", "N", "The new version.", "-v")] = None,
    step: Annotated[int | None, valued("--step", "N", "The new version, by its step.", "-s")] = None,
    only: Only = None,
    order: Annotated[
        Literal["relative", "absolute", "tree"],
        valued("--order", "ORDER", "The largest relative (the default) or absolute change first, or tree."),
    ] = "relative",
    unchanged: Annotated[bool, flag("--unchanged", "List what is unchanged too.")] = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """Compare two versions without downloading them.

    By default they are a name's latest version and the one before it, or the latest versions of two names.

    Examples:
        tensorhold diff run7
        tensorhold diff run7 --old-step 1000 --step 2000 --only model
        tensorhold diff llama/base llama/tuned --json
    """
    from tensorhold.formats.json_arrays import spelled

    with connect(url) as client:
        found = client.diff(
            old,
            new,
            old_version=old_version,
            old_step=old_step,
            version=version,
            step=step,
            keys=only or None,
            order=order,
            unchanged=unchanged,
        )
    if json:
        versions = {"old": found.old, "new": found.new}
        output.say_json({**versions, "counts": found.counts, "changes": spelled(found.changes)})
        return
    counts = ", ".join(f"{count:,} {status}" for status, count in found.counts.items() if count)
    output.say(f"From {output.title(found.old)} to {output.title(found.new)}: {counts}")
    if found.changes:
        print()
        output.say_table(_HEADS, [_row(change) for change in found.changes], right=_HEADS[2:6])


def _row(it: "Change") -> list[object]:
    sides = dict.fromkeys(_described(leaf) for leaf in (it.old, it.new) if leaf)
    figures = [output.figure(it.relative), output.figure(it.largest), it.differing, it.nonfinite or None]
    return [output.keyed(it.key, it.rank), it.status, *figures, " -> ".join(sides)]


def _described(leaf: "Leaf") -> str:
    return leaf.value or f"{leaf.dtype} {list(leaf.shape or ())}"
