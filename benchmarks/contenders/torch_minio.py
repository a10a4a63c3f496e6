"""`torch.save` and `torch.load` through s3torchconnector, to and from MinIO."""

import torch

from benchmarks.contenders.s3 import S3Contender
from benchmarks.servers.minio import BUCKET
from benchmarks.workloads import Tensors

KEY = "checkpoint.pt"


class TorchMinio(S3Contender):
    name = "torch"
    label = "torch.save, s3torchconnector, MinIO"

    def save(self, tensors: Tensors) -> None:
        with self.client.put_object(BUCKET, KEY) as writer:
            torch.save(tensors, writer)

    def load(self) -> Tensors:
        from s3torchconnector import S3ReaderConstructor

        # The default, sequential reader first gathers the whole object in memory.
        with self.client.get_object(
            BUCKET, KEY, reader_constructor=S3ReaderConstructor.range_based()
        ) as reader:
            return torch.load(reader, weights_only=True)
