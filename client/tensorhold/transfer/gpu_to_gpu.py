"""Blocks that go from the server's GPU to the caller's by CUDA IPC. They were checked when placed."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager

from tensorhold.buffers.cuda.buffer import Gpu
from tensorhold.buffers.cuda.inflow import CudaSink
from tensorhold.buffers.cuda.lanes import Copy
from tensorhold.buffers.cuda.runtime import CudaError
from tensorhold.model.places import Shared
from tensorhold.transfer.plan import ReadPlan

Borrow = Callable[[str], AbstractContextManager[Shared]]
"""A pack's memory, by its id. It raises OSError if that cannot be had, or did not last."""


def copy_shared(plan: ReadPlan, borrow: Borrow) -> ReadPlan:
    """Returns what is still to be read: the blocks for other sinks, or all if anything went wrong."""
    layout, rest = plan.pack.index.layout, ReadPlan(plan.pack)
    starts, stops = (column[plan.blocks].tolist() for column in layout.blocks)
    copies: defaultdict[Gpu, list[Copy]] = defaultdict(list)
    previous = None
    for block, sink, offset, start, stop in zip(
        plan.blocks, plan.sinks, plan.offsets, starts, stops, strict=True
    ):
        if not isinstance(sink, CudaSink):
            rest.add(block, [0], sink, offset)
            continue
        own, copy = copies[sink.buffer.gpu], (sink.buffer.address + offset, start, stop - start)
        # Tensors that merely lie side by side may be different allocations, which no copy may span.
        if previous == (id(sink), offset, start):
            target, source, size = own.pop()
            copy = (target, source, size + stop - start)
        own.append(copy)
        previous = (id(sink), offset + stop - start, stop)
    if not copies:
        return plan
    try:
        with borrow(plan.pack.index.id) as shared:
            if shared.size != layout.size:
                return plan
            for gpu, own in copies.items():
                gpu.copy_shared(shared.handle, own)
    except (OSError, CudaError):  # such as another container, or cards that cannot reach each other
        return plan
    return rest
