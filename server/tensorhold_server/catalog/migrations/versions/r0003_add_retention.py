"""Add what the scan finds, rules, holds on versions, and events."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, LargeBinary, SmallInteger, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("versions", Column("health", SmallInteger, nullable=False, server_default="0"))
    op.add_column("versions", Column("faulty_keys", LargeBinary))
    op.create_index("versions_by_health", "versions", ["health", "state", "created"])
    op.create_index("versions_by_holder", "versions", ["holder"])
    op.add_column("blobs", Column("findings", LargeBinary))
    op.add_column("meetings", Column("searched", BigInteger, nullable=False, server_default="0"))
    op.create_table(
        "rules",
        Column("name", Text, primary_key=True),
        Column("serial", BigInteger, nullable=False),
        Column("keep", LargeBinary, nullable=False),
        Column("pending", BigInteger, nullable=False),
        Column("upsets", BigInteger, nullable=False),
    )
    op.create_index("rules_by_pending", "rules", ["pending"])
    op.create_table(
        "leases",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("number", BigInteger, nullable=False),
        Column("onward", SmallInteger, nullable=False),
        Column("until", Double, nullable=False),
    )
    op.create_index("leases_by_name", "leases", ["name"])
    op.create_index("leases_by_expiry", "leases", ["until"])
    op.create_table(
        "events",
        Column("id", BigInteger, primary_key=True, autoincrement=False),
        Column("name", Text, nullable=False),
        Column("number", BigInteger, nullable=False),
        Column("record", LargeBinary, nullable=False),
    )
    op.create_index("events_by_name", "events", ["name", "number"])
