"""Queries on open uploads."""

from collections.abc import Sequence

import msgspec
from sqlalchemy import Connection, bindparam, select

from tensorhold.model.errors import ConflictError
from tensorhold.model.service import Upload
from tensorhold.model.versions import Draft, fresh_id
from tensorhold_server.catalog.schema import uploads

_ADD = uploads.insert()
_DRAFT = select(uploads.c.draft).where(uploads.c.id == bindparam("id"))
_REMOVE = uploads.delete().where(uploads.c.id == bindparam("id"))


def add(db: Connection, draft: Draft, expires: float) -> Upload:
    upload = Upload(fresh_id(), draft.id)
    db.execute(_ADD, {"id": upload.id, "draft": msgspec.msgpack.encode(draft), "expires": expires})
    return upload


def draft_of(db: Connection, upload: Upload) -> Draft:
    encoded = db.scalar(_DRAFT, {"id": upload.id})
    draft = encoded and msgspec.msgpack.decode(encoded, type=Draft)
    if not draft or draft.id != upload.version_id:
        raise ConflictError("the upload is no longer open: it expired or was given up, so save again")
    return draft


def name_of(db: Connection, upload_id: str) -> str | None:
    encoded = db.scalar(_DRAFT, {"id": upload_id})
    return msgspec.msgpack.decode(encoded, type=Draft).name if encoded else None


def drafts(db: Connection) -> dict[str, Draft]:
    rows = db.execute(select(uploads.c.id, uploads.c.draft))
    return {upload_id: msgspec.msgpack.decode(encoded, type=Draft) for upload_id, encoded in rows}


def remove(db: Connection, upload_id: str) -> bool:
    return bool(db.execute(_REMOVE, {"id": upload_id}).rowcount)


def due(db: Connection, now: float, limit: int) -> Sequence[str]:
    return db.scalars(select(uploads.c.id).where(uploads.c.expires < now).limit(limit)).all()


def extend(db: Connection, until: float, upload_id: str | None = None) -> None:
    """Give one upload, or all, more time."""
    update = uploads.update().values(expires=until)
    db.execute(update if upload_id is None else update.where(uploads.c.id == upload_id))


def is_open(db: Connection, upload_id: str) -> bool:
    return db.scalar(_DRAFT, {"id": upload_id}) is not None
