"""Index only the versions that have a place, so that finding them never reads all the others."""

from alembic import op
from sqlalchemy import text

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    placed = text("place IS NOT NULL")
    op.drop_index("versions_by_place", "versions")
    op.create_index(
        "versions_by_place",
        "versions",
        ["state", "name", "place"],
        sqlite_where=placed,
        postgresql_where=placed,
    )
