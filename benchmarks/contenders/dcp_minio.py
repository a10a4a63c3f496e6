"""PyTorch's distributed checkpoint (DCP) through s3torchconnector, to and from MinIO."""

import warnings
from contextlib import ExitStack

import torch

from benchmarks import needs
from benchmarks.contenders.s3 import S3Contender
from benchmarks.servers.minio import BUCKET, REGION
from benchmarks.workloads import Tensors, size_of

URI = f"s3://{BUCKET}/checkpoint"
THREADS_FROM = 100_000_000  # bytes


class DcpMinio(S3Contender):
    name = "dcp"
    label = "DCP, s3torchconnector, MinIO"
    needs = (*S3Contender.needs, needs.package("tenacity"))

    def start(self, stack: ExitStack) -> None:
        from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
        from torch.distributed import checkpoint

        super().start(stack)
        # One process, and one checkpoint that is replaced, are both intended.
        warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing checkpoint")
        self.dcp = checkpoint
        self.writer = S3StorageWriter(REGION, URI)
        # Its default, the DCP-optimized reader, beats the sequential and the range-based one.
        self.reader = S3StorageReader(REGION, URI)
        self.writer.fs._client = self.reader.fs._client = self.client

    def save(self, tensors: Tensors) -> None:
        # A thread writes a file, and large checkpoints load faster from several. With small tensors the
        # threads only contend for the GIL.
        self.writer.thread_count = 4 if size_of(tensors) > THREADS_FROM else 1
        self.dcp.save(tensors, storage_writer=self.writer, no_dist=True)
        self.template = tensors

    def load(self) -> Tensors:
        # DCP only loads in place. It is told the shapes for free.
        tensors = {key: torch.empty_like(tensor) for key, tensor in self.template.items()}
        self.load_into(tensors)
        return tensors

    def load_into(self, tensors: Tensors) -> None:
        self.dcp.load(tensors, storage_reader=self.reader, no_dist=True)
