"""The contenders that keep a checkpoint in memory. The peers check nothing, and keep no dtypes or shapes."""

import os
import sys
import warnings
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import torch

from benchmarks import needs
from benchmarks.contenders.base import Contender
from benchmarks.contenders.tensorhold import NAME, Tensorhold
from benchmarks.servers.process import HOST, free_port, running
from benchmarks.workloads import Tensors

STREAMS = 4


class TensorholdInMemory(Tensorhold):
    def save(self, tensors: Tensors) -> None:
        self.client.save(tensors, NAME, durable=False)

    def load(self) -> Tensors:
        with patch.dict(os.environ, TENSORHOLD_SAME_HOST="0"):
            return super().load()


class TensorholdSameHost(TensorholdInMemory):
    load = Tensorhold.load


class LocalSafetensors(Contender):
    name, label = "local", "safetensors file, copied from the page cache"
    needs = (needs.package("safetensors"),)

    def start(self, stack: ExitStack) -> None:
        self.folder.mkdir()

    def save(self, tensors: Tensors) -> None:
        from safetensors.torch import save_file

        save_file(tensors, self.folder / NAME)

    def load(self) -> Tensors:
        from safetensors.torch import load_file

        return {key: mapped.clone() for key, mapped in load_file(self.folder / NAME).items()}


class Striped(Contender):
    """It deals the tensors out over several connections, and makes tensors of the answers without a copy."""

    @abstractmethod
    def put(self, stripe: int, values: dict[str, memoryview]) -> None: ...

    @abstractmethod
    def get(self, stripe: int, keys: list[str]) -> list: ...

    def save(self, tensors: Tensors) -> None:
        self.forms = {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}
        by_size = sorted(tensors, key=lambda key: tensors[key].nbytes)
        self.stripes = [by_size[first::STREAMS] for first in range(STREAMS)]
        values = [{key: tensors[key].numpy().data.cast("B") for key in keys} for keys in self.stripes]
        with ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(self.put, range(STREAMS), values))

    def load(self) -> Tensors:
        with ThreadPoolExecutor(STREAMS) as pool, warnings.catch_warnings(action="ignore"):  # read-only
            return {
                key: torch.frombuffer(value, dtype=self.forms[key][0]).view(self.forms[key][1])
                for keys, values in zip(
                    self.stripes, pool.map(self.get, range(STREAMS), self.stripes), strict=True
                )
                for key, value in zip(keys, values, strict=True)
            }


class Redis(Striped):
    name, label = "redis", "Redis"
    needs = (
        needs.program("redis-server", "`micromamba install -c conda-forge redis-server`"),
        needs.package("redis"),
        needs.package("hiredis"),
    )

    def start(self, stack: ExitStack) -> None:
        import redis

        port = free_port()
        command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", "", "--dir", self.folder]
        stack.enter_context(running(command, self.folder, port, None, {}))
        self.client = stack.enter_context(
            redis.Redis(HOST, port, socket_read_size=1 << 20, socket_timeout=120)
        )

    def put(self, stripe: int, values: dict[str, memoryview]) -> None:
        with self.client.pipeline(transaction=False) as pipeline:
            for key, value in values.items():
                pipeline.set(key, value)
            pipeline.execute()

    def get(self, stripe: int, keys: list[str]) -> list:
        return [self.client.get(key) for key in keys]


class ArrowFlight(Striped):
    name, label = "flight", "Arrow Flight"
    needs = (needs.package("pyarrow"),)

    def start(self, stack: ExitStack) -> None:
        from pyarrow import flight

        port = free_port()
        command = [sys.executable, "-m", "benchmarks.servers.flight", str(port)]
        stack.enter_context(running(command, self.folder, port, None, {}))
        self.clients = [stack.enter_context(flight.connect(f"grpc://{HOST}:{port}")) for _ in range(STREAMS)]

    def put(self, stripe: int, values: dict[str, memoryview]) -> None:
        import pyarrow as pa
        from pyarrow import flight

        schema = pa.schema([("bytes", pa.uint8())])
        writer, _ = self.clients[stripe].do_put(flight.FlightDescriptor.for_command(str(stripe)), schema)
        with writer:
            for value in values.values():
                column = pa.Array.from_buffers(pa.uint8(), len(value), [None, pa.py_buffer(value)])
                writer.write_batch(pa.record_batch([column], schema))

    def get(self, stripe: int, keys: list[str]) -> list:
        from pyarrow import flight

        chunks = self.clients[stripe].do_get(flight.Ticket(str(stripe)))
        return [it.data.column(0).to_numpy() for it in chunks]
