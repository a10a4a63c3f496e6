"""Tensorhold as the storage of PyTorch's distributed checkpoint (`torch.distributed.checkpoint`)."""

from tensorhold.dcp.reader import StorageReader
from tensorhold.dcp.writer import SavePlanner, StorageWriter

__all__ = ["SavePlanner", "StorageReader", "StorageWriter"]
