"""The client of one server."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec

from tensorhold.formats.paddle_options import PaddleLoad, PaddleSave, add_name_table
from tensorhold.frameworks.live import live_source
from tensorhold.model.errors import DeadlineError, InvalidDataError
from tensorhold.model.keys import Selection
from tensorhold.model.limits import MAX_PAGE
from tensorhold.model.service import Service
from tensorhold.model.versions import Draft, Info, Ref, Version
from tensorhold.transfer.download import StoredSource
from tensorhold.transfer.loading import deliver
from tensorhold.transfer.restore import LoadOptions
from tensorhold.transfer.upload import upload
from tensorhold.transports.connections import Pool
from tensorhold.transports.http import HttpService
from tensorhold.transports.retry import RetryingService

SCHEME = "th://"
DEFAULT_URL = "http://127.0.0.1:7470"
DEFAULT_TIMEOUT = 120.0
_FIRST_CONTACT_SECONDS = 2.0
"""A server that was never reached is more likely absent than restarting, so the default gives up early."""


class Loaded(Version, frozen=True):
    """The version that `load(into=...)` read."""

    skipped: dict[str, str]
    """With `strict=False`, each key that was left alone, and why."""


def _bare(name: str) -> str:
    return name.removeprefix(SCHEME) if isinstance(name, str) else name


def _checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 1e6):
        raise InvalidDataError(f"timeout is a number of seconds above 0 and up to a million, not {timeout!r}")
    return timeout


class Client:
    """Saves to and loads from one server. Threads may share it, and a forked child may use it.

    Args:
        url: The server. The default is `TENSORHOLD_URL`, or else the local one.
        token: The default is `TENSORHOLD_TOKEN`, or else the token of a server run by this account.
        timeout: For how many seconds a call rides out a server that is down or makes no progress.
        connections: How many packs travel at once.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float | None = None,
        connections: int | None = None,
    ) -> None:
        url = url or os.environ.get("TENSORHOLD_URL") or DEFAULT_URL
        token = token or os.environ.get("TENSORHOLD_TOKEN", "")
        self._pool = Pool(url.strip(), token.strip() or None)
        self._timeout = _checked_timeout(timeout)
        self._connections = connections or min(max(os.cpu_count() or 4, 4), 8)

    def save(
        self,
        state: Any,
        name: str,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
        timeout: float | None = None,
        **paddle_options: Any,
    ) -> Version:
        """Store a tensor, or a tree of tensors and plain values, as the next version of a name.

        Returns once the version is durable. Until then no reader sees any of it.

        Args:
            step: Versions with a step stay until they are deleted. Of those without, the last three stay.
            metrics: Numbers to list with the version, such as `{"loss": 2.1}`.
            allow_pickle: Pickle whatever is not plain data, rather than refuse it.
            paddle_options: Those of `paddle.save`. They choose a file's format, so here they change nothing.
        """
        PaddleSave.of(paddle_options, "save")
        draft = Draft(_bare(name), step, {} if metrics is None else metrics)
        source = live_source(state, allow_pickle=allow_pickle)
        return upload(source, self._service(timeout), draft, self._connections)

    def load(
        self,
        name: str,
        *,
        version: int | None = None,
        step: int | None = None,
        keys: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        framework: str | None = None,
        dtype: Any = None,
        slice: Any = None,
        sequences: Any = None,
        into: Any = None,
        strict: bool = True,
        allow_pickle: bool = False,
        timeout: float | None = None,
        **paddle_options: Any,
    ) -> Any:
        """Give back what was saved: the latest version, or the one with this `version` or `step`.

        Args:
            keys: Load only these keys, subtrees or globs.
            exclude: Leave these out.
            framework: "numpy", "torch" or "paddle". The default is the one that each tensor came from.
            dtype: Cast the float tensors to this float dtype.
            slice: Take this part of each tensor, such as `numpy.s_[:4, ::2]`.
            sequences: Take these outermost sequences of each LoD tensor, as `(start, stop)`.
            into: Fill this state in place, and return a `Loaded` rather than a tree.
            strict: If false, skip what does not match `into` rather than refuse the load.
            allow_pickle: Unpickle what was saved with `allow_pickle`, which can run any code.
            paddle_options: Those of `paddle.load`, of which `return_numpy` and `keep_name_table` count here.
        """
        paddle = PaddleLoad.of(paddle_options, "load")
        framework = paddle.framework(framework)
        options = LoadOptions(Selection(keys, exclude), framework, dtype, allow_pickle, slice, sequences)
        service = self._service(timeout)
        source = StoredSource(service, service.open(Ref(_bare(name), version, step), True), self._connections)
        if paddle.keep_name_table and into is None:
            add_name_table(source)
        outcome = deliver(source, options, into, strict)
        return outcome if into is None else Loaded(**msgspec.structs.asdict(source.version), skipped=outcome)

    def info(self, name: str, *, version: int | None = None, step: int | None = None) -> Info:
        """Describe a version and its tensors without reading them."""
        opened = self._service().open(Ref(_bare(name), version, step), False)
        return Info.of(opened.version, opened.manifest())

    def names(self, prefix: str = "") -> list[str]:
        """The names that start with `prefix` and have a version, sorted."""
        pages = [self._service().names(_bare(prefix), "", MAX_PAGE)]
        while (after := pages[-1].next) is not None:
            pages.append(self._service().names(_bare(prefix), after, MAX_PAGE))
        return [name for page in pages for name in page.names]

    def versions(self, name: str) -> list[Version]:
        """The versions of a name, oldest first."""
        bare = Ref(_bare(name)).name
        pages = [self._service().versions(bare, 0, MAX_PAGE)]
        while (after := pages[-1].next) is not None:
            pages.append(self._service().versions(bare, after, MAX_PAGE))
        return [version for page in pages for version in page.versions]

    def delete(
        self, name: str, *, version: int | None = None, step: int | None = None, all: bool = False
    ) -> list[int]:
        """Delete one version, those with a step, or all of a name. Returns their numbers."""
        return self._service().delete(Ref(_bare(name), version, step), all)

    def close(self) -> None:
        """Close the idle connections. The client can still be used."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._pool.url!r})"

    def _service(self, timeout: float | None = None) -> Service:
        chosen = _checked_timeout(timeout) or self._timeout
        total = chosen or DEFAULT_TIMEOUT
        # Half, so that a connection that died silently leaves time to try another.
        stall = total / 2

        def patience(failure: Exception) -> float:
            if chosen is None and not self._pool.has_connected:
                return _FIRST_CONTACT_SECONDS
            return total - stall if isinstance(failure, DeadlineError) else total

        return RetryingService(HttpService(self._pool, stall), patience)
