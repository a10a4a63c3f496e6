"""`dcp.save` and `dcp.async_save`: each rank's plan becomes its part in one distributed save."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from tensorhold.client import Client
from tensorhold.dcp.common import Path, Storage, finished, joined
from tensorhold.frameworks.live import live_source
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.tensors import Shard
from tensorhold.model.tree.nodes import MAPPINGS
from tensorhold.model.versions import Version
from tensorhold.transfer import background


class SavePlanner(checkpoint.DefaultSavePlanner):  # type: ignore[misc]
    """Keeps what DCP's own planner hides from a writer: the types of keys and of dicts, and empty dicts."""

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        self.nested = state_dict
        super().set_up_planner(state_dict, storage_meta, is_coordinator)


class StorageWriter(Storage, checkpoint.StorageWriter):  # type: ignore[misc]
    """Saves the next version of `th://NAME`. The `storage_data` of what DCP returns is that `Version`.

    Args:
        client: The default is one made from the environment.
        options: Those of `Client.save`, such as `step`, `metrics`, `keep` and `timeout`. DCP gives the ranks.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        client: Client | None = None,
        allow_pickle: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(url, client)
        if isinstance(options.get("metrics"), Mapping):
            options["metrics"] = dict(options["metrics"])  # the trainer goes on during `dcp.async_save`
        self._options = options
        self._allow_pickle = allow_pickle
        self._items: list[Any] | None = None
        self._version: Version | None = None

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError(
                "with use_collectives=False DCP does not say how many ranks there are; "
                "tensorhold.save(distributed=True) needs no collectives"
            )

    def prepare_local_plan(self, plan: Any) -> Any:
        # A rank with bad options, or without the server, can tell the others only now, by way of DCP.
        self._client.start_save(self.name, **self._options)
        self._client.names(self.name)
        # DCP is about to keep one rank's copy of each value, unseen. The store compares them instead.
        self._items = plan.items if getattr(plan, "usable", True) else None
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return [
            dataclasses.replace(plan, storage_data={"rank": rank, "world_size": len(plans)})
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: Any, planner: Any) -> Any:
        save = self._client.start_save(self.name, **self._options | plan.storage_data)
        with save.preparing():
            background.wait_before(save)
            items = self._items
            if items is None:  # a planner that caches its plans left this one out
                items = create_default_local_save_plan(planner.state_dict, planner.is_coordinator).items
            state = _state(items, planner)
            source = live_source(state, allow_pickle=self._allow_pickle, partial=save.is_shared)
        self._version = save.commit(source)
        return finished([WriteResult(item.index, _size(item), None) for item in plan.items])

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        metadata.storage_data = self._version


def _size(item: Any) -> int:
    data = item.tensor_data
    return data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0


def _state(items: list[Any], planner: Any) -> Any:
    """The tree that DCP flattened, with this rank's shards for its distributed tensors."""
    paths = getattr(planner, "mappings", {})
    values: dict[Path, Any] = {}
    shards: defaultdict[Path, list[Shard]] = defaultdict(list)
    for item in items:
        path = paths.get(item.index.fqn, (item.index.fqn,))
        if item.type == WriteItemType.BYTE_IO:
            values[path] = _plain_value(item, planner)
        elif item.type == WriteItemType.SHARD:
            data = item.tensor_data
            shards[path].append(Shard(planner.resolve_data(item), data.chunk.offsets, data.size))
            values[path] = joined(shards[path])
        else:
            values[path] = planner.resolve_data(item)
    if isinstance(planner, SavePlanner):
        return _shaped_like(planner.nested, (), values)
    state: dict[str, Any] = {}
    for path, value in values.items():
        set_element(state, path, value)
    return state


def _plain_value(item: Any, planner: Any) -> Any:
    if hasattr(planner, "lookup_object"):
        return planner.lookup_object(item.index)
    # Any other planner gives only what `torch.save` made of the value, here and just now.
    stream = planner.resolve_data(item)
    stream.seek(0)
    return torch.load(stream, weights_only=True)


def _shaped_like(original: Any, path: Path, values: dict[Path, Any]) -> Any:
    if path in values:
        return values[path]
    if isinstance(original, Mapping):
        shaped: Any = copy.copy(original) if type(original) in MAPPINGS.values() else dict(original)
        for key, value in original.items():
            if (*path, str(key)) in values or isinstance(value, Mapping | list):
                shaped[key] = _shaped_like(value, (*path, str(key)), values)
            else:  # a tensor of a mesh that this rank is not on
                del shaped[key]
        return shaped
    if isinstance(original, list):
        return [_shaped_like(value, (*path, at), values) for at, value in enumerate(original)]
    return None
