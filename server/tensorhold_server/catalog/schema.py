"""The tables as they are now. Each change to them needs a migration."""

from enum import IntEnum

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    Index,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    text,
)


class VersionState(IntEnum):
    LIVE = 0
    DELETED = 1
    """Gone from listings, and still readable by its id."""
    RELEASED = 2
    """It holds no blobs. The row stays a while, so that a late retry of its commit is recognized."""


class Health(IntEnum):
    UNSCANNED = 0
    HEALTHY = 1
    NAN = 2
    DAMAGED = 3


class BlobState(IntEnum):
    WRITING = 0
    STORED = 1
    DOOMED = 2


metadata = MetaData()
_PLACED = text("place IS NOT NULL")

names = Table(
    "names",
    metadata,
    Column("name", Text, primary_key=True),
    Column("last_number", BigInteger, nullable=False),
)

versions = Table(
    "versions",
    metadata,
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
    Column("expires", Double),  # when it moves on to its next state
    Column("health", SmallInteger, nullable=False, server_default="0"),
    Column("faulty_keys", LargeBinary),
    Column("place", Text),  # in memory, as it was asked for; null is the disk
    Column("durable", SmallInteger, nullable=False, server_default="1"),
    Index("versions_by_place", "state", "name", "place", sqlite_where=_PLACED, postgresql_where=_PLACED),
    Index("versions_by_health", "health", "state", "created"),
    Index("versions_by_holder", "holder"),
    Index("versions_by_number", "name", "state", "number"),
    Index("versions_by_step", "name", "state", "step", "number"),
    Index("versions_by_expiry", "state", "expires"),
)

uploads = Table(
    "uploads",
    metadata,
    Column("id", Text, primary_key=True),
    Column("draft", LargeBinary, nullable=False),
    Column("expires", Double, nullable=False),
)

blobs = Table(
    "blobs",
    metadata,
    Column("key", Text, primary_key=True),
    Column("state", SmallInteger, nullable=False),
    Column("fingerprint", LargeBinary),  # of a pack's index, as the pack arrived
    Column("verified", Double),
    Column("findings", LargeBinary),  # of the scan, for each of a pack's records
    Column("moments", LargeBinary),  # the statistics of a pack's records
    Index("blobs_by_state", "state"),
)

# How far a diff, histogram or heat map has come. Any of them can be made again.
analyses = Table(
    "analyses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("changed", Double, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("totals", LargeBinary, nullable=False),
)

# A holder is an upload's id, which its version inherits.
holds = Table(
    "holds",
    metadata,
    Column("holder", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Index("holds_by_key", "key"),
)

# The id of a save's meeting is that of the version that it makes.
meetings = Table(
    "meetings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key", Text, nullable=False),  # ranks meet if they bring the same name and key
    Column("name", Text, nullable=False),
    Column("world_size", BigInteger, nullable=False),
    Column("stage", SmallInteger, nullable=False),
    Column("joined", BigInteger, nullable=False),
    Column("delivered", BigInteger, nullable=False),
    Column("changed", Double, nullable=False),
    Column("subject", Text),
    Column("outcome", LargeBinary),
    Column("searched", BigInteger, nullable=False, server_default="0"),
    Index("meetings_by_name", "name", "stage"),
)

# Apart from the meeting's row, which each rank rewrites.
meeting_plans = Table(
    "meeting_plans",
    metadata,
    Column("meeting", Text, primary_key=True),
    Column("plan", LargeBinary, nullable=False),
)

seats = Table(
    "seats",
    metadata,
    Column("nonce", Text, primary_key=True),
    Column("meeting", Text, nullable=False),
    Column("rank", BigInteger, nullable=False),
    Column("stage", SmallInteger, nullable=False),
    Column("message", LargeBinary, nullable=False),
    Index("seats_by_rank", "meeting", "rank"),
)

# A cleared rule keeps its row, so that its mark outranks those before it.
rules = Table(
    "rules",
    metadata,
    Column("name", Text, primary_key=True),
    Column("serial", BigInteger, nullable=False),
    Column("keep", LargeBinary, nullable=False),
    Column("pending", BigInteger, nullable=False),  # changes to the name since the rule was last applied
    Column("upsets", BigInteger, nullable=False),  # changes that void a choice of what to delete
    Index("rules_by_pending", "pending"),
)

leases = Table(
    "leases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("onward", SmallInteger, nullable=False),
    Column("until", Double, nullable=False),
    Index("leases_by_name", "name"),
    Index("leases_by_expiry", "until"),
)

# An event has a copy of its version's record, which it may outlive.
events = Table(
    "events",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("name", Text, nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("record", LargeBinary, nullable=False),
    Index("events_by_name", "name", "number"),
)

# A revoked token keeps its row, so that its mark outranks the one before it.
tokens = Table(
    "tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("rights", Text, nullable=False),
    Column("prefix", Text, nullable=False),
    Column("created", Double, nullable=False),
    Column("expires", Double),
    Column("note", Text, nullable=False),
    Column("maker", Text),  # the digest of the token that made it; null is the server's own
    Column("revoked", SmallInteger, nullable=False),
)

# Only a cluster has rows in these three.
servers = Table(
    "servers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("reported", Double, nullable=False),  # all that it did before this is in the sightings
)

sightings = Table(
    "sightings",
    metadata,
    Column("subject", Text, primary_key=True),
    Column("server", Text, primary_key=True),
    Column("seen", Double, nullable=False),
    Index("sightings_by_time", "seen"),
)

identity = Table("identity", metadata, Column("id", Text, primary_key=True))
