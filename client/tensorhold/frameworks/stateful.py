"""Objects that have a state dict, as saves and loads see them. Each view serves one call."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from tensorhold.model.tensors import TensorSpec

State = dict[Any, Any]
STATE, OPTIONS = "state", "param_groups"
"""The parts of a stored optimizer that have an entry for each parameter."""
KIND = "kind"
MEMBERS = ("params", "param_names")
"""The entries of one of torch's groups that are not options."""


def _loader_name(kind: type) -> str | None:
    return next((name for name in ("load_state_dict", "set_state_dict") if hasattr(kind, name)), None)


def _is_stateful(kind: type) -> bool:
    return hasattr(kind, "state_dict") and _loader_name(kind) is not None


is_stateful: Callable[[type], bool] = functools.lru_cache(maxsize=256)(_is_stateful)


class Stateful:
    """Any such object. It is the judge of what its state may look like."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.state = value.state_dict()

    def load(self, state: Any) -> None:
        getattr(self.value, str(_loader_name(type(self.value))))(state)


class Model(Stateful, ABC):
    """Its state has fixed keys and shapes, and no trace of wrappers."""

    @abstractmethod
    def parameters(self) -> Iterable[tuple[str, Any]]:
        """A tied parameter comes once for each of its names."""

    @abstractmethod
    def buffers(self) -> Iterable[str]: ...

    def is_free_form(self, name: str) -> bool:
        """Whether this entry is extra state, which may have any form."""
        return False


class Group(NamedTuple):
    parameters: list[Any]
    options: State | None
    names: list[str] | None = None
    """Those that the optimizer itself has for its parameters."""


class Optimizer(ABC):
    knows_its_state: ClassVar[bool]
    """Whether `blanks` gives all that a parameter's state must have."""

    value: Any
    kind: str
    """The name of its class. Adam would take AdamW's state without a word."""
    groups: list[Group]
    rest: State
    """What belongs to no parameter."""

    @abstractmethod
    def state_of(self, parameter: Any) -> State: ...

    @abstractmethod
    def blanks(self, parameter: Any, stored: Mapping[Any, TensorSpec]) -> State:
        """Fresh tensors for a parameter's stored state, sharded like it. The optimizer does not change."""

    @abstractmethod
    def load(self, states: Mapping[int, State], options: list[State | None], rest: State) -> None:
        """Take the state of each parameter, by its `id`, and the options of each group."""
