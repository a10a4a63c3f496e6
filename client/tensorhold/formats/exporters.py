"""The formats of which any range can be made without the rest, by the names that users give them."""

from collections.abc import Callable

from tensorhold.formats import dense, json_arrays, npy, raw, safetensors, tree_text
from tensorhold.formats.exports import Export
from tensorhold.model.source import Source

EXPORTERS: dict[str, Callable[[Source, bool], Export]] = {
    "dense": dense.export,
    "safetensors": safetensors.export,
    "npy": npy.export,
    "raw": raw.export,
    "json": json_arrays.export,
    "text": tree_text.export,
}
"""Each takes a source, and whether to go without what the format cannot hold."""
