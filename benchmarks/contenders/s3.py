"""What the peers that go through s3torchconnector to MinIO have in common."""

from contextlib import ExitStack
from typing import Any

import torch

from benchmarks import needs
from benchmarks.contenders.base import Contender
from benchmarks.servers import minio

# Larger parts saved no faster, and loaded more slowly.
PART_SIZE = 8 * 2**20


def connect(url: str) -> Any:
    """The client behind `S3Checkpoint` and DCP's storage.

    Made here, it has an explicit endpoint, and keeps its connections between calls.
    """
    from s3torchconnector import S3ClientConfig
    from s3torchconnector._s3client import S3Client

    config = S3ClientConfig(part_size=PART_SIZE, force_path_style=True)
    return S3Client(minio.REGION, endpoint=url, s3client_config=config)


class S3Contender(Contender):
    needs = (minio.NEED, needs.package("s3torchconnector"))

    def start(self, stack: ExitStack) -> None:
        self.server = stack.enter_context(minio.serve(self.folder))
        self.client = connect(self.server.url)
        # `torch.load` never reads the zip's CRCs, so torch offers to skip them.
        stack.callback(torch.serialization.set_crc32_options, torch.serialization.get_crc32_options())
        torch.serialization.set_crc32_options(False)
