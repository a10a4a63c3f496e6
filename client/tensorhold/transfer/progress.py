"""A progress bar, and the wrappers that count for it. Where no bar is shown, nothing is wrapped."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from tensorhold.model.boxes import Box
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.manifest import Layout, from_column
from tensorhold.model.service import Receipt, Reuse, Service, Upload
from tensorhold.model.source import Sink, Source, Want
from tensorhold.model.streams import Chunk
from tensorhold.model.tree.walk import tensor_indexes

if TYPE_CHECKING:
    from rich.progress import Progress

S = TypeVar("S", bound=Service)
_STEP_BYTES = 4 * BLOCK_BYTES


class Stage:
    """One pass over the bytes. It takes the bar's line from the stage before it."""

    def __init__(self, progress: "Progress", label: str, total: int | None) -> None:
        for earlier in progress.task_ids:
            progress.update(earlier, visible=False)
        self._progress, self._total, self._done = progress, total or 0, 0
        self._task = progress.add_task(label, total=total)
        self._lock = threading.Lock()

    def expect(self, count: int) -> None:
        """At least so many bytes are still to come."""
        self._total = max(self._total, self._done + count)
        self._progress.update(self._task, total=self._total)

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            self._total = max(self._total, self._done)
            self._progress.update(self._task, completed=self._done, total=self._total)

    def counted(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            for start in range(0, len(chunk), _STEP_BYTES):
                yield (part := memoryview(chunk)[start : start + _STEP_BYTES])
                self.advance(len(part))


class Bar:
    """Without a display, each method gives back what it was given."""

    def __init__(self, progress: "Progress | None" = None) -> None:
        self._progress = progress

    def reading(self, source: Source, label: str, *, whole: bool = True) -> Source:
        """Count what is read. Unless the `whole` tree will be, the reads tell the total."""
        if self._progress is None:
            return source
        return _CountedSource(source, Stage(self._progress, label, size_of(source) if whole else None))

    def sending(self, service: S, what: Source | int, label: str = "Sending") -> S:
        """Count what is sent, and what turns out to need no sending, of a source or so many bytes."""
        if self._progress is None:
            return service
        if not any(task.visible and not task.completed for task in self._progress.tasks):
            Stage(self._progress, "Hashing", None)
        total = what if isinstance(what, int) else size_of(what)
        return cast(S, _CountedService(service, self._progress, label, total))


NO_BAR = Bar()


def size_of(source: Source) -> int:
    return sum(source.tensors[tensor].nbytes for tensor in tensor_indexes(source.tree))


@contextlib.contextmanager
def showing(wanted: bool) -> Iterator[Bar]:
    """A bar on standard error if that is a terminal. It leaves nothing behind."""
    if not (wanted and sys.stderr is not None and sys.stderr.isatty()):
        yield NO_BAR
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(compact=True),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        yield Bar(display)


class _CountedSink:
    view = None
    """Bytes that went straight into a view could not be counted."""

    def __init__(self, sink: Sink, stage: Stage) -> None:
        self._sink, self._stage = sink, stage

    def copy_in(self, offset: int, data: memoryview) -> None:
        self._sink.copy_in(offset, data)
        self._stage.advance(data.nbytes)


class _CountedSource(Source):
    def __init__(self, base: Source, stage: Stage) -> None:
        super().__init__(base.tree, base.tensors, base.names)
        self.shards, self.model_buffers = base.shards, base.model_buffers
        self.by_parameter, self.on_device = base.by_parameter, base.on_device
        self._base, self._stage = base, stage

    def chunks(self, tensor: int, box: Box | None = None) -> Iterator[Chunk]:
        return self._stage.counted(self._base.chunks(tensor, box))

    def read(self, wants: Iterable[Want]) -> None:
        counted = [Want(want.tensor, want.box, _CountedSink(want.into, self._stage)) for want in wants]
        self._stage.expect(sum(self.tensors[want.tensor].size_of(want.box) for want in counted))
        self._base.read(counted)


class _CountedPack:
    """A retry iterates it again, and takes back what the failed try had counted."""

    def __init__(self, data: Iterable[Chunk], stage: Stage) -> None:
        self._data, self._stage, self._counted = data, stage, 0

    def __iter__(self) -> Iterator[Chunk]:
        self._stage.advance(-self._counted)
        self._counted = 0
        for chunk in self._stage.counted(self._data):
            yield chunk
            self._counted += len(chunk)


class _CountedService:
    def __init__(self, service: Service, progress: "Progress", label: str, total: int) -> None:
        self._service, self._start = service, functools.partial(Stage, progress, label, total)
        self._started: Stage | None = None
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._service, name)

    def _stage(self) -> Stage:
        with self._lock:
            self._started = self._started or self._start()
            return self._started

    def offer(self, upload: Upload, pieces: list[bytes]) -> Reuse:
        reuse = self._service.offer(upload, pieces)
        homes, records = from_column(reuse.pack_column), from_column(reuse.record_column)
        sizes = [np.sum(it.layout.sizes[records[homes == home]]) for home, it in enumerate(reuse.packs)]
        self._stage().advance(int(sum(sizes)))
        return reuse

    def put_pack(self, upload: Upload, layout: Layout, data: Iterable[Chunk]) -> Receipt:
        return self._service.put_pack(upload, layout, _CountedPack(data, self._stage()))
