"""Bring tensors from their devices to the host, each byte once."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorhold.buffers.cuda.buffer import Gpu
from tensorhold.buffers.cuda.lanes import Copy
from tensorhold.buffers.host import HostBuffer
from tensorhold.buffers.pages import PagePool, Pages
from tensorhold.buffers.source import BufferSource
from tensorhold.model.boxes import Box
from tensorhold.model.limits import PACK_BYTES
from tensorhold.model.parallel import run_all
from tensorhold.model.source import Source
from tensorhold.transfer.packs import Piece

Window = tuple[int, Box | None, int]
"""A box of a tensor, and the offset that its bytes go to."""

PACKS_AT_ONCE = 2
"""One crosses the bus while another is sent."""
_THREADS = 4

_packs = PagePool()


def gather(source: Source, windows: Sequence[Window], pages: Pages) -> None:
    """Copy boxes into `pages`. What is contiguous on a GPU goes straight there, with one wait for all."""
    direct: defaultdict[Gpu, list[Copy]] = defaultdict(list)
    others = []
    for tensor, box, offset in windows:
        if isinstance(source, BufferSource) and (found := source.on_gpu(tensor, box)):
            direct[found[0]].append((pages.address + offset, found[1], source.tensors[tensor].size_of(box)))
        else:
            others.append((tensor, box, offset))

    def copy(window: Window) -> None:
        tensor, box, offset = window
        for chunk in source.chunks(tensor, box):
            start, offset = offset, offset + len(chunk)
            HostBuffer(memoryview(chunk)).copy_out(0, pages.view[start:offset])  # which lets others run

    with contextlib.ExitStack() as stack:
        for gpu, copies in direct.items():
            pages.pin(gpu.runtime)
            stack.enter_context(gpu.one()).start(copies)
        run_all(copy, others, _THREADS)


@contextlib.contextmanager
def staged(source: Source, pieces: list[Piece]) -> Iterator[None]:
    """Within the block, these pieces of one pack have views of their bytes."""
    pages, windows, offset = _packs.take(PACK_BYTES), [], 0
    for piece in pieces:
        windows.append((piece.tensor, piece.box, offset))
        piece.view = pages.view[offset : offset + piece.size]
        offset += piece.size
    try:
        gather(source, windows, pages)
        yield
    finally:
        for piece in pieces:
            piece.view = None
        _packs.give_back(pages)
