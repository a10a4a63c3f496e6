"""A GPU's memory as a place, through CuPy. It runs no kernel, so it needs the driver and no toolkit."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import structlog

from tensorhold.buffers.cuda.lanes import SLOT_BYTES, Lanes
from tensorhold.buffers.cuda.runtime import NON_BLOCKING, PORTABLE, SLEEPING_EVENT, CudaError
from tensorhold.model.errors import NoSpaceError
from tensorhold.model.limits import MIB, PACK_BYTES
from tensorhold.model.places import Shared
from tensorhold.model.streams import Reader, fill
from tensorhold_server.placement.devices import Device, Segment

_GRANULE_BYTES = 2 * MIB
"""CUDA packs smaller allocations into one block, and an IPC handle would expose all of that."""
_OTHERS_BYTES = 512 * MIB
"""Left to the card's other users, whatever the budget."""
_OUT_OF_MEMORY, _OLD_DRIVER, _NO_DEVICE = 2, 35, 100


class CupyRuntime:
    """A `Runtime`. `api` is `cupy.cuda.runtime`, whose allocations are in no pool."""

    def __init__(self, api: Any, ordinal: int) -> None:
        self.api = api
        self._ordinal = ordinal

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        try:
            # `with cupy.cuda.Device` would go back to GPU 0 afterwards, and make a context there.
            self.api.setDevice(self._ordinal)
            yield
        except self.api.CUDARuntimeError as error:
            kind = NoSpaceError if error.status == _OUT_OF_MEMORY else CudaError
            raise kind(f"the server's cuda:{self._ordinal} failed with {error}") from None

    def pin(self, address: int, size: int) -> None:
        self.api.hostRegister(address, size, PORTABLE)

    def unpin(self, address: int) -> None:
        self.api.hostUnregister(address)

    def new_stream(self) -> int:
        return int(self.api.streamCreateWithFlags(NON_BLOCKING))

    def new_event(self) -> int:
        return int(self.api.eventCreateWithFlags(SLEEPING_EVENT))

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self.api.memcpyAsync(target, source, size, self.api.memcpyDefault, stream)

    def record(self, event: int, stream: int) -> None:
        self.api.eventRecord(event, stream)

    def wait(self, event: int) -> None:
        self.api.eventSynchronize(event)


class CudaSegment(Segment):
    def __init__(self, device: "CudaDevice", address: int, capacity: int) -> None:
        super().__init__(capacity)
        self.address = address
        self._device = device

    def fill(self, size: int, data: Reader) -> None:
        with self._device.lanes.one() as lane:
            for at in range(0, size, SLOT_BYTES):
                lane.send(self.address + at, fill(data, lane.reserve(min(SLOT_BYTES, size - at))))
            lane.write(self.address + size, memoryview(bytes(self.capacity - size)))
        self.size = size

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        return self._device.lanes.read([(self.address + start, self.address + stop)])

    def share(self) -> tuple[Shared, list[int]] | None:
        runtime = self._device.runtime
        with contextlib.suppress(CudaError, NoSpaceError), runtime.current():  # not every platform has IPC
            return Shared(self.size, runtime.api.ipcGetMemHandle(self.address)), []
        return None

    def free(self) -> None:
        self._device.release(self)


class CudaDevice(Device):
    """A context takes hundreds of megabytes of a card, so there is none until room is asked of it."""

    is_gpu = True

    def __init__(self, api: Any, ordinal: int, budget: int | None) -> None:
        super().__init__(f"cuda:{ordinal}")
        self.runtime = CupyRuntime(api, ordinal)
        self.lanes = Lanes(self.runtime)
        self._budget = budget
        self._total = int(api.getDeviceProperties(ordinal)["totalGlobalMem"])
        self._is_in_use = False
        self._held = 0
        self._accounts = threading.RLock()
        """What is free and what is held change together."""
        self._failure = ""

    @property
    def budget(self) -> int:
        """By default half of what others leave just now. Only a context can tell how much that is."""
        if self._budget is not None:
            return self._budget
        with self._accounts:
            return (self._free() + self._held if self._is_in_use else self._total) // 2

    def available(self) -> int:
        if self._budget == 0:
            return 0
        with self._accounts:
            self._is_in_use = True
            return min(self._free() - _OTHERS_BYTES, self.budget - self._held)

    def _free(self) -> int:
        """A card that fails, such as one that another process has for itself, is full: `auto` goes on."""
        try:
            with self.runtime.current():
                return int(self.runtime.api.memGetInfo()[0])
        except (CudaError, NoSpaceError) as error:
            self._complain(error)
            return 0

    def _complain(self, error: Exception) -> None:
        if self._failure != str(error):
            self._failure = str(error)
            structlog.get_logger().warning("cannot use a GPU", error=self._failure)

    def footprint(self, size: int) -> int:
        return size + -size % _GRANULE_BYTES or _GRANULE_BYTES

    def allowance(self, size: int) -> int:
        # Each pack is rounded up, and two in a row hold more than one could.
        return self.footprint(size) + 2 * (size // PACK_BYTES) * _GRANULE_BYTES

    def allocate(self, capacity: int) -> CudaSegment:
        with self._accounts, self.runtime.current():
            address = self.runtime.api.malloc(capacity)
            self._held += capacity
        return CudaSegment(self, address, capacity)

    def release(self, segment: CudaSegment) -> None:
        try:
            with self._accounts, self.runtime.current():
                self._held -= segment.capacity
                self.runtime.api.free(segment.address)
        except (CudaError, NoSpaceError) as error:  # which must not fail the delete or save that came by
            self._complain(error)


def find_gpus(budget: int | None) -> tuple[list[Device], str | None]:
    """The GPUs, or what is missing. It makes no context."""
    try:
        from cupy.cuda import runtime as api
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "cupy":
            return [], "CuPy is not installed; install tensorhold[cuda12] or tensorhold[cuda13]"
        return [], f"CuPy cannot be imported: {error}"
    try:
        # Without a driver, every other call says that the driver is too old.
        if not (version := api.driverGetVersion()):
            return [], "the NVIDIA driver is missing; a container must be given the GPU"
        return [CudaDevice(api, ordinal, budget) for ordinal in range(api.getDeviceCount())], None
    except api.CUDARuntimeError as error:
        if error.status == _OLD_DRIVER:
            return [], f"the NVIDIA driver, for CUDA {version // 1000}, is too old for this build of CuPy"
        if error.status == _NO_DEVICE:
            return [], "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES"
        return [], f"CUDA cannot start: {error}"
