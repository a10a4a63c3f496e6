"""The planner: which stored blocks a set of wanted boxes needs, and where each block goes."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from tensorhold.buffers.sinks import CropSink
from tensorhold.model.boxes import Box, run_start
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.manifest import Manifest, PackUse
from tensorhold.model.source import Sink, Want


class ReadPlan:
    """The blocks to take from one pack. Each goes to an offset in a sink."""

    def __init__(self, pack: PackUse) -> None:
        self.pack = pack
        self.blocks: list[int] = []
        self.sinks: list[Sink] = []
        self.offsets: list[int] = []
        self.waste: Counter[int] = Counter()
        """The bytes that are read only to be dropped, by the identity of the wanted sink."""

    def add(self, first_block: int, offsets: Iterable[int], sink: Sink, shift: int = 0) -> None:
        """Take the blocks at these offsets of a record."""
        for offset in offsets:
            self.blocks.append(first_block + offset // BLOCK_BYTES)
            self.sinks.append(sink)
            self.offsets.append(offset + shift)


def plan_reads(manifest: Manifest, wants: Iterable[Want]) -> list[ReadPlan]:
    # Nearly always each tensor is wanted once and whole, and that case must cost next to nothing.
    whole: dict[int, Sink] = {}
    others: defaultdict[int, list[Want]] = defaultdict(list)
    for want in wants:
        if want.box is None and want.tensor not in whole:
            whole[want.tensor] = want.into
        else:
            others[want.tensor].append(want)
    wanted = np.array([*whole, *others], np.int64)
    plans = []
    for pack in manifest.packs_with(int(wanted.min()), int(wanted.max())) if len(wanted) else ():
        plan, partial = ReadPlan(pack), manifest.partial_boxes(pack)
        chosen = np.flatnonzero(np.isin(pack.tensors, wanted))
        columns = (
            chosen,
            pack.tensors[chosen],
            pack.sizes[chosen],
            pack.index.layout.first_blocks[pack.records[chosen]],
        )
        for piece, tensor, size, first_block in zip(*(column.tolist() for column in columns), strict=True):
            if tensor in others or piece in partial or size > BLOCK_BYTES:
                spec = manifest.tensors[tensor]
                everything = Box.whole(spec.shape)
                given = partial.get(piece, everything)
                for want in others.get(tensor, ()):
                    _add_overlap(plan, first_block, given, want.box or everything, spec.width, want.into)
                if tensor in whole:
                    _add_overlap(plan, first_block, given, everything, spec.width, whole[tensor])
            else:
                plan.blocks.append(first_block)
                plan.sinks.append(whole[tensor])
                plan.offsets.append(0)
        if plan.blocks:
            plans.append(plan)
    return plans


def _add_overlap(plan: ReadPlan, first_block: int, given: Box, wanted: Box, width: int, sink: Sink) -> None:
    shared, size = given.overlap(wanted), given.size * width
    if shared is None:
        return
    offsets = range(0, size, BLOCK_BYTES)
    if shared == given and (start := run_start(given.within(wanted), wanted.shape)) is not None:
        plan.add(first_block, offsets, sink, start * width)
    else:
        crop = CropSink(sink, given, wanted, width)
        needed = [at for at in offsets if crop.needs(at, min(at + BLOCK_BYTES, size))]
        plan.add(first_block, needed, crop)
        plan.waste[id(sink)] += sum(min(BLOCK_BYTES, size - at) for at in needed) - shared.size * width


def blocks_in_order(manifest: Manifest, tensor: int) -> list[tuple[PackUse, range]] | None:
    """A tensor's blocks pack by pack, if they spell it out in row-major order."""
    shape = manifest.tensors[tensor].shape
    found = []
    for pack in manifest.packs_with(tensor, tensor):
        for piece in np.flatnonzero(pack.tensors == tensor).tolist():
            start = run_start(manifest.partial_boxes(pack).get(piece) or Box.whole(shape), shape)
            if start is None:
                return None
            record = pack.records[piece]
            found.append((start, pack, range(*pack.index.layout.first_blocks[record : record + 2])))
    return [(pack, blocks) for _, pack, blocks in sorted(found, key=lambda entry: entry[0])]
