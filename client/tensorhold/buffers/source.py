"""A source whose tensors lie in buffers."""

from collections.abc import Iterable, Iterator, Sequence

from tensorhold.buffers.cuda.buffer import CudaBuffer, Gpu
from tensorhold.buffers.devices import await_producers, on_devices
from tensorhold.buffers.host import HostBuffer
from tensorhold.buffers.sinks import CropSink
from tensorhold.model.boxes import Box, Shape, run_start, runs, split
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.parallel import run_all
from tensorhold.model.source import Readable, Source, Want
from tensorhold.model.streams import Chunk, scratch
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import Node

_STAGING_BYTES = 4 * BLOCK_BYTES
_SHARE_BYTES = 16 * BLOCK_BYTES
"""What one thread copies at a time."""
_THREADS = 4


Parts = list[tuple[Box, Readable]]


class BufferSource(Source):
    """`parts` has the buffers of the tensors that are here in boxes. Those in `buffers` go unused.

    Making it waits for the work that the calling thread has queued for any buffers on devices.
    """

    def __init__(
        self,
        tree: Node,
        tensors: Sequence[TensorSpec],
        buffers: Sequence[Readable],
        names: dict[int, str] | None = None,
        parts: dict[int, Parts] | None = None,
    ) -> None:
        super().__init__(tree, tensors, names)
        self._buffers = buffers
        self._parts = parts or {}
        self.shards = {tensor: [box for box, _ in held] for tensor, held in self._parts.items()}
        whole = on_devices(buffers)
        partial = {tensor: on_devices([it for _, it in held]) for tensor, held in self._parts.items()}
        self.on_device = {*whole, *filter(partial.get, partial)}
        await_producers([*whole.values(), *(it for found in partial.values() for it in found.values())])

    def on_gpu(self, tensor: int, box: Box | None) -> tuple[Gpu, int] | None:
        """The address of a box, if its bytes are one run on a GPU."""
        buffer, start, spec = self._buffers[tensor], 0, self.tensors[tensor]
        if box is not None or tensor in self._parts:
            box = box or Box.whole(spec.shape)
            if not (found := self._holder(tensor, box)):
                return None
            if (first := run_start(box.within(found[0]), found[0].shape)) is None:
                return None
            buffer, start = found[1], first * spec.width
        return (buffer.gpu, buffer.address + start) if isinstance(buffer, CudaBuffer) else None

    def _holder(self, tensor: int, box: Box) -> tuple[Box, Readable] | None:
        if tensor not in self._parts:
            return Box.whole(self.tensors[tensor].shape), self._buffers[tensor]
        return next((part for part in self._parts[tensor] if part[0].overlap(box) == box), None)

    def views(self, first: int = 0) -> Sequence[memoryview | None]:
        views = [buffer.view for buffer in self._buffers[first:]]
        for tensor in self._parts:
            if tensor >= first:
                views[tensor - first] = None
        return views

    def read(self, wants: Iterable[Want]) -> None:
        shares: list[tuple[Readable, int, memoryview]] = []
        for want in wants:
            buffer, view = self._buffers[want.tensor], want.into.view
            if view is None or want.box is not None or want.tensor in self._parts:
                super().read([want])
            elif len(view) > BLOCK_BYTES:
                shares += [
                    (buffer, at, view[at : at + _SHARE_BYTES]) for at in range(0, len(view), _SHARE_BYTES)
                ]
            elif view:
                buffer.copy_out(0, view)
        run_all(lambda share: share[0].copy_out(*share[1:]), shares, _THREADS)

    def chunks(self, tensor: int, box: Box | None = None) -> Iterator[Chunk]:
        spec = self.tensors[tensor]
        box = box or Box.whole(spec.shape)
        if found := self._holder(tensor, box):
            return self._chunks_of(found[1], spec, box.within(found[0]), found[0].shape)
        return self._assembled(tensor, box)

    def _assembled(self, tensor: int, box: Box) -> Iterator[Chunk]:
        spec, staging = self.tensors[tensor], scratch(_STAGING_BYTES)
        for window in split(box, _STAGING_BYTES // spec.width) if box.size else ():
            chunk = HostBuffer(staging[: spec.size_of(window)])
            shared = filter(None, (held.overlap(window) for held in self.boxes(tensor)))
            self.read([Want(tensor, part, CropSink(chunk, part, window, spec.width)) for part in shared])
            yield chunk.view

    def _chunks_of(self, buffer: Readable, spec: TensorSpec, box: Box, shape: Shape) -> Iterator[Chunk]:
        if isinstance(buffer, CudaBuffer):
            starts = ((buffer.address + first * spec.width, length) for first, length in runs(box, shape))
            yield from buffer.gpu.read((start, start + length * spec.width) for start, length in starts)
            return
        view = buffer.view
        staging = scratch(
            0 if view is not None else min(spec.nbytes, _STAGING_BYTES if self.repeatable else BLOCK_BYTES)
        )
        for first, length in runs(box, shape):
            start, stop = first * spec.width, (first + length) * spec.width
            if view is not None:
                yield view[start:stop]
                continue
            for offset in range(start, stop, len(staging)):
                chunk = staging[: stop - offset]
                buffer.copy_out(offset, chunk)
                yield chunk
