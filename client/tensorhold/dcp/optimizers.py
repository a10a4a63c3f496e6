"""Optimizers that were saved as objects, under the keys that torch's `get_state_dict` gives them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorhold.dcp.common import Path
from tensorhold.dcp.entries import Entry, dotted
from tensorhold.frameworks.stateful import KIND, MEMBERS, OPTIONS, STATE
from tensorhold.model.errors import InvalidDataError, some
from tensorhold.model.tree.nodes import SKIPPED
from tensorhold.transfer.optimizer_layouts import are_equal

_OF_A_GROUP = re.compile(rf"((?:.*\.)?{OPTIONS})\.(\d+)\.(.+)", re.DOTALL)


class StoredOptimizers:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._ties: defaultdict[int, list[str]] = defaultdict(list)
        roots = {path[:-1] for path, node in entries.values() if path[-1] == KIND and type(node) is str}
        for path, node in entries.values() if roots else ():
            if type(node) is int:
                self._ties[node].append(str(path[-1]))
        self._groups: dict[str, dict[str, dict[str, Entry]]] = {}
        """By the key of an optimizer's groups and a parameter's name, its options."""
        self.tied_state: dict[str, Entry] = {}
        """State under the other names of a tied parameter. torch takes the one that was registered first."""
        for root in roots:
            self._add(root, entries)

    def _add(self, root: Path, entries: Mapping[str, Entry]) -> None:
        parts: dict[object, dict[str, dict[str, Entry]]] = {STATE: {}, OPTIONS: {}}
        for entry in entries.values():
            below = entry.path[len(root) :]
            if entry.path[: len(root)] == root and len(below) > 2 and below[0] in parts:
                parts[below[0]].setdefault(str(below[1]), {})[dotted(below[2:])] = entry
        options = self._groups[dotted((*root, OPTIONS))] = parts[OPTIONS]
        for names in self._ties.values():
            if stored := next((name for name in names if name in options), None):
                for other in [name for name in names if name not in options]:
                    options[other] = options[stored]
                    for rest, entry in parts[STATE].get(stored, {}).items():
                        self.tied_state[dotted((*root, STATE, other, rest))] = entry

    def has_option(self, key: str) -> bool:
        """Whether this may be a key of a listed group. Who is in the group is not known yet."""
        found = _OF_A_GROUP.fullmatch(key)
        if not found or not (stored := self._groups.get(found[1])):
            return False
        return found[3] in MEMBERS or any(found[3] in options for options in stored.values())

    def options(
        self, keys: Iterable[str], planner: Any, checksum: Callable[[int], object]
    ) -> dict[str, Entry]:
        """For the keys of the planner's groups, what all members were stored with. The members stay."""
        entries = {}
        for key in filter(self.has_option, keys):
            groups, number, option = _OF_A_GROUP.findall(key)[0]
            stored, names = self._groups[groups], planner.state_dict.get(f"{groups}.{number}.{MEMBERS[0]}")
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise InvalidDataError(
                    f"{groups!r} is stored by parameter names; load into what get_state_dict() gives"
                )
            entries[key] = Entry((), SKIPPED)
            if option in MEMBERS:
                continue
            found = {name: stored[name][option] for name in names if option in stored.get(name, ())}
            if len(found) < len(names) and not getattr(planner, "allow_partial_load", False):
                lacking = [name for name in names if name not in found]
                raise InvalidDataError(f"{key!r} is not stored for {some(lacking)}")
            if found:
                first = next(iter(found))
                entries[key] = entry = found[first]
                if odd := [
                    name for name, it in found.items() if not are_equal(entry.node, it.node, checksum)
                ]:
                    raise InvalidDataError(
                        f"{some(odd)} and {first!r} share {key!r}, but their stored options differ"
                    )
        return entries


class Descriptions(dict[str, Any]):
    """DCP's table of what is stored. It also answers for the optimizers' keys, without listing them.

    A planner asks before a reader sees the state, whose groups may be any, and it makes a state of the
    listed keys if it has none.
    """

    def __init__(self, entries: Mapping[str, Entry], describe: Callable[[Any], Any]) -> None:
        super().__init__({key: describe(entry.node) for key, entry in entries.items()})
        self._optimizers = StoredOptimizers(entries)
        self._tied = {key: describe(entry.node) for key, entry in self._optimizers.tied_state.items()}
        self._plain = describe(None)

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or key in self._tied or self._optimizers.has_option(key)

    def __missing__(self, key: str) -> Any:
        return self._plain if self._optimizers.has_option(key) else self._tied[key]
