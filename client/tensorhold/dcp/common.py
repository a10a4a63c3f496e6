"""What the writer and the reader share."""

import os
from typing import Any

import torch

from tensorhold.client import SCHEME, Client
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.names import check_name
from tensorhold.model.tensors import Shard, Shards

Path = tuple[str | int, ...]
"""DCP's way to a value: a dict's keys as text, and a list's positions."""


class Storage:
    """A name on a server. It connects late, since DCP may pickle it for another process."""

    def __init__(self, url: str | None, client: Client | None) -> None:
        self._client = client or Client()
        self._name: str | None = None
        self.reset(url)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str) and checkpoint_id.startswith(SCHEME)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is None:
            return
        if not self.validate_checkpoint_id(checkpoint_id):
            raise InvalidDataError(f"{checkpoint_id!r} is not a str of the form th://NAME")
        name = str(checkpoint_id).removeprefix(SCHEME)
        check_name(name)
        self._name = name

    @property
    def name(self) -> str:
        if self._name is None:
            raise InvalidDataError("give th://NAME, either to the storage or to DCP as checkpoint_id=")
        return self._name


def joined(shards: list[Shard]) -> Any:
    """The one value that stands for a rank's boxes of a tensor."""
    return shards[0] if len(shards) == 1 else Shards(shards)


def finished(value: object) -> Any:
    future = torch.futures.Future()
    future.set_result(value)
    return future
