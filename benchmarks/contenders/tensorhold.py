"""Tensorhold, with its defaults."""

from contextlib import ExitStack

from benchmarks.contenders.base import FileEndpoint
from benchmarks.servers import tensorhold as server
from benchmarks.workloads import Tensors

NAME = "checkpoint"


class Tensorhold(FileEndpoint):
    name = "tensorhold"
    label = server_label = "Tensorhold"
    needs = (server.NEED,)

    def start(self, stack: ExitStack) -> None:
        import tensorhold

        self.server = stack.enter_context(server.serve(self.folder))
        self.client = tensorhold.Client(self.server.url, token=server.TOKEN)

    def save(self, tensors: Tensors) -> None:
        self.client.save(tensors, NAME)

    def load(self) -> Tensors:
        return self.client.load(NAME)

    def load_into(self, tensors: Tensors) -> None:
        self.client.load(NAME, into=tensors)

    def curl_arguments(self) -> list[str]:
        return ["-H", f"Authorization: Bearer {server.TOKEN}", f"{self.server.url}/v1/data/{NAME}"]
