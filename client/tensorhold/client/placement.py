"""The calls for places."""

from tensorhold.client.base import BaseClient, bare_name
from tensorhold.model.places import DeviceUse, parse_place
from tensorhold.model.service import place_version
from tensorhold.model.versions import Ref, Version


class PlacementCalls(BaseClient):
    def place(self, name: str, place: str, *, version: int | None = None, step: int | None = None) -> Version:
        """Move a version, by default the latest, to "disk", "cpu", "cuda:N" or "auto", and wait for it."""
        return place_version(self._service(), Ref(bare_name(name), version, step), parse_place(place))

    def devices(self) -> list[DeviceUse]:
        """The server's places in memory, each with its budget and its use."""
        return self._service().devices().devices
