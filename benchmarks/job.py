"""A training job: real processes in one gloo group, each with its rows of the Large checkpoint."""

import gc
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.contenders import Rank, Trainer

TIMEOUT = timedelta(minutes=3)


class Member:
    """What one process holds."""

    def __init__(self, rank: int, size: int, rendezvous: Path, makers: dict[str, Callable[[], Rank]]) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)  # as torchrun does
        torch.distributed.init_process_group("gloo", rendezvous.as_uri(), TIMEOUT, size, rank)
        self.clients = {label: make() for label, make in makers.items()}
        self.rows: workloads.Tensors = {}
        self.shards: dict[str, dict[str, Any]] = {label: {} for label in makers}
        for key, whole in workloads.large_items():
            count = -(-len(whole) // size)  # as DTensor divides them
            self.rows[key] = whole[rank * count : (rank + 1) * count].clone()
            for label, client in self.clients.items():
                self.shards[label][key] = client.shard(self.rows[key], rank * count, whole.shape)

    def nbytes(self) -> int:
        return workloads.size_of(self.rows)

    def change(self) -> None:
        workloads.change(self.rows)
        self.expected = workloads.fingerprint(self.rows)
        gc.collect()

    def erase(self) -> None:
        workloads.erase(self.rows)

    def check(self, label: str) -> None:
        workloads.check(self.rows, self.expected, label)

    def save(self, label: str) -> None:
        self.clients[label].save(self.shards[label])

    def load(self, label: str) -> None:
        self.clients[label].load_into(self.shards[label])

    def leave(self) -> None:
        torch.distributed.destroy_process_group()


_member: Member


def _join(*arguments: Any) -> None:
    global _member
    _member = Member(*arguments)


def _act(action: Callable[..., Any], *arguments: object) -> Any:
    return action(_member, *arguments)


class Job:
    def __init__(self, size: int, folder: Path, contenders: list[Trainer], stack: ExitStack) -> None:
        self.size = size
        makers = {each.label: each.rank_maker() for each in contenders}
        spawn, rendezvous = multiprocessing.get_context("spawn"), folder / f"rendezvous-{size}"
        self._processes = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, _join, (rank, size, rendezvous, makers)))
            for rank in range(size)
        ]
        self.nbytes = sum(self.on_all(Member.nbytes))

    def on_all(self, action: Callable[..., Any], *arguments: object) -> list[Any]:
        """Run a method of `Member` on every rank at once."""
        futures = [process.submit(_act, action, *arguments) for process in self._processes]
        return [future.result() for future in futures]
