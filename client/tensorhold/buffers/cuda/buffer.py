"""Contiguous bytes on a GPU."""

import functools
import os

from tensorhold.buffers.cuda.driver import Driver
from tensorhold.buffers.cuda.lanes import Copy, Lanes
from tensorhold.buffers.devices import OnDevice, Producer
from tensorhold.buffers.host import HostBuffer


class Gpu(Lanes):
    """A GPU as a client reaches it."""

    runtime: Driver

    def copy_shared(self, handle: bytes, copies: list[Copy]) -> None:
        """From another process's allocation, in which the sources are offsets."""
        with self.runtime.current():
            base = self.runtime.open_shared(handle)
            try:
                with self.one() as lane:
                    lane.start((target, base + offset, size) for target, offset, size in copies)
            finally:
                self.runtime.close_shared(base)


@functools.cache
def gpu(ordinal: int) -> Gpu:
    return Gpu(Driver(ordinal))


os.register_at_fork(after_in_child=gpu.cache_clear)


class CudaBuffer(OnDevice):
    """Each call is complete when it returns. `Inflow` and `gather` wait once for many."""

    view = None

    def __init__(self, ordinal: int, address: int, producer: Producer, owner: object) -> None:
        self.gpu = gpu(ordinal)
        self.address = address
        self.producer = producer
        self._owner = owner

    def copy_in(self, offset: int, data: memoryview) -> None:
        with self.gpu.one() as lane:
            lane.write(self.address + offset, data)

    def copy_out(self, offset: int, into: memoryview) -> None:
        for chunk in self.gpu.read([(self.address + offset, self.address + offset + len(into))]):
            HostBuffer(chunk).copy_out(0, into[: len(chunk)])
            into = into[len(chunk) :]
