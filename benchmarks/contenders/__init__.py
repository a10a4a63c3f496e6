"""Tensorhold and its peers. Each imports its own libraries late, so that an absent one is only left out."""

from benchmarks.contenders.base import Contender, FileEndpoint, Rank, Trainer
from benchmarks.contenders.dcp_minio import DcpMinio
from benchmarks.contenders.orbax_local import Orbax
from benchmarks.contenders.safetensors_nginx import SafetensorsBytes, SafetensorsFiles
from benchmarks.contenders.tensorhold import Tensorhold
from benchmarks.contenders.tensorizer_nginx import Tensorizer
from benchmarks.contenders.torch_minio import TorchMinio

__all__ = [
    "CONTENDERS",
    "Contender",
    "DcpMinio",
    "FileEndpoint",
    "Rank",
    "SafetensorsBytes",
    "SafetensorsFiles",
    "Tensorhold",
    "Trainer",
]

CONTENDERS: dict[str, type[Contender]] = {
    kind.name: kind
    for kind in (Tensorhold, SafetensorsBytes, SafetensorsFiles, Tensorizer, TorchMinio, DcpMinio, Orbax)
}
