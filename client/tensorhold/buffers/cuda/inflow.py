"""A load onto GPUs: copies are started as the bytes come, and waited for once, at the end."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator

from tensorhold.buffers.cuda.buffer import CudaBuffer, Gpu
from tensorhold.buffers.cuda.lanes import Lane
from tensorhold.buffers.devices import await_producers, on_devices
from tensorhold.model.source import Source, Want


class Inflow:
    """The lanes that one load has copies on. `stack` drains them."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._lock = threading.Lock()
        self._free: defaultdict[Gpu, list[Lane]] = defaultdict(list)

    @contextlib.contextmanager
    def lane(self, gpu: Gpu) -> Iterator[Lane]:
        with self._lock:
            lane = free.pop() if (free := self._free[gpu]) else self._stack.enter_context(gpu.one())
        yield lane
        free.append(lane)


class CudaSink:
    view = None

    def __init__(self, buffer: CudaBuffer, inflow: Inflow) -> None:
        self.buffer = buffer
        self._inflow = inflow

    def copy_in(self, offset: int, data: memoryview) -> None:
        with self._inflow.lane(self.buffer.gpu) as lane:
            lane.write(self.buffer.address + offset, data)

    def receive(self, offset: int, size: int, take: Callable[[memoryview], bool]) -> bool:
        """Have `take` fill pinned room, which spares `copy_in`'s copy, and say if the bytes are good.

        Bad ones are not sent, since they could arrive after their replacement on another lane.
        """
        with self._inflow.lane(self.buffer.gpu) as lane:
            if is_good := take(lane.reserve(size)):
                lane.send(self.buffer.address + offset, size)
        return is_good


def read_into(source: Source, wants: list[Want]) -> None:
    """`source.read`, after the earlier uses of any sinks on devices, and complete on return."""
    sinks = [want.into for want in wants]
    if not (found := on_devices(sinks)):
        source.read(wants)
        return
    await_producers(found.values())
    with contextlib.ExitStack() as stack:
        inflow = Inflow(stack)
        source.read(
            [
                Want(want.tensor, want.box, CudaSink(sink, inflow)) if isinstance(sink, CudaBuffer) else want
                for want, sink in zip(wants, sinks, strict=True)
            ]
        )
