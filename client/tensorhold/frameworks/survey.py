"""The objects of a tree, and the names that its models give to its optimizers' parameters."""

from collections import Counter, deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tensorhold import frameworks
from tensorhold.frameworks.records import opener_for
from tensorhold.frameworks.stateful import (
    KIND,
    OPTIONS,
    STATE,
    Model,
    Optimizer,
    State,
    Stateful,
    is_stateful,
)
from tensorhold.model import keys
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.limits import MAX_NESTING

SEQUENCE_TYPES = (list, tuple, deque)


def entries_of(value: object) -> list[tuple[str, Any]] | None:
    """The segment and value of all that a live container holds."""
    if opener := opener_for(type(value)):
        value = opener(value).fields
    if isinstance(value, Mapping):
        return list(zip(keys.segments(list(value)), value.values(), strict=True))
    if isinstance(value, SEQUENCE_TYPES):
        return [(str(position), item) for position, item in enumerate(value)]
    return None


class _Name(NamedTuple):
    owner: keys.Key
    """The key of the model, if the parameter is a model's."""
    own: str

    @property
    def full(self) -> str:
        return self.own if self.owner is None else f"{self.owner.replace('/', '.')}.{self.own}"


class Survey:
    """The tree is walked only once an object is met, so plain trees cost nothing."""

    def __init__(self, root: object) -> None:
        self._unwalked = [root]
        self._views: dict[int, Stateful | Optimizer] = {}
        self._models: list[tuple[keys.Key, Model]] = []
        self._tensors: list[tuple[str, Any]] = []
        self.by_parameter: list[str] = []
        """The keys of the dicts in which `lowered` gives each parameter an entry."""

    def walked(self) -> "Survey":
        if self._unwalked:
            self._walk(self._unwalked.pop(), None, ())
        return self

    def view(self, value: Any) -> Stateful | Optimizer:
        self.walked()
        if id(value) not in self._views:
            framework = frameworks.owning(type(value))
            self._views[id(value)] = (framework and framework.view(value)) or Stateful(value)
        return self._views[id(value)]

    def _walk(self, value: Any, key: keys.Key, above: tuple[int, ...]) -> None:
        if id(value) in above or len(above) > MAX_NESTING:
            return  # whoever encodes or matches the tree says so
        if frameworks.of_tensor(type(value)):
            self._tensors.append((key or "", value))
        elif not is_stateful(type(value)):
            for segment, item in entries_of(value) or ():
                if not isinstance(item, int | float | str):
                    self._walk(item, keys.join(key, segment), (*above, id(value)))
        elif isinstance(view := self.view(value), Model):
            self._models.append((key, view))
        elif isinstance(view, Stateful):
            self._walk(view.state, key, (*above, id(value)))
        else:
            self.by_parameter += [keys.join(key, STATE), keys.join(key, OPTIONS)]

    def model_buffers(self) -> list[str]:
        return [
            keys.join(key, segment)
            for key, model in self._models
            for segment in keys.segments(list(model.buffers()))
        ]

    def lowered(self, value: Any) -> object:
        """What is stored for an object."""
        view = self.view(value)
        if isinstance(view, Stateful):
            return view.state
        names = self.spellings(view)
        stored: State = {KIND: view.kind, STATE: {}}
        for group in view.groups:
            for parameter in group.parameters:
                name = names[id(parameter)][0]
                stored[STATE][name] = view.state_of(parameter)
                # By parameter, because pipeline stages have other groups, or other members in them.
                if group.options is not None:
                    stored.setdefault(OPTIONS, {})[name] = group.options
        return stored | view.rest

    @cached_property
    def _names(self) -> dict[int, list[_Name]]:
        """Sorted, so that a tied parameter's first name does not depend on the order of the layers."""
        of_models: dict[int, list[_Name]] = {}
        loose: dict[int, list[_Name]] = {}
        for key, model in self._models:
            for name, parameter in model.parameters():
                of_models.setdefault(id(parameter), []).append(_Name(key, name))
        for path, tensor in self._tensors:
            loose.setdefault(id(tensor), []).append(_Name(None, path.replace("/", ".")))
        return {at: sorted(names, key=lambda it: it.full) for at, names in (loose | of_models).items()}

    def spellings(self, optimizer: Optimizer) -> dict[int, list[str]]:
        """By each parameter's `id`, the names that its state may be stored under. A save uses the first."""
        found: dict[int, list[_Name]] = {}
        for number, group in enumerate(optimizer.groups):
            for at, parameter in enumerate(group.parameters):
                names = self._names.get(id(parameter)) or (group.names and [_Name(None, group.names[at])])
                if not names:
                    raise UnsupportedError(
                        f"parameter {at} of its group {number}, of shape {list(parameter.shape)}, has no "
                        "name; put the model itself, or that parameter, in the same tree as the optimizer"
                    )
                found[id(parameter)] = names
        several = len({names[0].owner for names in found.values()}) > 1
        spelled = {}
        for at, names in found.items():
            own, full = [name.own for name in names], [name.full for name in names]
            spelled[at] = list(dict.fromkeys(full + own if several else own + full))
        uses = Counter(name for names in spelled.values() for name in names)
        unique = {at: [name for name in names if uses[name] == 1] for at, names in spelled.items()}
        if clash := next((spelled[at][0] for at, names in unique.items() if not names), None):
            raise UnsupportedError(f"two of its parameters are named {clash!r}")
        return unique
