"""Add what the servers of a cluster tell each other."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "servers", Column("id", Text, primary_key=True), Column("reported", Double, nullable=False)
    )
    op.create_table(
        "sightings",
        Column("subject", Text, primary_key=True),
        Column("server", Text, primary_key=True),
        Column("seen", Double, nullable=False),
    )
    op.create_index("sightings_by_time", "sightings", ["seen"])
    op.create_table("identity", Column("id", Text, primary_key=True))
