"""The client of one server."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import msgspec

from tensorhold.client.access import AccessCalls
from tensorhold.client.base import SCHEME, bare_name
from tensorhold.client.inspection import InspectionCalls
from tensorhold.client.placement import PlacementCalls
from tensorhold.client.retention import RetentionCalls
from tensorhold.formats.paddle_options import PaddleLoad, PaddleSave, add_name_table
from tensorhold.frameworks.live import live_source
from tensorhold.frameworks.survey import Survey
from tensorhold.frameworks.world import find_world
from tensorhold.model.errors import InvalidDataError, NoVersionError
from tensorhold.model.keys import Selection
from tensorhold.model.limits import MAX_PAGE
from tensorhold.model.per_rank import PerRank, RankChoices, foreign_keys, tree_of_rank
from tensorhold.model.service import Opened, all_versions
from tensorhold.model.versions import Draft, Info, Keep, Ref, Version, faults_of
from tensorhold.transfer import background
from tensorhold.transfer.download import StoredSource
from tensorhold.transfer.into import Settle
from tensorhold.transfer.loading import deliver
from tensorhold.transfer.progress import showing
from tensorhold.transfer.reading import read_version
from tensorhold.transfer.restore import LoadOptions
from tensorhold.transfer.saving import Save
from tensorhold.transports.remote import RemoteService
from tensorhold.transports.same_host import SameHostService, nearest

__all__ = ["SCHEME", "Client", "Loaded"]


class Loaded(Version, frozen=True, kw_only=True):
    """The version that `load(into=...)` read."""

    skipped: dict[str, str]
    """With `strict=False`, each key that was left alone, and why."""
    skipped_versions: list[Version] = msgspec.field(default_factory=list)
    """With `healthy=True`, the newer versions that were passed over: the newest hundred, newest first."""


class Client(RetentionCalls, PlacementCalls, InspectionCalls, AccessCalls):
    """Saves to and loads from one server. Threads may share it, and over HTTP so may a forked child.

    Args:
        url: The server. The default is `TENSORHOLD_URL`, or else the local one.
        token: The default is `TENSORHOLD_TOKEN`, or else the token of a server run by this account.
        ca: A file with the certificates to trust instead of the system's. The default is `TENSORHOLD_CA`.
        timeout: For how many seconds a call rides out a server that is down or makes no progress.
        connections: How many packs travel at once.
    """

    def save(
        self,
        state: Any,
        name: str,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        keep: Keep | None = None,
        place: str | None = None,
        durable: bool = True,
        distributed: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        allow_pickle: bool = False,
        timeout: float | None = None,
        progress: bool = False,
        **paddle_options: Any,
    ) -> Version:
        """Store a tensor, or a tree of tensors and plain values, as the next version of a name.

        Returns once the version is durable. Until then no reader sees any of it.

        Args:
            step: Versions with a step stay until a rule or a user deletes them. Of the others, three stay.
            metrics: Numbers to list with the version, such as `{"loss": 2.1}`.
            keep: A rule, which replaces the name's with the commit, and stays for later saves.
            place: "cpu", "cuda:N" or "auto" also keeps the version in the server's memory.
            durable: If false it is in memory only, and is lost when the server stops. The last two such stay.
            distributed: Save as one of the job's ranks, all of which make this call, and get one version.
            rank: With `world_size`, the same without a framework or a launcher to ask.
            allow_pickle: Pickle whatever is not plain data, rather than refuse it.
            progress: Show a bar on standard error, if that is a terminal.
            paddle_options: Those of `paddle.save`. They choose a file's format, so here they change nothing.
        """
        save = self.start_save(
            name,
            step=step,
            metrics=metrics,
            keep=keep,
            place=place,
            durable=durable,
            distributed=distributed,
            rank=rank,
            world_size=world_size,
            timeout=timeout,
            **paddle_options,
        )
        with save.preparing():
            background.wait_before(save)
            source = live_source(state, allow_pickle=allow_pickle, partial=save.is_shared)
        with showing(progress) as bar:
            return save.commit(source, bar)

    def async_save(
        self, state: Any, name: str, *, allow_pickle: bool = False, **options: Any
    ) -> Future[Version]:
        """`save` in the background. It returns once later changes to the state cannot reach the version."""
        save = self.start_save(name, **options)
        return background.submit(
            save, lambda: live_source(state, allow_pickle=allow_pickle, partial=save.is_shared)
        )

    def start_save(
        self,
        name: str,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        keep: Keep | None = None,
        place: str | None = None,
        durable: bool = True,
        distributed: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float | None = None,
        **paddle_options: Any,
    ) -> Save:
        """The first half of `save`, for those who make the `Source` or commit it in a way of their own."""
        name, world = bare_name(name), find_world(distributed, rank, world_size)

        def start(draft: Draft) -> Save:
            service, patience = self._service(timeout), self._patience(timeout)
            return Save(service, self._pool.url, draft, world, patience, self._connections)

        try:
            PaddleSave.of(paddle_options, "save")
            metrics, place = {} if metrics is None else metrics, "" if place is None else str(place)
            draft = Draft(name, step, metrics, keep=keep, place=place, durable=durable)
        except InvalidDataError:
            # It must still take its turn, or this rank's next save would meet the others' present one.
            with start(Draft(name, step)).preparing():
                raise
        return start(draft)

    def load(
        self,
        name: str,
        *,
        version: int | None = None,
        step: int | None = None,
        healthy: bool = False,
        keys: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        framework: str | None = None,
        device: Any = None,
        dtype: Any = None,
        slice: Any = None,
        sequences: Any = None,
        into: Any = None,
        strict: bool = True,
        distributed: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        per_rank: PerRank = None,
        allow_pickle: bool = False,
        timeout: float | None = None,
        progress: bool = False,
        **paddle_options: Any,
    ) -> Any:
        """Give back what was saved: the latest version, or the one with this `version` or `step`.

        Args:
            healthy: Take the newest such version that is intact and has no NaN, and warn of those skipped.
            keys: Load only these keys, subtrees or globs.
            exclude: Leave these out.
            framework: "numpy", "torch", "paddle", "jax" or "cupy". The default is what each came from.
            device: "cpu", "cuda", "cuda:N" or a framework's own device. The default is the framework's.
            dtype: Cast the float tensors to this float dtype.
            slice: Take this part of each tensor, such as `numpy.s_[:4, ::2]`.
            sequences: Take these outermost sequences of each LoD tensor, as `(start, stop)`.
            into: Fill this state in place, and return a `Loaded` rather than a tree.
            strict: If false, skip what does not match `into` rather than refuse the load.
            distributed: Load as one of the job's ranks, all of which make this call, and get one version.
            rank: With `world_size`, the same without a framework or a launcher to ask.
            per_rank: For values that differed among another number of ranks: keys to "first" or "skip".
            allow_pickle: Unpickle what was saved with `allow_pickle`, which can run any code.
            progress: Show a bar on standard error, if that is a terminal.
            paddle_options: Those of `paddle.load`, of which `return_numpy` and `keep_name_table` count here.
        """
        paddle = PaddleLoad.of(paddle_options, "load")
        framework = paddle.framework(framework)
        options = LoadOptions(
            Selection(keys, exclude), framework, dtype, allow_pickle, slice, sequences, device
        )
        service, world, choices = (
            self._service(timeout),
            find_world(distributed, rank, world_size),
            RankChoices(per_rank),
        )

        def read(opened: Opened, settle: Settle | None) -> tuple[Opened, Any]:
            with contextlib.closing(self._source(service, opened)) as source:
                if world:
                    options.foreign_keys = foreign_keys(source.manifest, world)
                    source.tree = tree_of_rank(
                        source.manifest,
                        world,
                        choices,
                        options.selection,
                        own_keys=into is None,
                        more_buffers=lambda: Survey(into).walked().model_buffers(),
                    )
                if paddle.keep_name_table and into is None:
                    add_name_table(source)
                return opened, deliver(source, options, into, strict, settle, progress)

        ref = Ref(bare_name(name), version, step, healthy=bool(healthy))
        background.wait_for_own(ref.name)
        opened, outcome = read_version(service, self._pool.url, ref, world, self._patience(timeout), read)
        if opened.skipped:
            warnings.warn(f"loaded {opened.version.label}, since {faults_of(opened.skipped)}", stacklevel=2)
        if into is None:
            return outcome
        return Loaded(
            **msgspec.structs.asdict(opened.version), skipped=outcome, skipped_versions=opened.skipped
        )

    def resume(self, name: str, *, into: Any, **options: Any) -> Loaded | None:
        """`load` into this state, or None if the name has no version yet. All else that is amiss raises."""
        if into is None:
            raise InvalidDataError("resume fills state that exists; use load for fresh state")
        try:
            loaded: Loaded = self.load(name, into=into, **options)
        except NoVersionError:
            return None
        return loaded

    def source_of(self, ref: Ref, timeout: float | None = None) -> StoredSource:
        """The first half of `load`, for those who read the `Source` in a way of their own, and close it."""
        service = self._service(timeout)
        return self._source(service, service.open(ref, True))

    def service(self) -> RemoteService:
        """The server's own calls, with retries, for tools that need more than this class offers."""
        return self._service()

    def _source(self, service: RemoteService, opened: Opened) -> StoredSource:
        near = nearest(service, opened)
        if isinstance(near, SameHostService) and near.is_on_gpu:
            return StoredSource(near, opened, self._connections, remote=True, borrow=near.gpu_memory)
        return StoredSource(near, opened, self._connections, remote=near is service)

    def info(self, name: str, *, version: int | None = None, step: int | None = None) -> Info:
        """Describe a version and its tensors without reading them."""
        opened = self._service().open(Ref(bare_name(name), version, step), False)
        return Info.of(opened.version, opened.manifest())

    def names(self, prefix: str = "") -> list[str]:
        """The names that start with `prefix` and have a version, sorted."""
        pages = [self._service().names(bare_name(prefix), "", MAX_PAGE)]
        while (after := pages[-1].next) is not None:
            pages.append(self._service().names(bare_name(prefix), after, MAX_PAGE))
        return [name for page in pages for name in page.names]

    def versions(self, name: str) -> list[Version]:
        """The versions of a name, oldest first."""
        return all_versions(self._service(), Ref(bare_name(name)).name)

    def delete(
        self, name: str, *, version: int | None = None, step: int | None = None, all: bool = False
    ) -> list[int]:
        """Delete one version, those with a step, or all of a name. Returns their numbers."""
        return self._service().delete(Ref(bare_name(name), version, step), all)
