"""PyTorch's distributed checkpoint (DCP) through s3torchconnector, to and from MinIO."""

import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from benchmarks import needs
from benchmarks.contenders.base import Rank, Trainer
from benchmarks.contenders.s3 import S3Contender, connect
from benchmarks.servers.minio import BUCKET, REGION
from benchmarks.workloads import Tensors, size_of

URI = f"s3://{BUCKET}/checkpoint"
THREADS = 4
THREADS_FROM = 100_000_000  # bytes


def _storage(client: Any) -> tuple[Any, Any]:
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    # One process, and one checkpoint that is replaced, are both intended.
    warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing checkpoint")
    # The reader's default, the DCP-optimized one, beats the sequential and the range-based one.
    writer, reader = S3StorageWriter(REGION, URI), S3StorageReader(REGION, URI)
    writer.fs._client = reader.fs._client = client
    return writer, reader


class DcpRank(Rank):
    def __init__(self, url: str) -> None:
        from torch.distributed import checkpoint, tensor

        size = torch.distributed.get_world_size()
        self.dcp = checkpoint
        self.mesh = tensor.init_device_mesh("cpu", (size,))
        self.writer, self.reader = _storage(connect(url))
        self.writer.thread_count = max(THREADS // size, 1)

    def shard(self, rows: torch.Tensor, first_row: int, shape: torch.Size) -> Any:
        from torch.distributed.tensor import DTensor, Shard

        return DTensor.from_local(rows, self.mesh, [Shard(0)], shape=shape, stride=rows.stride())

    def save(self, shards: dict[str, Any]) -> None:
        self.dcp.save(shards, storage_writer=self.writer)

    def load_into(self, shards: dict[str, Any]) -> None:
        self.dcp.load(shards, storage_reader=self.reader)


class DcpMinio(S3Contender, Trainer):
    name = "dcp"
    label = "DCP, s3torchconnector, MinIO"
    needs = (*S3Contender.needs, needs.package("tenacity"))

    def start(self, stack: ExitStack) -> None:
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        super().start(stack)
        self.dcp = checkpoint
        self.writer, self.reader = _storage(self.client)
        # Reused, it keeps its copies' memory. The options that are off serve a GPU or another process, or
        # return while the tensors must not yet change.
        self.stager = DefaultStager(StagingOptions(False, False, False, False))
        stack.callback(self.stager.close)

    def save(self, tensors: Tensors) -> None:
        self.dcp.save(tensors, storage_writer=self._writer_for(tensors), no_dist=True)

    def async_save(self, tensors: Tensors) -> Future:
        writer = self._writer_for(tensors)
        return self.dcp.async_save(tensors, storage_writer=writer, async_stager=self.stager, no_dist=True)

    def load(self) -> Tensors:
        # DCP only loads in place. It is told the shapes for free.
        tensors = {key: torch.empty_like(tensor) for key, tensor in self.template.items()}
        self.load_into(tensors)
        return tensors

    def load_into(self, tensors: Tensors) -> None:
        self.dcp.load(tensors, storage_reader=self.reader, no_dist=True)

    def rank_maker(self) -> Callable[[], Rank]:
        return partial(DcpRank, self.server.url)

    def _writer_for(self, tensors: Tensors) -> Any:
        # A thread writes a file, and large checkpoints load faster from several. With small tensors the
        # threads only contend for the GIL.
        self.writer.thread_count = THREADS if size_of(tensors) > THREADS_FROM else 1
        self.template = tensors
        return self.writer
