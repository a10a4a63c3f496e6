"""safetensors to and from nginx, both ways that the library offers: neither is the faster in every case."""

import http.client
import shutil
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks import files, needs
from benchmarks.contenders.base import FileEndpoint
from benchmarks.servers import nginx
from benchmarks.servers.process import HOST
from benchmarks.workloads import Tensors, size_of

FILE = "checkpoint"
SHARED_MEMORY = "/dev/shm"


class SafetensorsBytes(FileEndpoint):
    """`save` and `load`, on bytes in memory."""

    name = "safetensors-bytes"
    label = "safetensors bytes, nginx"
    server_label = "nginx"
    needs = (nginx.NEED, needs.package("safetensors"))

    def start(self, stack: ExitStack) -> None:
        import safetensors.torch

        self.codec = safetensors.torch
        self.server = stack.enter_context(nginx.serve(self.folder))
        self.stored = nginx.root(self.folder) / FILE
        connection = http.client.HTTPConnection(HOST, self.server.port, timeout=300)
        self.connection = stack.enter_context(closing(connection))

    def save(self, tensors: Tensors) -> None:
        self.connection.request("PUT", f"/{FILE}", self.codec.save(tensors))
        self._finish_put()

    def load(self) -> Tensors:
        return self.codec.load(self._get().read())

    def make_room(self) -> None:
        self.stored.unlink(missing_ok=True)

    def curl_arguments(self) -> list[str]:
        return [f"{self.server.url}/{FILE}"]

    def flush(self) -> None:
        # nginx never calls fsync, and the others are durable.
        files.fsync(self.stored)
        files.fsync(self.stored.parent)

    def _finish_put(self) -> None:
        self._response().read()
        self.flush()

    def _get(self) -> http.client.HTTPResponse:
        self.connection.request("GET", f"/{FILE}")
        return self._response()

    def _response(self) -> http.client.HTTPResponse:
        response = self.connection.getresponse()
        if response.status >= 300:
            raise RuntimeError(f"nginx answered {response.status} {response.reason}")
        return response


class SafetensorsFiles(SafetensorsBytes):
    """`save_file` and `load_file`, on a local file that lives only as long as it is needed.

    `load_file` maps the download and copies nothing. Its tensors fault their pages in at the first read and
    copy them at the first write, and neither is timed.
    """

    name = "safetensors-files"
    label = "safetensors files (mmap), nginx"

    def save(self, tensors: Tensors) -> None:
        # Staging in memory keeps the disk free for nginx, but a container's /dev/shm may be small.
        roomy = shutil.disk_usage(SHARED_MEMORY).free > 2 * size_of(tensors)
        with tempfile.TemporaryDirectory(dir=SHARED_MEMORY if roomy else self.folder) as folder:
            staged = Path(folder, FILE)
            self.write_file(tensors, staged)
            self.connection.request("PUT", f"/{FILE}", headers={"Content-Length": str(staged.stat().st_size)})
            with staged.open("rb") as file:
                self.connection.sock.sendfile(file)
            self._finish_put()

    def write_file(self, tensors: Tensors, path: Path) -> None:
        self.codec.save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)

    def load(self) -> Tensors:
        response = self._get()
        buffer = memoryview(bytearray(min(2**20, response.length or 0)))
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            while count := response.readinto(buffer):
                file.write(buffer[:count])
            file.flush()
            return self.codec.load_file(file.name)
