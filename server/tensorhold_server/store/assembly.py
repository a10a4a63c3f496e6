"""From what the ranks hold to who sends what, and from their packs to one manifest.

There may be a million pieces, so they are columns here, in which a checksum of its checksums stands for each.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np

from tensorhold.model.checksums import Identities, Integers, identities_of, unseal
from tensorhold.model.errors import InvalidDataError, some
from tensorhold.model.held import Holdings, pieces_in
from tensorhold.model.manifest import Manifest, PackIndex, PackUse, from_column, to_column
from tensorhold.model.meetings import Holding
from tensorhold.model.merge import Merged, merge
from tensorhold.model.service import NEW, SCATTERED, Reuse


class Plan(msgspec.Struct):
    merged: Merged
    reused: list[PackIndex]


def _checked_holding(sealed: bytes) -> Holding:
    holding = unseal(sealed, Holding, "a rank's description", InvalidDataError)
    holding.manifest.check_tree()
    tensors = holding.manifest.tensors
    for piece in holding.pieces:
        known = 0 <= piece.tensor < len(tensors)
        if not (known and (piece.box is None or piece.box.lies_in(tensors[piece.tensor].shape))):
            raise InvalidDataError("a rank's piece lies outside its tensors")
    return holding


def gather(sealed_holdings: Iterable[bytes]) -> tuple[Merged, list[Identities]]:
    """The merged version, and each rank's pieces."""
    holdings, held = Holdings(), []
    for holding in map(_checked_holding, sealed_holdings):
        holdings.add(holding)
        held.append(identities_of(piece.digests for piece in holding.pieces))
    return merge(holdings), held


def share_out(held: Sequence[Identities], merged: Merged, reuse: Reuse) -> Iterator[list[list[int]]]:
    """For each rank, its new and its unchanged pieces to send. Equal bytes go once, from the least busy."""
    homes, tensors = from_column(reuse.pack_column), merged.manifest.tensors
    sizes = np.fromiter((tensors[it.tensor].size_of(it.box) for it in pieces_in(merged.pieces)), np.int64)
    identities = identities_of(piece.digests for piece in pieces_in(merged.pieces))
    wanted = np.sort(np.unique(identities, return_index=True)[1])
    wanted = wanted[np.isin(homes[wanted], (NEW, SCATTERED))]
    identities = identities[wanted]

    copies = np.concatenate(held)
    order = copies.argsort(kind="stable")
    copies.sort()
    starts, stops = copies.searchsorted(identities), copies.searchsorted(identities, "right")
    del copies, identities
    ranks = np.repeat(np.arange(len(held), dtype=np.int32), list(map(len, held)))[order]
    # Where there is no choice comes first. The rest keep their order, so that packs stay alike between saves.
    has_choice = ranks[starts] != ranks[stops - 1]
    loads = np.bincount(ranks[starts[~has_choice]], sizes[wanted[~has_choice]], len(held))
    for at in np.flatnonzero(has_choice):
        starts[at] += loads[ranks[starts[at] : stops[at]]].argmin()
        loads[ranks[starts[at]]] += sizes[wanted[at]]
    reasons = np.zeros(len(order), np.int8)
    reasons[order[starts]] = homes[wanted]
    for share in np.split(reasons, np.cumsum(list(map(len, held)))[:-1]):
        yield [np.flatnonzero(share == why).tolist() for why in (NEW, SCATTERED)]


def _places(indexes: Sequence[PackIndex], merged: Merged) -> tuple[Integers, Integers]:
    """The pack and the record of each piece."""
    for index in indexes:
        index.layout.check()
    stored = identities_of(digests for index in indexes for digests in index.record_digests())
    wanted = identities_of(piece.digests for piece in pieces_in(merged.pieces))
    order = stored.argsort(kind="stable")
    stored.sort()
    found = stored.searchsorted(wanted, "right") - 1
    is_sent = stored[found] == wanted if len(stored) else np.zeros(len(wanted), bool)
    if not is_sent.all():
        lacking = (it.tensor for it, sent in zip(pieces_in(merged.pieces), is_sent, strict=True) if not sent)
        raise InvalidDataError(f"no rank sent all of {some(merged.manifest.keys_of(lacking))}")
    firsts, found = np.cumsum([0, *(len(index.layout.sizes) for index in indexes)]), order[found]
    homes = firsts.searchsorted(found, "right") - 1
    return homes, found - firsts[homes]


def assemble(plan: Plan, delivered: Iterable[PackIndex]) -> Manifest:
    indexes = [*plan.reused, *delivered]
    columns = [(array("q"), array("q"), array("q")) for _ in indexes]
    for piece, home, record in zip(
        pieces_in(plan.merged.pieces), *_places(indexes, plan.merged), strict=True
    ):
        records, tensors, boxes = columns[home]
        records.append(record)
        tensors.append(piece.tensor)
        boxes.extend(piece.numbers)
    packs = []
    for index in reversed(indexes):
        records, tensors, boxes = columns.pop()
        if records:
            packs.append(PackUse(index, to_column(records), to_column(tensors), to_column(boxes)))
    return plan.merged.manifest.with_packs(reversed(packs))
