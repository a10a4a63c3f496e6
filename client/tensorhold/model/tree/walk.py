"""Go through a stored tree by key, and choose parts of it."""

from collections.abc import Iterator

from tensorhold.model import keys
from tensorhold.model.errors import NotFoundError
from tensorhold.model.limits import MAX_KEY_CHARACTERS, check_limit
from tensorhold.model.tree.build import build_keys
from tensorhold.model.tree.nodes import MAPPINGS, SKIPPED, Node, children, with_children


def keyed_children(node: Node, key: keys.Key) -> list[tuple[str, Node]]:
    below = children(node)
    if not below:
        return []
    segments = keys.segments(build_keys(node[1])) if node[0] in MAPPINGS else map(str, range(len(below)))
    return [(keys.join(key, segment), child) for segment, child in zip(segments, below, strict=True)]


def leaves(node: Node, key: keys.Key = None) -> Iterator[tuple[str, Node]]:
    """Each tensor, plain value and empty container, with its key. That of a lone value is ""."""
    if not children(node):
        yield key or "", node
    for child_key, child in keyed_children(node, key):
        yield from leaves(child, child_key)


def tensor_keys(node: Node) -> list[tuple[str, int]]:
    """The key and index of each tensor. A tied one appears once for each of its keys."""
    return [(key, leaf) for key, leaf in leaves(node) if type(leaf) is int]


def key_of(node: Node, tensor: int) -> str:
    """The first key of a tensor, for a message."""
    return next(key for key, index in tensor_keys(node) if index == tensor)


def tensor_indexes(*roots: Node) -> set[int]:
    found: set[int] = set()
    pending = [list(roots)]
    while pending:
        nodes = pending.pop()
        found.update([child for child in nodes if type(child) is int])
        pending += [below for child in nodes if type(child) is list and (below := children(child))]
    return found


def check_key_lengths(root: Node) -> None:
    """One long key above many values is a small tree, whose keys no memory could hold."""
    total, pending = 0, [(root, 0)]
    while pending:
        node, length = pending.pop()
        below = children(node) or []
        total += length * len(below)
        check_limit("characters in all keys, written as paths", total, MAX_KEY_CHARACTERS)
        if list in map(type, below):
            names = node[1] if node[0] in MAPPINGS else range(len(below))
            pending += [
                (child, length + 1 + len(str(name)))
                for name, child in zip(names, below, strict=True)
                if type(child) is list and children(child)
            ]


def _all_keys(node: Node, key: keys.Key) -> Iterator[str]:
    for child_key, child in keyed_children(node, key):
        yield child_key
        yield from _all_keys(child, child_key)


def subtree(root: Node, key: str) -> Node:
    node, path = root, None
    for segment in key.split("/") if children(root) is not None or key else ():
        # Most keys are strings with nothing to escape, and are found without spelling out their siblings.
        if children(node) and node[0] in MAPPINGS and "~" not in segment and segment in node[1]:
            node, path = node[2][node[1].index(segment)], keys.join(path, segment)
            continue
        below, path = dict(keyed_children(node, path)), keys.join(path, segment)
        if path not in below:
            raise _unknown(root, key)
        node = below[path]
    return node


def _unknown(root: Node, key: str) -> NotFoundError:
    return NotFoundError(
        f"no key matches {key!r}{keys.suggestion(key, [known for known, _ in leaves(root)])}"
    )


def is_selected(node: Node, key: keys.Key, selection: keys.Selection) -> bool:
    """Whether the selection leaves anything of the node at this key."""
    return any(
        any(selection.includes(path, inherited=False) for path in paths)
        and not any(map(selection.excludes, paths))
        for paths in (keys.lineage(leaf_key) for leaf_key, _ in leaves(node, key))
    )


def select(root: Node, selection: keys.Selection) -> Node:
    """The tree with SKIPPED in place of all that the selection leaves out."""
    if selection.keys is None and selection.exclude is None:
        return root
    for patterns in filter(None, (selection.keys, selection.exclude)):
        patterns.prefer_exact(_all_keys(root, None))

    def prune(node: Node, key: str, inherited: bool) -> Node:
        included = selection.includes(key, inherited=inherited)
        # Go below an excluded key too, so that a pattern that matches there is not called unknown.
        below = [prune(child, child_key, included) for child_key, child in keyed_children(node, key)]
        if selection.excludes(key) or not (included or any(child is not SKIPPED for child in below)):
            return SKIPPED
        return with_children(node, below) if below else node

    if children(root) is None:
        pruned = prune(root, "", False)
    else:
        pruned = with_children(root, [prune(child, key, False) for key, child in keyed_children(root, None)])
    if selection.keys and (unknown := selection.keys.unused):
        raise _unknown(root, unknown[0])
    return pruned
