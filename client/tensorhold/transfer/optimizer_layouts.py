"""What it takes to go between our layout of an optimizer and that of torch's `get_state_dict`.

Both key the state by parameter names. torch lists the groups, each with its members' names, and leaves
out the parameters that have no state.
"""

from collections.abc import Callable

from tensorhold.frameworks.stateful import MEMBERS, OPTIONS, STATE
from tensorhold.model.tree.build import build_keys
from tensorhold.model.tree.nodes import SKIPPED, Node, children, dict_node, is_mapping


def _items(node: Node) -> dict[object, Node]:
    return dict(zip(build_keys(node[1]), node[2], strict=True)) if is_mapping(node) else {}


def _mapping(items: dict[object, Node]) -> Node:
    return dict_node(items, items.values())


def in_our_layout(node: Node) -> Node:
    """A stored optimizer, converted if it has torch's layout."""
    parts = _items(node)
    groups, state = parts.get(OPTIONS), parts.get(STATE, _mapping({}))
    if is_mapping(groups) or not (listed := children(groups)) or not (state is SKIPPED or is_mapping(state)):
        return node
    states = _items(state)
    options: dict[object, Node] = {}
    every_key = [*parts, *states]
    for group in map(_items, listed):
        if (names := children(group.get(MEMBERS[0]))) is None:
            return node
        every_key += [*names, *group]
        shared = _mapping({option: value for option, value in group.items() if option not in MEMBERS})
        options |= {name: shared for name in names if type(name) is str}
    if any(type(key) is not str for key in every_key):
        return node
    if state is not SKIPPED:
        state = _mapping(dict.fromkeys(options, _mapping({})) | states)
    return _mapping(parts | {STATE: state, OPTIONS: _mapping(options)})


def are_equal(first: Node, second: Node, checksum: Callable[[int], object]) -> bool:
    """Of stored options. Each pipeline stage stores a tensor of its own for a learning rate that is one."""
    if first == second:
        return True
    if type(first) is type(second) is int:
        return checksum(first) == checksum(second)
    return (
        type(first) is type(second) is list
        and len(first) == len(second)
        and first[:1] != ["int"]
        and all(are_equal(*pair, checksum) for pair in zip(first, second, strict=True))
    )
