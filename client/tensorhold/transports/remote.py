"""`Service` in terms of one generic call, for the transports and for what wraps them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, cast

from tensorhold.model.access import Token, TokenAsk
from tensorhold.model.boxes import Box
from tensorhold.model.inspection import (
    DiffAsk,
    DiffPage,
    HeatMap,
    HeatMapAsk,
    HistoryAsk,
    HistoryPage,
    Pending,
    StatsAsk,
    StatsPage,
)
from tensorhold.model.manifest import Layout
from tensorhold.model.meetings import Failure, Seat, Stage, Standing
from tensorhold.model.places import DeviceList, Sharing
from tensorhold.model.service import (
    Cropped,
    NamePage,
    Opened,
    Ranges,
    Receipt,
    Reuse,
    Search,
    Upload,
    VersionPage,
    open_healthy,
)
from tensorhold.model.streams import Chunk, Reader
from tensorhold.model.versions import Draft, Keep, Ref, Version
from tensorhold.model.watching import EventPage, Hold, Watch


class RemoteService(ABC):
    @abstractmethod
    def call(self, name: str, *arguments: Any) -> Any:
        """Make the call of this name."""

    @abstractmethod
    def read(self, version_id: str, pack_id: str, ranges: Ranges) -> AbstractContextManager[Reader]: ...

    def begin(self, draft: Draft) -> Upload:
        return cast(Upload, self.call("begin", draft))

    def offer(self, upload: Upload, pieces: list[bytes]) -> Reuse:
        return cast(Reuse, self.call("offer", upload, pieces))

    def put_pack(self, upload: Upload, layout: Layout, data: Iterable[Chunk]) -> Receipt:
        return cast(Receipt, self.call("put_pack", upload, layout, data))

    def finish(self, upload: Upload, sealed_manifest: bytes) -> Version:
        return cast(Version, self.call("finish", upload, sealed_manifest))

    def abort(self, upload: Upload) -> None:
        self.call("abort", upload)

    def put_small(self, draft: Draft, sealed_manifest: bytes, pack: bytes) -> Version:
        return cast(Version, self.call("put_small", draft, sealed_manifest, pack))

    def open(self, ref: Ref, to_read: bool) -> Opened:
        if ref.healthy:
            return open_healthy(self, ref, to_read)
        return cast(Opened, self.call("open", ref, to_read))

    def close(self, lease: str) -> None:
        self.call("close", lease)

    def share(self, name: str, lease: str, on_gpu: bool) -> Sharing | None:
        return cast(Sharing | None, self.call("share", name, lease, on_gpu))

    def place(self, ref: Ref, place: str) -> Version | None:
        return cast(Version | None, self.call("place", ref, place))

    def devices(self) -> DeviceList:
        return cast(DeviceList, self.call("devices"))

    def search(self, ref: Ref, search: Search) -> Search:
        return cast(Search, self.call("search", ref, search))

    def report_damage(self, version_id: str, pack_id: str) -> None:
        self.call("report_damage", version_id, pack_id)

    def names(self, prefix: str, after: str, limit: int) -> NamePage:
        return cast(NamePage, self.call("names", prefix, after, limit))

    def versions(self, name: str, after: int, limit: int) -> VersionPage:
        return cast(VersionPage, self.call("versions", name, after, limit))

    def delete(self, ref: Ref, everything: bool) -> list[int]:
        return cast(list[int], self.call("delete", ref, everything))

    def stats(self, ref: Ref, ask: StatsAsk) -> StatsPage | Pending:
        return cast(StatsPage | Pending, self.call("stats", ref, ask))

    def diff(self, old: Ref, new: Ref, ask: DiffAsk) -> DiffPage | Pending:
        return cast(DiffPage | Pending, self.call("diff", old, new, ask))

    def history(self, ref: Ref, ask: HistoryAsk) -> HistoryPage:
        return cast(HistoryPage, self.call("history", ref, ask))

    def heat_map(self, ref: Ref, ask: HeatMapAsk) -> HeatMap | Pending:
        return cast(HeatMap | Pending, self.call("heat_map", ref, ask))

    def rule(self, name: str) -> Keep | None:
        return cast(Keep | None, self.call("rule", name))

    def set_rule(self, name: str, keep: Keep | None) -> None:
        self.call("set_rule", name, keep)

    def hold(self, ref: Ref, seconds: float) -> Hold:
        return cast(Hold, self.call("hold", ref, seconds))

    def release(self, name: str, hold_id: str) -> None:
        self.call("release", name, hold_id)

    def start_watch(self, watch: Watch) -> int:
        return cast(int, self.call("start_watch", watch))

    def events(self, watch: Watch, may_wait: bool) -> EventPage:
        return cast(EventPage, self.call("events", watch, may_wait))

    def crop(self, version_id: str, boxes: list[tuple[int, Box]]) -> Cropped:
        return cast(Cropped, self.call("crop", version_id, boxes))

    def join(self, seat: Seat, sealed_holding: bytes) -> Standing:
        return cast(Standing, self.call("join", seat, sealed_holding))

    def wait(self, nonce: str, stage: Stage) -> Standing:
        return cast(Standing, self.call("wait", nonce, stage))

    def deliver(self, nonce: str, message: bytes) -> Standing:
        return cast(Standing, self.call("deliver", nonce, message))

    def leave(self, seat: Seat, failure: Failure | None) -> Standing:
        return cast(Standing, self.call("leave", seat, failure))

    def create_token(self, ask: TokenAsk) -> Token:
        return cast(Token, self.call("create_token", ask))

    def tokens(self) -> list[Token]:
        return cast(list[Token], self.call("tokens"))

    def revoke_token(self, token_id: str) -> list[Token]:
        return cast(list[Token], self.call("revoke_token", token_id))
