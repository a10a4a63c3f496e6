"""torch's modules and optimizers.

The helpers of `torch.distributed.checkpoint.state_dict` are not used. That for optimizers steps a fresh one
to give it state. `get_model_state_dict` looks each key up as a path of attributes, so it fails on keys that
a state-dict hook made. It also leaves `DataParallel`'s prefix in the keys and every wrapper's in
`_metadata`, moves the keys that it renames to the end, and gives no names for parameters.
"""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tensorhold.frameworks.stateful import MEMBERS, OPTIONS, STATE, Group, Model, Optimizer, State
from tensorhold.model.tensors import TensorSpec

_REPLICATORS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_SHARED = "shared_state"
"""Where the entries of `optimizer.state` go that are no parameter's."""


class TorchModel(Model):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._wrapped = self.state
        self._names = {self._plain(name): name for name in self._wrapped}
        self.state = OrderedDict(zip(self._names, self._wrapped.values(), strict=True))
        if metadata := getattr(self._wrapped, "_metadata", None):
            # A wrapper comes before its module, whose entry then takes its place.
            self.state._metadata = OrderedDict((self._plain(name), it) for name, it in metadata.items())

    def _plain(self, name: str) -> str:
        if "_orig_mod" not in name and "module" not in name:
            return name
        kept, module = [], self.value
        for part in name.split("."):
            if part not in _WRAPPED and not (part == "module" and isinstance(module, _REPLICATORS)):
                kept.append(part)
            module = getattr(module, part, None)
        return ".".join(kept)

    def parameters(self) -> Iterable[tuple[str, Any]]:
        return [(self._plain(name), it) for name, it in self.value.named_parameters(remove_duplicate=False)]

    def buffers(self) -> Iterable[str]:
        return [self._plain(name) for name, _ in self.value.named_buffers(remove_duplicate=False)]

    def is_free_form(self, name: str) -> bool:
        return name.rpartition(".")[2] == "_extra_state"

    def load(self, state: Any) -> None:
        # For extra state and hooks. torch sees that the filled tensors are its own, and copies nothing.
        wrapped = copy.copy(self._wrapped)
        wrapped.update({self._names[name]: value for name, value in state.items()})
        self.value.load_state_dict(wrapped)


class TorchOptimizer(Optimizer):
    knows_its_state = False

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.value, self.kind = optimizer, type(optimizer).__name__
        self.rest = dict(optimizer.state_dict())
        self._packed, shared = self.rest.pop(OPTIONS), dict(self.rest.pop(STATE))
        self.groups = [
            Group(
                live["params"],
                {option: value for option, value in packed.items() if option not in MEMBERS},
                packed.get("param_names"),
            )
            for live, packed in zip(optimizer.param_groups, self._packed, strict=True)
        ]
        self._numbers = {
            id(parameter): number
            for group, packed in zip(self.groups, self._packed, strict=True)
            for parameter, number in zip(group.parameters, packed["params"], strict=True)
        }
        self._states: dict[int, State] = {at: shared.pop(number, {}) for at, number in self._numbers.items()}
        if shared:
            self.rest[_SHARED] = shared
        # Others may keep anything, such as quantized moments or master weights.
        self._mirrors_parameters = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(
            optimizer, torch.optim.LBFGS
        )

    def state_of(self, parameter: Any) -> State:
        return self._states[id(parameter)]

    def blanks(self, parameter: Any, stored: Mapping[Any, TensorSpec]) -> State:
        blanks, shape = {}, tuple(parameter.shape)
        for name, spec in stored.items():
            if name == "step" or (shape and not spec.shape):
                continue
            dtype = None if self._mirrors_parameters else vars(torch).get(spec.dtype)
            is_factor = len(spec.shape) == len(shape) and all(
                length in (1, whole) for length, whole in zip(spec.shape, shape, strict=True)
            )
            if is_factor and spec.shape != shape and (dtype or name in ("row_var", "col_var")):
                blanks[name] = parameter.new_empty(spec.shape, dtype=dtype)
            elif spec.shape == shape or self._mirrors_parameters:
                blanks[name] = torch.empty_like(parameter, dtype=dtype)
        return blanks

    def load(self, states: Mapping[int, State], options: list[State | None], rest: State) -> None:
        groups = [
            packed | {name: _beside(value, packed.get(name)) for name, value in (new or {}).items()}
            for packed, new in zip(self._packed, options, strict=True)
        ]
        numbered = {self._numbers[at]: state for at, state in states.items() if state}
        shared = rest.pop(_SHARED, {})
        # Newer releases warn of the cast unless it is asked for.
        with getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)(False):
            self.value.load_state_dict({STATE: numbered | shared, OPTIONS: groups, **rest})
        # torch casts all state to the parameter's dtype, which would round master weights.
        for parameter in (parameter for group in self.groups for parameter in group.parameters):
            loaded = self.value.state.get(parameter, {})
            for name, value in states[id(parameter)].items():
                if torch.is_tensor(cast := loaded.get(name)) and name != "step" and cast.dtype != value.dtype:
                    loaded[name] = _beside(value, cast)


def _beside(value: Any, other: Any) -> Any:
    return value.to(other.device) if torch.is_tensor(value) and torch.is_tensor(other) else value
