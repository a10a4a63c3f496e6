"""A stored version as a source. Every block is checked against its writer's checksum."""

import contextlib
import functools
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tensorhold.buffers.cuda.inflow import CudaSink
from tensorhold.buffers.host import HostBuffer
from tensorhold.model.boxes import Box, split
from tensorhold.model.checksums import digest
from tensorhold.model.errors import CorruptError, Error, some_tensors
from tensorhold.model.limits import BLOCK_BYTES, KIB
from tensorhold.model.manifest import PackUse
from tensorhold.model.parallel import run_all
from tensorhold.model.service import Opened, Ranges, Service
from tensorhold.model.source import Source, Want
from tensorhold.model.streams import Chunk, ChunkReader, Reader, fill, scratch
from tensorhold.transfer.crops import read_cropped
from tensorhold.transfer.gpu_to_gpu import Borrow, copy_shared
from tensorhold.transfer.plan import ReadPlan, blocks_in_order, plan_reads

_BRIDGE_BYTES = 512
"""A gap up to this size, such as a header, is read and dropped rather than start a new range."""
_DIRECT_BYTES = 64 * KIB
"""From this size on a block is received in place. Smaller ones come together, and are copied."""
_WINDOW_BYTES = 16 * BLOCK_BYTES


class _BlockStream:
    """Some blocks of a pack as one read: the ranges to ask for, and where each block then arrives."""

    def __init__(self, pack: PackUse, blocks: Sequence[int]) -> None:
        chosen = np.asarray(blocks)
        starts, stops = (column[chosen] for column in pack.index.layout.blocks)
        gaps = starts - np.concatenate([[-1 - _BRIDGE_BYTES], stops[:-1]])
        breaks = (gaps < 0) | (gaps > _BRIDGE_BYTES)
        ends = (np.where(breaks, 0, gaps) + stops - starts).cumsum()
        self.ranges: Ranges = list(
            zip(starts[breaks].tolist(), stops[np.roll(breaks, -1)].tolist(), strict=True)
        )
        self.starts: list[int] = (ends - (stops - starts)).tolist()
        self.stops: list[int] = ends.tolist()
        self.digests = pack.index.block_digests(chosen)


def _take(reader: Reader, expected: bytes, block: memoryview) -> bool:
    fill(reader, block)
    return digest(block) == expected


class StoredSource(Source):
    def __init__(
        self,
        service: Service,
        opened: Opened,
        workers: int = 1,
        *,
        remote: bool = False,
        borrow: Borrow | None = None,
    ) -> None:
        """A `remote` service is asked to cut out the boxes whose blocks would be mostly waste."""
        self.manifest = opened.manifest()
        super().__init__(self.manifest.tree, self.manifest.tensors, self.manifest.tensor_names)
        self.version, self.skipped = opened.version, opened.skipped
        self._service = service
        self._packs_at_hand = opened.packs
        self._workers = workers
        self._remote = remote and not opened.packs
        self._lease = opened.lease
        self._borrow = borrow

    def close(self) -> None:
        """Let go of a placed version's memory, which would otherwise wait for the read grace."""
        if self._lease:
            with contextlib.suppress(Error):
                self._service.close(self._lease)

    def read(self, wants: Iterable[Want]) -> None:
        wants = list(wants)
        plans = plan_reads(self.manifest, wants)
        if self._remote and (waste := sum((plan.waste for plan in plans), Counter[int]())):
            narrow = {
                id(want)
                for want in wants
                if waste[id(want.into)] > BLOCK_BYTES + self.tensors[want.tensor].size_of(want.box) // 12
            }
            read_cropped(
                self._service,
                self.version.id,
                self.tensors,
                [it for it in wants if id(it) in narrow],
                self._workers,
            )
            plans = (
                plan_reads(self.manifest, [it for it in wants if id(it) not in narrow]) if narrow else plans
            )
        run_all(self._deliver, plans, self._workers)

    def chunks(self, tensor: int, box: Box | None = None) -> Iterator[Chunk]:
        spec = self.tensors[tensor]
        in_order = None if box else blocks_in_order(self.manifest, tensor)
        staging = scratch(min(spec.nbytes, _WINDOW_BYTES if in_order is None else BLOCK_BYTES))
        if in_order is None:
            for window in split(box or Box.whole(spec.shape), _WINDOW_BYTES // spec.width):
                chunk = staging[: window.size * spec.width]
                self.read([Want(tensor, window, HostBuffer(chunk))])
                yield chunk
            return
        for pack, blocks in in_order:
            stream = _BlockStream(pack, blocks)
            with self._open(pack, blocks, stream.ranges) as reader:
                for block, start, stop, expected in zip(
                    blocks, stream.starts, stream.stops, stream.digests, strict=True
                ):
                    chunk = staging[: stop - start]
                    fill(reader, chunk)
                    yield chunk if digest(chunk) == expected else self._read_again(pack, block)

    def _deliver(self, plan: ReadPlan) -> None:
        if self._borrow and not (plan := copy_shared(plan, self._borrow)).blocks:
            return
        stream = _BlockStream(plan.pack, plan.blocks)
        starts, stops, digests = stream.starts, stream.stops, stream.digests
        sinks, offsets = plan.sinks, plan.offsets
        staging = scratch(min(stops[-1], BLOCK_BYTES + _BRIDGE_BYTES))
        failed: list[int] = []
        first = position = 0
        with self._open(plan.pack, plan.blocks, stream.ranges) as reader:
            while first < len(sinks):
                size, sink, offset = stops[first] - starts[first], sinks[first], offsets[first]
                if size >= _DIRECT_BYTES and ((view := sink.view) is not None or isinstance(sink, CudaSink)):
                    last, take = first + 1, functools.partial(_take, reader, digests[first])
                    fill(reader, staging[: starts[first] - position])
                    if isinstance(sink, CudaSink):
                        is_good = sink.receive(offset, size, take)
                    else:
                        is_good = view is not None and take(view[offset : offset + size])
                    if not is_good:
                        failed.append(first)
                else:
                    last = bisect_right(stops, position + len(staging), first)
                    fill(reader, staging[: stops[last - 1] - position])
                    for at in range(first, last):
                        block = staging[starts[at] - position : stops[at] - position]
                        if digest(block) == digests[at]:
                            sinks[at].copy_in(offsets[at], block)
                        else:
                            failed.append(at)
                first, position = last, stops[last - 1]
        for at in failed:
            sinks[at].copy_in(offsets[at], self._read_again(plan.pack, plan.blocks[at]))

    def _read_again(self, pack: PackUse, block: int) -> memoryview:
        """Give a block a second chance: it may have been garbled on the way rather than on the disk."""
        stream = _BlockStream(pack, [block])
        data = scratch(stream.stops[0])
        with self._service.read(self.version.id, pack.index.id, stream.ranges) as reader:
            fill(reader, data)
        if digest(data) != stream.digests[0]:
            raise self._damage(pack, [block], "its bytes do not match their checksum")
        return data

    @contextlib.contextmanager
    def _open(self, pack: PackUse, blocks: Sequence[int], ranges: Ranges) -> Iterator[Reader]:
        if len(at_hand := self._packs_at_hand.get(pack.index.id, b"")) == pack.index.layout.size:
            yield ChunkReader(memoryview(at_hand)[start:stop] for start, stop in ranges)
            return
        with contextlib.ExitStack() as stack:
            try:
                reader = stack.enter_context(self._service.read(self.version.id, pack.index.id, ranges))
            except CorruptError as error:
                raise self._damage(pack, blocks, str(error)) from None
            yield reader

    def _damage(self, pack: PackUse, blocks: Sequence[int], why: str) -> CorruptError:
        with contextlib.suppress(Error):
            self._service.report_damage(self.version.id, pack.index.id)
        records = np.searchsorted(pack.index.layout.first_blocks, blocks, side="right") - 1
        keys = self.manifest.keys_in(pack, records)
        return CorruptError(f"{some_tensors(keys)} in {self.version.label} is damaged: {why}")
