"""What this process remembers of its rank's dealings with a name, to find the same ranks again."""

import itertools
from collections import defaultdict

import msgspec

from tensorhold.model.meetings import Seat, World
from tensorhold.model.versions import Draft, fresh_id


class History:
    def __init__(self) -> None:
        self._stepless_saves = itertools.count()
        self.last_load = ""
        """The meeting at which the ranks last loaded together. A survivor of an older start has another."""

    def seat_for(self, draft: Draft, world: World) -> Seat:
        # Without a step, only their count tells a late rank's save from the others' next one.
        count = next(self._stepless_saves) if draft.step is None else 0
        launch = (
            f"{world.launch} after load {self.last_load[:12]}".strip() if self.last_load else world.launch
        )
        return Seat(fresh_id(), msgspec.structs.replace(world, launch=launch), draft=draft, count=count)


_histories: defaultdict[tuple[str, str, int, int], History] = defaultdict(History)


def history_of(server: str, name: str, world: World) -> History:
    return _histories[server, name, world.rank, world.size]
