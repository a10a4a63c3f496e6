"""Create the tables."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, LargeBinary, SmallInteger, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "names", Column("name", Text, primary_key=True), Column("last_number", BigInteger, nullable=False)
    )
    op.create_table(
        "versions",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("number", BigInteger, nullable=False),
        Column("step", BigInteger),
        Column("metrics", LargeBinary, nullable=False),
        Column("created", Double, nullable=False),
        Column("nbytes", BigInteger, nullable=False),
        Column("tensor_count", BigInteger, nullable=False),
        Column("manifest", Text, nullable=False),
        Column("holder", Text, nullable=False),
        Column("state", SmallInteger, nullable=False),
        Column("expires", Double),
    )
    op.create_index("versions_by_number", "versions", ["name", "state", "number"])
    op.create_index("versions_by_step", "versions", ["name", "state", "step", "number"])
    op.create_index("versions_by_expiry", "versions", ["state", "expires"])
    op.create_table(
        "uploads",
        Column("id", Text, primary_key=True),
        Column("draft", LargeBinary, nullable=False),
        Column("expires", Double, nullable=False),
    )
    op.create_table(
        "blobs",
        Column("key", Text, primary_key=True),
        Column("state", SmallInteger, nullable=False),
        Column("fingerprint", LargeBinary),
        Column("verified", Double),
    )
    op.create_index("blobs_by_state", "blobs", ["state"])
    op.create_table("holds", Column("holder", Text, primary_key=True), Column("key", Text, primary_key=True))
    op.create_index("holds_by_key", "holds", ["key"])
