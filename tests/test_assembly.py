"""The server's merge of many ranks' pieces."""

import tracemalloc

import msgspec
import numpy as np
import pytest

from tensorhold.model.boxes import Box
from tensorhold.model.checksums import digest, seal
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.held import pieces_in
from tensorhold.model.manifest import Layout, Manifest, PackIndex, to_column
from tensorhold.model.meetings import HeldPiece, Holding
from tensorhold.model.service import NEW, Reuse
from tensorhold.model.tensors import TensorSpec
from tensorhold_server.store.assembly import Plan, assemble, gather, share_out


def checksum(rank, tensor):
    return digest(f"{rank} {tensor}".encode())


def holding(rank, size, count):
    model = ["dict", [f"layers.{at}.attention.weight" for at in range(count)], list(range(count)), None]
    tree = ["dict", ["model", "cursor"], [model, ["int", rank]], None]
    specs = [TensorSpec("float32", (4 * size, 1024)) for _ in range(count)]
    pieces = [HeldPiece(at, Box((4 * rank, 0), (4, 1024)), checksum(rank, at)) for at in range(count)]
    return seal(Holding(Manifest.without_packs(tree, specs, {}), pieces, list(range(count))))


def pack(rank, tensors):
    sizes = np.full(len(tensors), 4 * 4096)
    layout = Layout(int(sizes.sum()), to_column(sizes.cumsum() - sizes), to_column(sizes))
    return PackIndex(str(rank), layout, b"".join(checksum(rank, at) for at in tensors))


def hand_out(size, count):
    merged, held = gather(holding(rank, size, count) for rank in range(size))
    offered = len({piece.digests for piece in pieces_in(merged.pieces)})
    reuse = Reuse([], to_column(np.full(offered, NEW)), to_column(np.zeros(offered)))
    assert [share == [list(range(count)), []] for share in share_out(held, merged, reuse)] == [True] * size
    return msgspec.msgpack.encode(Plan(merged, []))


def save(size, count):
    plan = msgspec.msgpack.decode(hand_out(size, count), type=Plan)
    manifest = assemble(plan, (pack(rank, range(count)) for rank in range(size)))
    del plan
    manifest.check()
    return manifest


def test_a_piece_takes_little_memory():
    size, count = 128, 100
    save(2, 2)  # whatever is imported at first use
    tracemalloc.start()
    try:
        manifest = save(size, count)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert manifest.partial_boxes(manifest.packs[5])[7] == Box((20, 0), (4, 1024))
    assert peak < 200 * size * count


@pytest.mark.parametrize("packs", [[], [pack(0, [0, 1]), pack(1, [0])]])
def test_a_piece_that_nobody_sent_is_named(packs):
    with pytest.raises(InvalidDataError, match=r"no rank sent all of .*'model/layers.1.attention.weight'"):
        assemble(msgspec.msgpack.decode(hand_out(2, 2), type=Plan), packs)
