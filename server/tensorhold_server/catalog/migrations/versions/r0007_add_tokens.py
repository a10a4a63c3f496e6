"""Add the tokens."""

from alembic import op
from sqlalchemy import Column, Double, SmallInteger, Text

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "tokens",
        Column("digest", Text, primary_key=True),
        Column("rights", Text, nullable=False),
        Column("prefix", Text, nullable=False),
        Column("created", Double, nullable=False),
        Column("expires", Double),
        Column("note", Text, nullable=False),
        Column("maker", Text),
        Column("revoked", SmallInteger, nullable=False),
    )
