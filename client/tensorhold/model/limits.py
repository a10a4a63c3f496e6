"""Sizes that the stored format fixes, and the stated limits."""

from tensorhold.model.errors import InvalidDataError

KIB, MIB = 1 << 10, 1 << 20

BLOCK_BYTES = MIB
"""Each run of this many bytes in a record has its own checksum."""
PACK_BYTES = 64 * MIB
"""Writers fill packs to about this size."""
SMALL_BYTES = MIB
"""A version up to this size is saved, or loaded, in one request."""
CROP_BYTES = 4 * MIB
"""The most that a store cuts out for a reader in one call."""

STEPLESS_KEPT = 3
"""How many of a name's versions without a step stay."""

MAX_NAME_BYTES = 512
MAX_RANK = 64
MAX_NESTING = 100
MAX_TENSORS = 2_000_000
MAX_LOD_LEVELS = 64
MAX_LOD_OFFSETS = 2_000_000
MAX_SELECTED_ROWS = 8_000_000
MAX_METRICS_BYTES = 64 * KIB
MAX_TREE_BYTES = 64 * MIB
MAX_KEY_CHARACTERS = 512 * MIB
"""Of all keys together, each written out as a path. A tree holds what they share only once."""
MAX_MANIFEST_BYTES = 256 * MIB
MAX_PACK_BYTES = 2 * PACK_BYTES
MAX_VERSION_BYTES = 8 << 40
MAX_INTEGER = (1 << 63) - 1
MAX_WORLD_SIZE = 65_536
MAX_PAGE = 10_000
MAX_HOLD_SECONDS = 30 * 24 * 3600
TRIES_IF_GARBLED = 3
"""How often bytes are sent before a wrong checksum is an error."""


def check_limit(what: str, amount: int, limit: int, advice: str = "") -> None:
    if amount > limit:
        raise InvalidDataError(f"too many {what}: {amount:,}, and the limit is {limit:,}{advice}")
