"""From what the ranks hold to who sends what, and from their packs to one manifest."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from tensorhold.model.checksums import unseal
from tensorhold.model.errors import InvalidDataError, some
from tensorhold.model.manifest import Manifest, PackIndex, PackUse, from_column
from tensorhold.model.meetings import HeldPiece, Holding
from tensorhold.model.service import NEW, SCATTERED, Reuse


class Plan(msgspec.Struct):
    merged: Holding
    reused: list[PackIndex]


def checked_holding(sealed: bytes) -> Holding:
    holding = unseal(sealed, Holding, "a rank's description", InvalidDataError)
    holding.manifest.check_tree()
    tensors = holding.manifest.tensors
    for piece in holding.pieces:
        known = 0 <= piece.tensor < len(tensors)
        if not (known and (piece.box is None or piece.box.lies_in(tensors[piece.tensor].shape))):
            raise InvalidDataError("a rank's piece lies outside its tensors")
    return holding


def share_out(holdings: Sequence[Holding], merged: Holding, reuse: Reuse) -> list[list[list[int]]]:
    """For each rank, its new and its unchanged pieces to send. Equal bytes go once, from the least busy."""
    wanted = {
        piece.digests: (home, merged.manifest.tensors[piece.tensor].size_of(piece.box))
        for piece, home in zip(merged.pieces, from_column(reuse.pack_column).tolist(), strict=True)
        if home in (NEW, SCATTERED)
    }
    holders: defaultdict[bytes, dict[int, int]] = defaultdict(dict)
    for rank, holding in enumerate(holdings):
        for position, piece in enumerate(holding.pieces):
            if piece.digests in wanted:
                holders[piece.digests].setdefault(rank, position)
    loads = [0] * len(holdings)
    shares: list[dict[int, list[int]]] = [{NEW: [], SCATTERED: []} for _ in holdings]
    # Where there is no choice comes first. The rest keep their order, so that packs stay alike between saves.
    for digests in sorted(wanted, key=lambda digests: len(holders[digests]) > 1):
        rank, (why, size) = min(holders[digests], key=loads.__getitem__), wanted[digests]
        loads[rank] += size
        shares[rank][why].append(holders[digests][rank])
    return [[sorted(group) for group in share.values()] for share in shares]


def assemble(plan: Plan, delivered: Iterable[PackIndex]) -> Manifest:
    indexes, manifest = [*plan.reused, *delivered], plan.merged.manifest
    places: dict[bytes, tuple[int, int]] = {}
    for home, index in enumerate(indexes):
        index.layout.check()
        places.update({digests: (home, record) for record, digests in enumerate(index.record_digests())})
    if lacking := [piece.tensor for piece in plan.merged.pieces if piece.digests not in places]:
        raise InvalidDataError(f"no rank sent all of {some(manifest.keys_of(lacking))}")
    by_home: defaultdict[int, list[HeldPiece]] = defaultdict(list)
    for piece in plan.merged.pieces:
        by_home[places[piece.digests][0]].append(piece)
    return manifest.with_packs(
        PackUse.of(indexes[home], pieces, [places[piece.digests][1] for piece in pieces])
        for home, pieces in sorted(by_home.items())
    )
