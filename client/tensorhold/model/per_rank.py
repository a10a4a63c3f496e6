"""The tree that one rank gets of a version whose ranks had different keys or values."""

from collections.abc import Callable, Iterable, Mapping

from tensorhold.model import keys
from tensorhold.model.errors import InvalidDataError, some
from tensorhold.model.manifest import Manifest, decode_tree
from tensorhold.model.meetings import World
from tensorhold.model.tree.nodes import SKIPPED, Node, with_children
from tensorhold.model.tree.walk import is_selected, keyed_children

PerRank = str | Mapping[str, str] | None
_CHOICES = ("first", "skip")


class RankChoices:
    """What `per_rank=` says to do with the values of a world of another size."""

    def __init__(self, per_rank: PerRank) -> None:
        rules = {"*": per_rank} if isinstance(per_rank, str) else per_rank or {}
        if not isinstance(rules, Mapping) or any(choice not in _CHOICES for choice in rules.values()):
            raise InvalidDataError(
                "per_rank= maps keys or globs to 'first' or 'skip', such as {'rng': 'skip'}"
            )
        self._rules = [(keys.Patterns(pattern), choice) for pattern, choice in rules.items()]

    def of(self, key: str) -> str | None:
        """The first rule that matches the key or, failing that, its nearest ancestor."""
        found = (
            choice for path in keys.lineage(key) for patterns, choice in self._rules if patterns.match(path)
        )
        return next(found, None)


def foreign_keys(manifest: Manifest, world: World) -> frozenset[str]:
    """In a world of the same size, the keys that only other ranks had in a dict that this rank had too."""
    if world.size != manifest.world_size:
        return frozenset()
    lacking = {key for key, ranks in manifest.rank_keys.items() if world.rank not in ranks}
    return frozenset(key for key in lacking if lacking.isdisjoint(keys.lineage(key)[1:]))


def tree_of_rank(
    manifest: Manifest,
    world: World,
    choices: RankChoices,
    selection: keys.Selection,
    *,
    own_keys: bool,
    more_buffers: Callable[[], Iterable[str]] = tuple,
) -> Node:
    """With `own_keys`, a world of the same size also gets just the keys that each rank had or asks for.

    `more_buffers` gives the keys that the reader knows to be a model's buffers. It is asked only at need.
    """
    same_world, undecided = world.size == manifest.world_size, []
    buffers = set(manifest.model_buffers)
    if not same_world and manifest.rank_values.keys() - buffers:
        buffers.update(more_buffers())

    asked = {path for text in (selection.keys.texts if selection.keys else ()) for path in keys.lineage(text)}

    def visit(node: Node, key: keys.Key) -> Node:
        if (
            same_world
            and own_keys
            and key is not None
            and key not in asked
            and world.rank not in manifest.rank_keys.get(key, [world.rank])
        ):
            return SKIPPED
        below = keyed_children(node, key)
        path = keys.ROOT if key is None else key
        documents = manifest.rank_values.get(path)
        if documents is None:
            return with_children(node, [visit(child, name) for name, child in below]) if below else node
        if same_world:
            return (
                decode_tree(documents[world.rank - 1]) if world.rank and documents[world.rank - 1] else node
            )
        choice = choices.of(path) or ("first" if key in buffers else None)
        if choice is None and is_selected(node, key, selection):
            undecided.append(path)
        return SKIPPED if choice == "skip" else node

    tree = visit(manifest.tree, None) if manifest.rank_values or manifest.rank_keys else manifest.tree
    if undecided:
        raise InvalidDataError(
            f"{some(undecided, 20)} differed among the {manifest.world_size} ranks that saved, "
            f"and {world.size} are loading; map each to 'first' or 'skip', "
            f"as in per_rank={{{undecided[0]!r}: 'skip'}}"
        )
    return tree
