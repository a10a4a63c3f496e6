"""What a case may ask of a contender."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import torch

from benchmarks.needs import Need
from benchmarks.workloads import Tensors


class Contender(ABC):
    """A client and its server, holding one checkpoint that each save replaces."""

    name: ClassVar[str]  # on the command line
    label: ClassVar[str]  # in the report
    needs: ClassVar[tuple[Need, ...]]
    only_in: ClassVar[tuple[str, ...]] = ()  # the cases that it takes part in, if not all

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self.start(stack)

    @abstractmethod
    def start(self, stack: ExitStack) -> None:
        """Start the server in `self.folder` and connect. Closing `stack` must stop it."""

    @abstractmethod
    def save(self, tensors: Tensors) -> None:
        """Return once the tensors are on the disk."""

    @abstractmethod
    def load(self) -> Tensors:
        """Return fresh tensors."""

    def load_into(self, tensors: Tensors) -> None:
        """By default what `load_state_dict` does: load, then copy."""
        for key, tensor in self.load().items():
            tensors[key].copy_(tensor)

    def make_room(self) -> None:  # noqa: B027 (optional)
        """Called, untimed, before a save or an upload that would otherwise pay for deleting the last."""


class Rank(ABC):
    """A contender's client in one process of a job whose process group is up."""

    @abstractmethod
    def shard(self, rows: torch.Tensor, first_row: int, shape: torch.Size) -> Any:
        """The contender's own form of some rows of a tensor. It shares their memory."""

    @abstractmethod
    def save(self, shards: dict[str, Any]) -> None: ...

    @abstractmethod
    def load_into(self, shards: dict[str, Any]) -> None: ...


class Trainer(Contender):
    """A contender that also saves in the background, and from several ranks."""

    @abstractmethod
    def async_save(self, tensors: Tensors) -> Future:
        """Return once the tensors may change."""

    @abstractmethod
    def rank_maker(self) -> Callable[[], Rank]:
        """It is pickled, and called in each rank's process."""


class FileEndpoint(Contender):
    """A contender whose server takes a file from curl and gives it back."""

    server_label: ClassVar[str]

    @abstractmethod
    def curl_arguments(self) -> list[str]:
        """The file's URL, and any headers."""

    def flush(self) -> None:
        """Make an upload durable, if the server has not."""
