"""Store a source as a new version."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator

import msgspec

from tensorhold.model.checksums import seal
from tensorhold.model.errors import Error
from tensorhold.model.limits import MAX_VERSION_BYTES, SMALL_BYTES, TRIES_IF_GARBLED, check_limit
from tensorhold.model.manifest import Manifest, PackIndex, PackUse, from_column
from tensorhold.model.parallel import run_all
from tensorhold.model.service import NEW, SCATTERED, Service, Upload, changed_while_sent
from tensorhold.model.source import Source
from tensorhold.model.streams import Chunk
from tensorhold.model.versions import Draft, Version
from tensorhold.transfer.packs import PackPlan, Piece, cut, hash_piece, plan_packs
from tensorhold.transfer.staging import PACKS_AT_ONCE, staged


def upload(source: Source, service: Service, draft: Draft, workers: int) -> Version:
    """Returns once the version is durable.

    A repeatable source is hashed in full before any of it is sent. If every block then arrives with the
    same checksum, the version is the state of one moment, whatever other threads were doing. Tensors on
    devices are read only once, a pack at a time, so a change to them meanwhile goes unnoticed.
    """
    manifest = manifest_of(source)
    if source.repeatable:
        pieces, on_device = cut(source), []
        if manifest.nbytes <= SMALL_BYTES and len(plans := plan_packs(source, pieces)) <= 1:
            with staged(source, pieces) if source.on_device else contextlib.nullcontext():
                hash_pieces(source, plans, workers)
                pack = b"".join(bytes(chunk) for plan in plans for chunk in plan)
            sealed = seal(manifest.with_packs(_use(plan, "", _digests(plan)) for plan in plans))
            return service.put_small(draft, sealed, pack)
        if source.on_device:
            on_device = [piece for piece in pieces if piece.tensor in source.on_device]
            pieces = [piece for piece in pieces if piece.tensor not in source.on_device]
        plans = plan_packs(source, pieces)
        hash_pieces(source, plans, workers)
    attempt = Attempt(
        source, manifest, service, service.begin(draft.sized(manifest.nbytes, len(source.tensors)))
    )
    try:
        if source.repeatable:
            packs = attempt.send(pieces, plans, workers) + attempt.send_from_devices(on_device, workers)
            packs = attempt.kept() + packs
        else:
            packs = attempt.send_stream()
            manifest = manifest_of(source)
        return service.finish(attempt.upload, seal(manifest.with_packs(packs)))
    except BaseException:
        with contextlib.suppress(Error):  # the upload expires anyway
            service.abort(attempt.upload)
        raise


def manifest_of(source: Source) -> Manifest:
    manifest = Manifest.without_packs(source.tree, source.tensors, source.names)
    return (
        msgspec.structs.replace(manifest, model_buffers=source.model_buffers)
        if source.model_buffers
        else manifest
    )


def hash_pieces(source: Source, plans: list[PackPlan], workers: int) -> None:
    def hash_pack(plan: PackPlan) -> None:
        for piece in plan.pieces:
            piece.digests = hash_piece(source, piece)

    run_all(hash_pack, plans, workers)


def _digests(plan: PackPlan) -> bytes:
    return b"".join([piece.digests for piece in plan.pieces])


def _use(plan: PackPlan, pack_id: str, digests: bytes) -> PackUse:
    return PackUse.of(PackIndex(pack_id, plan.layout, digests), plan.pieces, range(len(plan.pieces)))


class Attempt:
    def __init__(self, source: Source, manifest: Manifest, service: Service, upload: Upload) -> None:
        self._source = source
        self._manifest = manifest
        self._service = service
        self.upload = upload
        self._kept: dict[str, tuple[PackIndex, list[tuple[Piece, int]]]] = {}

    def send(self, pieces: list[Piece], plans: list[PackPlan], workers: int) -> list[PackUse]:
        """Send the pieces that the store lacks. `plans` is how to send them if it lacks them all."""
        if not pieces:
            return []
        reuse = self._service.offer(self.upload, [piece.digests for piece in pieces])
        homes, records = from_column(reuse.pack_column), from_column(reuse.record_column)
        if (homes != NEW).any():
            by_home = defaultdict(list)
            for position, home in enumerate(homes.tolist()):
                by_home[home].append(position)
            chosen = {home: [pieces[position] for position in found] for home, found in by_home.items()}
            for home, index in enumerate(reuse.packs):
                found = zip(chosen[home], records[by_home[home]].tolist(), strict=True)
                self._kept.setdefault(index.id, (index, []))[1].extend(list(found))
            # Unchanged pieces get packs of their own, which the next save can then reuse whole.
            plans = [
                plan for why in (NEW, SCATTERED) for plan in plan_packs(self._source, chosen.get(why, []))
            ]
        return self.put_all(plans, workers)

    def send_from_devices(self, pieces: list[Piece], workers: int) -> list[PackUse]:
        """Stage, hash, offer and send one pack after another, so that the bus and the socket overlap."""

        def send_staged(plan: PackPlan) -> list[PackUse]:
            with staged(self._source, plan.pieces):
                hash_pieces(self._source, [plan], 1)
                return self.send(plan.pieces, [plan], 1)

        sent = run_all(send_staged, plan_packs(self._source, pieces), min(workers, PACKS_AT_ONCE))
        return [pack for packs in sent for pack in packs]

    def kept(self) -> list[PackUse]:
        """The stored packs that the offers have found, each once."""
        return [
            PackUse.of(index, [piece for piece, _ in found], [record for _, record in found])
            for index, found in self._kept.values()
        ]

    def put_all(self, plans: list[PackPlan], workers: int) -> list[PackUse]:
        return run_all(self._put_checked, plans, workers)

    def _put_checked(self, plan: PackPlan) -> PackUse:
        expected = _digests(plan)
        for _ in range(TRIES_IF_GARBLED):
            receipt = self._service.put_pack(self.upload, plan.layout, plan)
            if receipt.digests == expected:
                return _use(plan, receipt.pack_id, expected)
            changed = [it.tensor for it in plan.pieces if hash_piece(self._source, it) != it.digests]
            if changed:
                raise changed_while_sent(self._manifest.keys_of(changed))
        use = _use(plan, receipt.pack_id, expected)
        raise changed_while_sent(self._manifest.keys_in(use, use.index.differing_records(receipt.digests)))

    def send_stream(self) -> list[PackUse]:
        source, sent, size, more = self._source, 0, 0, True
        packs: list[PackUse] = []
        while more:
            size += sum(spec.nbytes for spec in source.tensors[sent:])
            check_limit("bytes in a version", size, MAX_VERSION_BYTES)
            packs += self._send_in_turn(plan_packs(source, cut(source, sent)))
            sent = len(source.tensors)
            more = source.advance()
        return packs

    def _send_in_turn(self, plans: list[PackPlan]) -> list[PackUse]:
        """Read one pack at a time, while the one before it is being made durable."""
        turns = [threading.Event() for _ in range(len(plans) + 1)]
        turns[0].set()
        failures: list[BaseException] = []

        def put(position: int) -> PackUse:
            def chunks() -> Iterator[Chunk]:
                yield from plans[position]
                turns[position + 1].set()

            try:
                turns[position].wait()
                if failures:
                    raise failures[0]
                receipt = self._service.put_pack(self.upload, plans[position].layout, chunks())
                return _use(plans[position], receipt.pack_id, receipt.digests)
            except BaseException as failure:
                failures.append(failure)
                raise
            finally:
                turns[position + 1].set()

        return run_all(put, range(len(plans)), workers=2)
