"""Add the statistics of each pack's records, and the results of diffs, histograms and heat maps."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, LargeBinary, Text

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("blobs", Column("moments", LargeBinary))
    op.create_table(
        "analyses",
        Column("id", Text, primary_key=True),
        Column("changed", Double, nullable=False),
        Column("position", BigInteger, nullable=False),
        Column("totals", LargeBinary, nullable=False),
    )
