"""Add the tables in which ranks meet."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, LargeBinary, SmallInteger, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "meetings",
        Column("id", Text, primary_key=True),
        Column("key", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("world_size", BigInteger, nullable=False),
        Column("stage", SmallInteger, nullable=False),
        Column("joined", BigInteger, nullable=False),
        Column("delivered", BigInteger, nullable=False),
        Column("changed", Double, nullable=False),
        Column("subject", Text),
        Column("outcome", LargeBinary),
    )
    op.create_index("meetings_by_name", "meetings", ["name", "stage"])
    op.create_table(
        "meeting_plans",
        Column("meeting", Text, primary_key=True),
        Column("plan", LargeBinary, nullable=False),
    )
    op.create_table(
        "seats",
        Column("nonce", Text, primary_key=True),
        Column("meeting", Text, nullable=False),
        Column("rank", BigInteger, nullable=False),
        Column("stage", SmallInteger, nullable=False),
        Column("message", LargeBinary, nullable=False),
    )
    op.create_index("seats_by_rank", "seats", ["meeting", "rank"])
