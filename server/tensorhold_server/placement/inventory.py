"""The devices that this server has."""

from tensorhold.model.errors import UnsupportedError
from tensorhold.model.places import AUTO, CPU
from tensorhold_server.placement.devices import Device
from tensorhold_server.placement.host import HostDevice
from tensorhold_server.settings import Settings


class Inventory:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._host = HostDevice(settings.cpu_budget)

    def gpus(self) -> tuple[list[Device], str | None]:
        """The GPUs, or why there is none."""
        return [], "it cannot use a GPU"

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
