"""`dcp.load`: each rank's plan becomes a load into its own tensors."""

import dataclasses
import functools
import io
from collections import defaultdict
from typing import Any

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.planner_helpers import _create_read_items

from tensorhold.client import Client
from tensorhold.dcp.common import Path, Storage, finished, joined
from tensorhold.dcp.entries import Entry, dotted, flatten, tensor_metadata
from tensorhold.dcp.optimizers import Descriptions, StoredOptimizers
from tensorhold.model.errors import ConflictError, InvalidDataError
from tensorhold.model.keys import Selection
from tensorhold.model.meetings import World
from tensorhold.model.per_rank import PerRank, RankChoices, tree_of_rank
from tensorhold.model.tensors import Shard
from tensorhold.model.tree.nodes import SKIPPED, Node, dict_node
from tensorhold.model.versions import Ref, Version
from tensorhold.transfer.aliases import checksum
from tensorhold.transfer.download import StoredSource
from tensorhold.transfer.loading import deliver
from tensorhold.transfer.restore import LoadOptions


class StorageReader(Storage, checkpoint.StorageReader):  # type: ignore[misc]
    """Loads the latest version of `th://NAME`, or the one with this `version` or `step`.

    Afterwards `loaded` is the `Version` that all ranks read.

    Args:
        client: The default is one made from the environment.
        per_rank: As in `Client.load`. DCP takes such values for replicas, so the default is rank 0's.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        version: int | None = None,
        step: int | None = None,
        client: Client | None = None,
        per_rank: PerRank = "first",
        allow_pickle: bool = False,
        timeout: float | None = None,
    ) -> None:
        super().__init__(url, client)
        self._which = version, step
        self._choices = RankChoices(per_rank)
        self._allow_pickle = allow_pickle
        self._timeout = timeout
        self.loaded: Version | None = None

    def read_metadata(self) -> Any:
        self._source = self._open(Ref(self.name, *self._which))
        # DCP says which ranks load only later. They are nearly always the whole job.
        job = torch.distributed
        world = World(job.get_rank(), job.get_world_size()) if job.is_initialized() else World(0, 1)
        entries = self._entries(world, RankChoices("first"))
        self._metadata = checkpoint.Metadata(
            Descriptions(entries, self._describe),
            planner_data={key: entry.path for key, entry in entries.items()},
            storage_data=self._source.version,
        )
        return self._metadata

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.loaded = None

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=self._source.version)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """A save may have committed between one rank's look at the name and another's."""
        versions = [plan.storage_data for plan in plans]
        if len({version.name for version in versions}) > 1 or (
            self._which[0] is not None and len({version.id for version in versions}) > 1
        ):
            raise InvalidDataError("the ranks ask for different names or versions")
        return [
            dataclasses.replace(plan, storage_data=(versions[0].id, World(rank, len(plans))))
            for rank, plan in enumerate(plans)
        ]

    def read_data(self, plan: Any, planner: Any) -> Any:
        version_id, world = plan.storage_data
        if version_id != self._source.version.id:
            self._source = self._open(Ref(self.name, id=version_id))
        entries = self._entries(world, self._choices)
        optimizers = StoredOptimizers(entries)
        unlisted = [key for item in plan.items if (key := item.storage_index.fqn) not in entries]
        options = optimizers.options(
            unlisted, planner, functools.cache(functools.partial(checksum, self._source))
        )
        entries = optimizers.tied_state | options | entries
        tensor_items, value_items = [], []
        for item in plan.items:
            if (entry := self._entry(entries, item.storage_index.fqn)) is None:
                continue
            if item.type == LoadItemType.TENSOR:
                tensor_items.append((item, self._metadata.state_dict_metadata[item.storage_index.fqn].size))
            elif (found := self._as_tensor_items(item, entry.node, planner)) is not None:
                tensor_items += found
            else:
                value_items.append(item)
        # The values come first, so that one that cannot be made leaves the tensors as they were.
        values = self._load(entries, [item.storage_index.fqn for item in value_items])
        self._fill(entries, tensor_items, planner)
        for item in value_items:
            _set_value(item, values[item.storage_index.fqn], planner)
        self.loaded = self._source.version
        self._source.close()
        del self._source
        return finished(None)

    def _open(self, ref: Ref) -> StoredSource:
        return self._client.source_of(ref, self._timeout)

    def _entries(self, world: World, choices: RankChoices) -> dict[str, Entry]:
        manifest = self._source.manifest
        if world.size == 1:
            return flatten(manifest.tree)
        return flatten(tree_of_rank(manifest, world, choices, Selection(), own_keys=False))

    def _entry(self, entries: dict[str, Entry], key: str) -> Entry | None:
        """None for a value that `per_rank=` skips, alone or with all that is around it."""
        if entry := entries.get(key):
            return None if entry.node is SKIPPED else entry
        path = self._metadata.planner_data.get(key, ())
        for length in range(1, len(path)):
            if (entry := entries.get(dotted(path[:length]))) and entry.node is SKIPPED:
                return None
        raise ConflictError(f"{key!r} is not in {self._source.version.label}, which the other ranks load")

    def _describe(self, node: Node) -> Any:
        # To DCP an array is a plain value, and it fails if it is told that one is a tensor.
        if type(node) is int and (spec := self._source.tensors[node]).framework == "torch" and spec.is_bare:
            return tensor_metadata(spec)
        return checkpoint.BytesStorageMetadata()

    def _as_tensor_items(self, item: Any, node: Node, planner: Any) -> list[tuple[Any, Any]] | None:
        """If a torch tensor awaits what was described as a plain value, the boxes of it to fill."""
        key = item.dest_index.fqn
        target = getattr(planner, "state_dict", {}).get(key)
        if not isinstance(target, torch.Tensor):
            return None
        if type(node) is not int:
            raise InvalidDataError(f"{key!r} is stored as a plain value, but the state has a tensor")
        if tuple(target.size()) != (spec := self._source.tensors[node]).shape:
            raise InvalidDataError(f"{key!r} is stored as {spec}, but the state has {list(target.size())}")
        return [(part, target.size()) for part in _create_read_items(key, tensor_metadata(spec), target)]

    def _fill(self, entries: dict[str, Entry], items: list[tuple[Any, Any]], planner: Any) -> None:
        tensors = [planner.resolve_tensor(item) for item, _ in items]
        shards: defaultdict[str, list[Shard]] = defaultdict(list)
        for (item, size), tensor in zip(items, tensors, strict=True):
            shards[item.storage_index.fqn].append(Shard(tensor.detach(), item.storage_offsets, size))
        self._load(entries, list(shards), {key: _target(parts) for key, parts in shards.items()})
        for (item, _), tensor in zip(items, tensors, strict=True):
            planner.commit_tensor(item, tensor)

    def _load(self, entries: dict[str, Entry], keys: list[str], into: Any = None) -> Any:
        self._source.tree = dict_node(keys, (entries[key].node for key in keys))
        return deliver(self._source, LoadOptions(allow_pickle=self._allow_pickle), into)


def _target(parts: list[Shard]) -> Any:
    """A whole tensor takes the faster way."""
    is_whole = len(parts) == 1 and parts[0].box.shape == parts[0].global_shape
    return parts[0].data if is_whole else joined(parts)


def _set_value(item: Any, value: object, planner: Any) -> None:
    if type(planner).load_bytes is checkpoint.DefaultLoadPlanner.load_bytes and planner.flatten_state_dict:
        _assign(planner.original_state_dict, planner.mappings[item.dest_index.fqn], value)
        return
    # Any other planner takes only the form of `torch.save`. It is made here, from data that was checked.
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    planner.load_bytes(item, stream)


def _assign(container: Any, path: Path, value: object) -> None:
    """Unlike DCP's own, this finds the key 0 under "0", rather than put a second key beside it."""
    place: Any = path[0]
    if isinstance(place, str) and place not in container:
        place = next(key for key in container if str(key) == place)
    if len(path) == 1:
        container[place] = value
    else:
        _assign(container[place], path[1:], value)
