"""Paddle's layers and optimizers.

An optimizer's own state dict goes by generated names, and a fresh one checks it only at its next step.
So its tables of accumulators are read and set directly.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import paddle

from tensorhold.frameworks.stateful import Group, Model, Optimizer, State
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.tensors import TensorSpec

_MASTER = "master_weight"
_SCHEDULER, _RATE = "LR_Scheduler", "learning_rate"


class PaddleModel(Model):
    def parameters(self) -> Iterable[tuple[str, Any]]:
        return list(self.state.items())

    def buffers(self) -> Iterable[str]:
        buffers = set(map(id, self.value.buffers()))
        # Paddle keeps the statistics of a batch norm as parameters.
        return [
            name
            for name, tensor in self.state.items()
            if id(tensor) in buffers or name.rpartition(".")[2] in ("_mean", "_variance")
        ]

    def load(self, state: Any) -> None:
        # The layer's own tensors are filled already, and Paddle would copy each through NumPy.
        own = {*map(id, self.value.parameters()), *map(id, self.value.buffers())}
        if not own.issuperset(map(id, state.values())):
            self.value.set_state_dict(state)


def innermost(optimizer: Any) -> Any:
    """Fleet and `shard_optimizer` wrap an optimizer."""
    while "_inner_opt" in vars(optimizer):
        optimizer = optimizer._inner_opt
    return optimizer


def _copy(value: Any, **changes: Any) -> Any:
    copy = object.__new__(type(value))
    vars(copy).update(vars(value), **changes)
    return copy


def _state_in(optimizer: Any, parameter: Any) -> State:
    master = optimizer._master_weights.get(parameter.name)
    owner = parameter.name if master is None else master.name
    state = {name: table[owner] for name, table in optimizer._accumulators.items() if owner in table}
    return state if master is None else state | {_MASTER: master}


class PaddleOptimizer(Optimizer):
    knows_its_state = True

    def __init__(self, optimizer: Any) -> None:
        self.value, self._inner = optimizer, innermost(optimizer)
        self.kind = type(self._inner).__name__
        members = self._inner._param_groups
        parameters = [it for each in members for it in (each["params"] if isinstance(each, dict) else [each])]
        self.groups = [Group(parameters, None)]
        rate = self._inner._learning_rate
        self.rest = {_RATE if isinstance(rate, float) else _SCHEDULER: rate}

    def state_of(self, parameter: Any) -> State:
        if self._inner._accumulators_holder and not self._inner._accumulators:
            raise UnsupportedError("what its set_state_dict() was given has no place until its first step")
        return _state_in(self._inner, parameter)

    def blanks(self, parameter: Any, stored: Mapping[Any, TensorSpec]) -> State:
        """A copy of the optimizer without state makes them, as for its first step."""
        maker = probe = _copy(
            self._inner,
            _accumulators=defaultdict(dict),
            _accumulators_holder={},
            _master_weights={},
            _already_create_accumulator=set(),
            _opti_name_list=[],
        )
        if hasattr(type(self.value), "_shard_accumulator"):
            maker = _copy(self.value, _inner_opt=probe)
        # The guard leaves the names that the optimizer's own state dict would have had.
        with paddle.utils.unique_name.guard(), paddle.no_grad():
            block = paddle.base.framework.default_main_program().global_block()
            maker._create_accumulators(block, [parameter])
            return {name: _sharded_like(it, parameter) for name, it in _state_in(probe, parameter).items()}

    def load(self, states: Mapping[int, State], options: list[State | None], rest: State) -> None:
        inner = self._inner
        inner._accumulators_holder = {}
        for parameter in self.groups[0].parameters:
            state = states[id(parameter)]
            old = inner._master_weights.pop(parameter.name, parameter)
            for table in inner._accumulators.values():
                table.pop(old.name, None)
            inner._already_create_accumulator.discard(parameter.name)
            for name, tensor in state.items():
                if name == _MASTER:
                    inner._master_weights[parameter.name] = tensor
                else:
                    inner._accumulators[name][state.get(_MASTER, parameter).name] = tensor
                inner._already_create_accumulator.add(parameter.name)
        # `use_multi_tensor` keeps lists of the old tensors, and fills them again if they are empty.
        for lists in vars(inner).values():
            if isinstance(lists, dict) and "FP32_DenseTensor" in lists:
                for held in (held for by_group in lists.values() for held in by_group or ()):
                    held.clear()
        if hasattr(inner, "need_refuse"):
            inner.need_refuse()
        if _RATE in rest:
            inner.set_lr(rest[_RATE])


def _sharded_like(tensor: Any, parameter: Any) -> Any:
    if tensor.is_dist() or not parameter.is_dist() or tensor.shape != parameter.shape:
        return tensor
    sharded = paddle.distributed.shard_tensor(tensor, parameter.process_mesh, parameter.placements)
    sharded.name = tensor.name
    return sharded
