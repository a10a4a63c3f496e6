"""Fill existing state from a source. Everything is compared before anything changes."""

from collections.abc import Callable

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.source import Source
from tensorhold.model.tree.nodes import SKIPPED
from tensorhold.model.tree.walk import leaves
from tensorhold.transfer.into_objects import ObjectMatcher
from tensorhold.transfer.restore import LoadOptions

_MISMATCHES_SHOWN = 20

Settle = Callable[[list[str]], list[str]]
"""Given the stored keys that this rank has no place for, says for which of them no other rank has one."""


def load_into(
    source: Source, target: object, options: LoadOptions, *, strict: bool, settle: Settle | None = None
) -> dict[str, str]:
    """Fill the target's tensors and set its plain values. Returns why each skipped key was skipped."""
    matcher = ObjectMatcher(source, options, target)
    matcher.match(source.tree, target, None, None)
    mismatches = matcher.mismatches
    if settle:
        spare = [
            leaf for key, node in matcher.spare.items() for leaf, it in leaves(node, key) if it is not SKIPPED
        ]
        mismatches = {key: why for key, why in mismatches.items() if key not in matcher.spare}
        _refuse(mismatches, strict)
        mismatches |= dict.fromkeys(settle(spare), "it is stored, but no rank's into= has such a key")
    _refuse(mismatches, strict)
    matcher.targets.fill()
    for change in (*matcher.changes, *matcher.last_changes):
        change()
    # They refer back to the matcher, which would hold the replaced state until garbage is collected.
    matcher.changes.clear()
    matcher.last_changes.clear()
    return mismatches


def _refuse(mismatches: dict[str, str], strict: bool) -> None:
    if strict and mismatches:
        lines = [f"  {key!r}: {why}" for key, why in list(mismatches.items())[:_MISMATCHES_SHOWN]]
        if len(mismatches) > len(lines):
            lines.append(f"  and {len(mismatches) - len(lines)} more")
        heading = "into= does not match what is stored, so nothing was changed (strict=False loads the rest):"
        raise InvalidDataError("\n".join([heading, *lines]))
