"""Saving: from an open upload to a committed version.

A blob is registered, then written, then pointed at. The catalog's transaction is the commit.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
from sqlalchemy import Connection

from tensorhold.model.checksums import seal, unseal
from tensorhold.model.errors import ConflictError, Error, InvalidDataError, some
from tensorhold.model.manifest import Layout, Manifest
from tensorhold.model.places import DISK
from tensorhold.model.service import Receipt, Reuse, Upload, changed_while_sent
from tensorhold.model.streams import Chunk, Reader
from tensorhold.model.versions import Draft, Version, fresh_id
from tensorhold_server import metrics
from tensorhold_server.blobs import MANIFESTS
from tensorhold_server.catalog import clock, events, holdings, rules, uploads, versions
from tensorhold_server.catalog.schema import Health
from tensorhold_server.catalog.versions import Kind, Record
from tensorhold_server.store import arrivals, marks, placer
from tensorhold_server.store.examination import is_free_of_nan
from tensorhold_server.store.parts import Part, log, pack_key
from tensorhold_server.store.retention import displace
from tensorhold_server.store.reuse import find_reusable
from tensorhold_server.store.watching import announce


def _checked(sealed_manifest: bytes) -> Manifest:
    manifest = unseal(sealed_manifest, Manifest, "the manifest", InvalidDataError)
    manifest.check()
    return manifest


def _register(db: Connection, upload: Upload, keys: Sequence[str]) -> None:
    holdings.register(db, keys)
    holdings.hold(db, upload.id, keys)


class Uploads(Part):
    def vet(self, draft: Draft) -> None:
        """Refuse, before a file is sent, what is sure to be refused after."""
        if draft.place != DISK:
            self.parts.memory.inventory.candidates(draft.place)

    def begin(self, draft: Draft) -> Upload:
        with self.parts.catalog.writing() as db:
            upload = self._open(db, draft)
        with self._aborting_on_failure(upload):
            placer.reserve(self.parts, upload.id, draft)
        return upload

    def offer(self, upload: Upload, pieces: list[bytes]) -> Reuse:
        self.parts.require_agreement()
        with self.parts.activity.on(upload.id):
            return find_reusable(self.parts, upload, pieces)

    def put_pack(self, upload: Upload, layout: Layout, data: Iterable[Chunk] | Reader) -> Receipt:
        parts, pack_id = self.parts, fresh_id()
        parts.require_agreement()
        layout.check()
        key = pack_key(pack_id)
        with parts.activity.on(upload.id, key):
            # What goes to memory alone leaves nothing behind in a crash, so it is registered afterwards.
            copy = parts.memory.unfinished.get(upload.id)
            if registers_first := copy is None or copy.durable:
                with parts.catalog.writing(alone=False) as db:
                    durable = uploads.draft_of(db, upload).durable
                    _register(db, upload, [key])
            durable = registers_first and durable
            index = arrivals.take_pack(parts, upload.id, pack_id, layout, data, durable=durable)
            with parts.catalog.writing(alone=False) as db:
                uploads.draft_of(db, upload)
                _register(db, upload, [] if registers_first else [key])
                holdings.mark_stored(db, {key: index.fingerprint}, clock.now())
        return Receipt(pack_id, index.digests)

    def finish(self, upload: Upload, sealed_manifest: bytes) -> Version:
        parts, key = self.parts, f"{MANIFESTS}/{fresh_id()}"
        parts.require_agreement()
        with parts.activity.on(upload.id, key):
            manifest = _checked(sealed_manifest)
            with parts.catalog.writing() as db:
                if not (repeated := versions.by_id(db, upload.version_id)):
                    uploads.draft_of(db, upload)
                    _register(db, upload, [key])
            if not repeated:
                parts.blobs.write_bytes(key, sealed_manifest)
            return self._commit(upload, manifest, key, {key: None})

    def abort(self, upload: Upload) -> None:
        self.parts.require_agreement()
        with self.parts.catalog.writing() as db:
            if uploads.remove(db, upload.id):
                holdings.release(db, upload.id)
        if copy := self.parts.memory.newest_copy(upload.id):
            placer.prune(self.parts, copy.name)
            self.parts.placing_waiting.set()
        self.parts.garbage_waiting.set()

    def put_small(self, draft: Draft, sealed_manifest: bytes, pack: bytes) -> Version:
        parts, manifest = self.parts, _checked(sealed_manifest)
        if len(manifest.packs) != bool(pack):
            raise InvalidDataError("the manifest of a small save lists just the pack that comes with it")
        manifest_key, pack_id = f"{MANIFESTS}/{fresh_id()}", fresh_id()
        fresh: dict[str, bytes | None] = dict.fromkeys([manifest_key, pack_key(pack_id)][: 1 + bool(pack)])
        with parts.catalog.writing() as db:
            upload = self._open(db, draft)
            _register(db, upload, list(fresh))
        with self._aborting_on_failure(upload), parts.activity.on(upload.id, *fresh):
            placer.reserve(parts, upload.id, draft.sized(len(pack), 0))
            for use in manifest.packs:
                layout = use.index.layout
                arrived = arrivals.take_pack(parts, upload.id, pack_id, layout, [pack], durable=draft.durable)
                if records := use.index.differing_records(arrived.digests):
                    raise changed_while_sent(manifest.keys_in(use, records))
                fresh[pack_key(pack_id)] = arrived.fingerprint
                manifest = manifest.with_packs([msgspec.structs.replace(use, index=arrived)])
            parts.blobs.write_bytes(manifest_key, seal(manifest))
            # Known at once to be healthy, it displaces the fourth-last with its commit.
            healthy = draft.step is None and is_free_of_nan(manifest, pack)
            return self._commit(upload, manifest, manifest_key, fresh, healthy=healthy)

    @contextlib.contextmanager
    def _aborting_on_failure(self, upload: Upload) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(Error):  # the upload expires anyway
                self.abort(upload)
            raise

    def _open(self, db: Connection, draft: Draft) -> Upload:
        self.parts.require_agreement()
        if not draft.durable and self.parts.settings.is_cluster:
            raise InvalidDataError(
                "a cluster keeps no version in memory only (durable=False), since any request may reach any "
                "server; save it as durable, with a place if reads should come from memory"
            )
        return uploads.add(db, draft, clock.now() + self.parts.settings.upload_expiry)

    def _commit(
        self,
        upload: Upload,
        manifest: Manifest,
        manifest_key: str,
        fresh: Mapping[str, bytes | None],
        *,
        healthy: bool = False,
    ) -> Version:
        """`fresh` has the blobs that are durable, but not yet known to be, with their fingerprints."""
        parts = self.parts
        displaced: Sequence[str] = ()
        new_rule: Sequence[rules.Rule] = ()
        with parts.catalog.writing() as db:
            now = clock.now()
            if repeated := versions.by_id(db, upload.version_id):
                record = repeated
                self._drop_repeat(db, upload, record)
            else:
                draft = uploads.draft_of(db, upload)
                holdings.mark_stored(db, fresh, now)
                _keep_only_what_is_used(db, upload, manifest, manifest_key)
                if not draft.durable:
                    arrivals.require_whole_in_memory(parts, upload.id, manifest)
                uploads.remove(db, upload.id)
                record = Record(
                    id=draft.id,
                    name=draft.name,
                    number=versions.last_number(db, draft.name) + 1,
                    step=draft.step,
                    metrics=msgspec.msgpack.encode(draft.metrics),
                    created=now,
                    nbytes=manifest.nbytes,
                    tensor_count=len(manifest.tensors),
                    manifest=manifest_key,
                    holder=upload.id,
                    health=Health.HEALTHY if healthy else Health.UNSCANNED,
                    place=None if draft.place == DISK else draft.place,
                    durable=int(draft.durable),
                )
                versions.add(db, record)
                events.add(db, record)
                if draft.keep:
                    new_rule = rules.change(db, draft.name, draft.keep)
                displaced = displace(parts, db, draft.name, Kind.of(record), now)
                placer.take_place(parts, db, record)
        if not repeated:
            _count(record)
        marks.leave(parts, [record], terms=new_rule)
        arrivals.settle_in(parts, record, manifest)
        announce(parts, record.name)
        if not healthy:
            parts.scan_waiting.set()
        for version_id in displaced:
            parts.displaced.put(version_id)
        return parts.version(record)

    def _drop_repeat(self, db: Connection, upload: Upload, record: Record) -> None:
        """The draft has committed already, through this upload or another attempt's."""
        try:
            name = uploads.draft_of(db, upload).name
        except ConflictError:
            return
        if name != record.name:
            raise ConflictError("a version of another name has this id")
        uploads.remove(db, upload.id)
        holdings.release(db, upload.id)


def _count(record: Record) -> None:
    metrics.COMMITS.inc()
    metrics.COMMITTED_BYTES.inc(record.nbytes)
    log.info("committed", name=record.name, version=record.number, step=record.step, bytes=record.nbytes)


def _keep_only_what_is_used(db: Connection, upload: Upload, manifest: Manifest, manifest_key: str) -> None:
    held = holdings.held_by(db, upload.id)
    del held[manifest_key]
    for use in manifest.packs:
        pack = held.pop(pack_key(use.index.id), None)
        if pack is None or pack.fingerprint != use.index.fingerprint:
            why = "is not one of this upload's" if pack is None else "did not arrive as the manifest says"
            raise InvalidDataError(f"the pack with {some(manifest.keys_of(use.tensors.tolist()))} {why}")
    holdings.release(db, upload.id, held)
