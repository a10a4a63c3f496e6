"""tensorizer: a staged file goes up to nginx, and loads stream from there."""

from pathlib import Path

from benchmarks import needs
from benchmarks.contenders.safetensors_nginx import FILE, SafetensorsFiles
from benchmarks.workloads import Tensors


class Tensorizer(SafetensorsFiles):
    """It hashes as it writes, which cannot be turned off, and by default checks nothing as it reads."""

    name = "tensorizer"
    label = "tensorizer, nginx"
    needs = (*SafetensorsFiles.needs, needs.package("tensorizer"))
    only_in = ("large",)

    def write_file(self, tensors: Tensors, path: Path) -> None:
        from tensorizer import TensorSerializer

        serializer = TensorSerializer(path)
        serializer.write_state_dict(tensors)
        serializer.close()

    def load(self) -> Tensors:
        from tensorizer import TensorDeserializer

        with TensorDeserializer(f"{self.server.url}/{FILE}", device="cpu") as stream:
            return {key: tensor.detach() for key, tensor in stream.items()}
