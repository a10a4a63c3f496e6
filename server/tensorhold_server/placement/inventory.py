"""The devices that this server has."""

import threading

from tensorhold.model.errors import UnsupportedError
from tensorhold.model.places import AUTO, CPU
from tensorhold_server.placement.cuda import find_gpus
from tensorhold_server.placement.devices import Device
from tensorhold_server.placement.host import HostDevice
from tensorhold_server.settings import Settings


class Inventory:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._host = HostDevice(settings.cpu_budget)
        self._lock = threading.Lock()
        self._gpus: tuple[list[Device], str | None] | None = None

    def gpus(self) -> tuple[list[Device], str | None]:
        """The GPUs, or why there is none. They are looked for late, since CuPy is slow to import."""
        with self._lock:
            self._gpus = self._gpus or find_gpus(self._settings.gpu_budget)
            return self._gpus

    def candidates(self, place: str) -> list[Device]:
        """The devices that a place in memory may mean, the best first."""
        if place == CPU:
            return [self._host]
        gpus, why_none = self.gpus()
        if place == AUTO:
            return [*gpus, self._host]
        if found := [gpu for gpu in gpus if gpu.name == place]:
            return found
        why = why_none or f"its GPUs are {', '.join(gpu.name for gpu in gpus)}"
        raise UnsupportedError(f"the server has no place {place}: {why}")
