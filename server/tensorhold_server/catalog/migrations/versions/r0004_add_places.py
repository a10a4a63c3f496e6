"""Add the place that a version belongs in, and whether it is durable."""

from alembic import op
from sqlalchemy import Column, SmallInteger, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("versions", Column("place", Text))
    op.add_column("versions", Column("durable", SmallInteger, nullable=False, server_default="1"))
    op.create_index("versions_by_place", "versions", ["place", "state"])
