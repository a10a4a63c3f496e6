"""Plan the load of models, optimizers and other objects with a state dict. None changes meanwhile."""

import functools
from collections.abc import Mapping
from typing import Any

from tensorhold.frameworks.records import opener_for
from tensorhold.frameworks.stateful import KIND, OPTIONS, STATE, Group, Model, Optimizer, State, is_stateful
from tensorhold.frameworks.survey import SEQUENCE_TYPES, Survey
from tensorhold.model import keys
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.source import Source
from tensorhold.model.tree.nodes import SKIPPED, Node, children, is_mapping, with_children
from tensorhold.model.tree.walk import keyed_children
from tensorhold.transfer.aliases import checksum
from tensorhold.transfer.matcher import (
    Entry,
    Later,
    Matcher,
    is_whole_plain_value,
    stored_entries,
)
from tensorhold.transfer.optimizer_layouts import are_equal, in_our_layout
from tensorhold.transfer.restore import LoadOptions
from tensorhold.transfer.targets import Change, is_tensor


def _given(value: object) -> Later:
    return lambda: value


def _resolved(values: Mapping[Any, Later]) -> State:
    return {name: value() for name, value in values.items()}


class ObjectMatcher(Matcher):
    def __init__(self, source: Source, options: LoadOptions, root: object) -> None:
        super().__init__(source, options)
        self._survey = Survey(root)
        self._checksum = functools.cache(functools.partial(checksum, source))
        self.last_changes: list[Change] = []
        """Those to optimizers, which so stay as they were if another object refuses its state."""

    def _match_object(self, node: Node, target: Any, key: keys.Key) -> str | None:
        view = self._survey.view(target)
        if not is_mapping(node) and (isinstance(view, Optimizer) or isinstance(view.state, Mapping)):
            return f"no state dict is stored, but into= has a {type(target).__name__}"
        if isinstance(view, Optimizer):
            try:
                return self._match_optimizer(in_our_layout(node), view, key)
            except UnsupportedError as error:
                return str(error)
        if isinstance(view, Model):
            state = self._model_state(node, view, key)
        else:
            state = self._take(node, view.state, key, in_place=True, keep_keys=True)
        self.changes.append(lambda: view.load(state()))
        return None

    def _model_state(self, node: Node, model: Model, key: keys.Key) -> Later:
        state, free = model.state.copy(), {}
        for name, child_key, child in self.paired(node, key, list(state), state):
            if model.is_free_form(name):
                free[name] = self._take(child, state[name], child_key, in_place=False)
            else:
                self.match(child, state[name], child_key, (state, name))
        return lambda: state | _resolved(free)

    def _matched(self, node: Node, target: Any, key: keys.Key) -> Later:
        cell = [target]
        self.match(node, target, key, (cell, 0))
        return lambda: cell[0]

    def _take(
        self, node: Node, current: Any, key: keys.Key, *, in_place: bool, keep_keys: bool = False
    ) -> Later:
        """The stored value, whose form may differ from the current one: a loader's state grows as it runs.

        `in_place` reuses the current tensors that fit, and so their sharding. With `keep_keys`, a key of the
        current dict that is not stored is a mismatch.
        """
        if node is SKIPPED:
            return _given(current)
        is_record = is_mapping(node) and opener_for(type(current))
        if is_record or is_stateful(type(current)) or (in_place and self._fits(node, current)):
            return self._matched(node, current, key)
        if is_mapping(node) and isinstance(current, Mapping):
            held = current
        elif isinstance(current, SEQUENCE_TYPES) and children(node) and not is_whole_plain_value(node):
            held = dict(enumerate(current))
        else:
            return self._fresh(self._own_part(node, key), key)
        entries = [
            (name, path, child if name in held else self._own_part(child, path))
            for name, path, child in stored_entries(node, key)
        ]
        values = [self._take(child, held.get(name), path, in_place=in_place) for name, path, child in entries]
        places = [
            SKIPPED if child is SKIPPED and name not in held else at
            for at, (name, _, child) in enumerate(entries)
        ]
        if keep_keys := keep_keys and held is current:
            self.require(entries, key, held, held)

        def build() -> Any:
            built = self._options.build(with_children(node, places), [value() for value in values], key)
            for name in held if keep_keys else ():
                built.setdefault(name, held[name])
            return built

        return build

    def _own_part(self, node: Node, key: keys.Key) -> Node:
        """Without the keys that the merge brought in from other ranks. One of those must still take each."""
        foreign = self._options.foreign_keys
        if key is not None and key in foreign:
            self.spare[key] = node
            return SKIPPED
        below = keyed_children(node, key) if foreign else []
        return with_children(node, [self._own_part(child, path) for path, child in below]) if below else node

    def _fits(self, node: Node, current: Any) -> bool:
        """A dict of nothing but tensors, such as averaged weights, is held to its keys and shapes."""
        if type(node) is not int:
            return isinstance(current, Mapping) and bool(current) and all(map(is_tensor, current.values()))
        shape = self._source.tensors[node].shape
        return is_tensor(current) and tuple(getattr(current, "shape", shape)) == shape

    def _match_optimizer(self, node: Node, optimizer: Optimizer, key: keys.Key) -> str | None:
        entries = stored_entries(node, key)
        parts = {name: (child, path) for name, path, child in entries if name in (STATE, OPTIONS)}
        if STATE not in parts or not all(it is SKIPPED or is_mapping(it) for it, _ in parts.values()):
            return (
                "what is stored is not keyed by parameter names; save the optimizer itself or what "
                "torch's get_state_dict() gives, or pass the loaded dict to its load_state_dict()"
            )
        kind = next((child for name, _, child in entries if name == KIND), SKIPPED)
        if kind is not SKIPPED and kind != optimizer.kind:
            return f"the state of {kind!r} is stored, but into= has {optimizer.kind!r}"
        spellings = self._survey.spellings(optimizer)
        found = {part: self._by_parameter(*parts[part], spellings) for part in parts}
        states = {
            id(parameter): self._parameter_state(optimizer, parameter, found[STATE].get(id(parameter)))
            for group in optimizer.groups
            for parameter in group.parameters
        }
        options = [self._group_options(group, found.get(OPTIONS, {})) for group in optimizer.groups]
        self.require(entries, key, optimizer.rest)
        rest = {
            name: self._take(child, optimizer.rest.get(name), path, in_place=False)
            for name, path, child in entries
            if name not in (*parts, KIND) and child is not SKIPPED
        }
        self.last_changes.append(
            lambda: optimizer.load(
                _resolved(states), [each() for each in options], optimizer.rest | _resolved(rest)
            )
        )
        return None

    def _by_parameter(self, node: Node, key: str, spellings: dict[int, list[str]]) -> dict[int, Entry]:
        if node is SKIPPED:
            return {}
        stored = {name for name, _, _ in stored_entries(node, key)}
        owners = {
            next((name for name in names if name in stored), names[0]): at for at, names in spellings.items()
        }
        pairs = self.paired(node, key, list(owners))
        return {owners[entry[0]]: entry for entry in pairs if entry[2] is not SKIPPED}

    def _parameter_state(self, optimizer: Optimizer, parameter: Any, entry: Entry | None) -> Later:
        current = optimizer.state_of(parameter)
        if entry is None:
            return _given(current)
        _, key, node = entry
        if not is_mapping(node):
            return self._fresh(node, key)
        if not (entries := stored_entries(node, key)):
            return dict
        before = len(self.mismatches)
        specs = {name: self._source.tensors[child] for name, _, child in entries if type(child) is int}
        blanks = optimizer.blanks(parameter, specs)
        if optimizer.knows_its_state:
            entries = list(self.paired(node, key, list(blanks)))
        values: dict[Any, Later] = {}
        for name, path, child in entries:
            if child is SKIPPED:
                if name in current:
                    values[name] = _given(current[name])
            elif name in blanks:
                values[name] = self._matched(child, blanks[name], path)
            else:
                values[name] = self._take(child, current.get(name), path, in_place=False)
        if optimizer.knows_its_state:
            values = {name: _given(value) for name, value in (blanks | current).items()} | values
        # Half of a parameter's state is of no use, so `strict=False` skips all of it.
        return _given(current) if len(self.mismatches) > before else lambda: _resolved(values)

    def _group_options(self, group: Group, found: dict[int, Entry]) -> Later:
        members = [found[id(parameter)] for parameter in group.parameters if id(parameter) in found]
        if not members:
            return _given(group.options)
        name, key, node = members[0]
        if odd := [path for _, path, other in members if not are_equal(node, other, self._checksum)]:
            why = f"into= has it in one group with {name!r}, but their stored options differ"
            self.mismatches |= dict.fromkeys(odd, why)
            return _given(group.options)
        return self._take(node, group.options, key, in_place=False, keep_keys=True)
