"""Tensorhold, with its defaults."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from benchmarks.contenders.base import FileEndpoint, Rank, Trainer
from benchmarks.servers import tensorhold as server
from benchmarks.workloads import Tensors

NAME = "checkpoint"


class TensorholdRank(Rank):
    def __init__(self, client: Any) -> None:
        self.client = client
        self.world = {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}

    def shard(self, rows: torch.Tensor, first_row: int, shape: torch.Size) -> Any:
        import tensorhold

        return tensorhold.Shard(rows, [first_row] + [0] * (len(shape) - 1), shape)

    def save(self, shards: dict[str, Any]) -> None:
        self.client.save(shards, NAME, **self.world)

    def load_into(self, shards: dict[str, Any]) -> None:
        self.client.load(NAME, into=shards, **self.world)


class Tensorhold(FileEndpoint, Trainer):
    name = "tensorhold"
    label = server_label = "Tensorhold"
    needs = (server.NEED,)

    def start(self, stack: ExitStack) -> None:
        import tensorhold

        self.server = stack.enter_context(server.serve(self.folder))
        self.client = tensorhold.Client(self.server.url, token=server.TOKEN)

    def save(self, tensors: Tensors) -> None:
        self.client.save(tensors, NAME)

    def load(self) -> Tensors:
        return self.client.load(NAME)

    def load_into(self, tensors: Tensors) -> None:
        self.client.load(NAME, into=tensors)

    def async_save(self, tensors: Tensors) -> Future:
        return self.client.async_save(tensors, NAME)

    def rank_maker(self) -> Callable[[], Rank]:
        return partial(TensorholdRank, self.client)

    def curl_arguments(self) -> list[str]:
        return ["-H", f"Authorization: Bearer {server.TOKEN}", f"{self.server.url}/v1/data/{NAME}"]
