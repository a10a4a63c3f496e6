"""A version's statistics for people, and as JSON. Unlike the commands, it imports NumPy."""

import math

import msgspec

from tensorhold.cli import output
from tensorhold.cli.options import bare, connect
from tensorhold.formats.json_arrays import spelled
from tensorhold.model.inspection import Histogram, StatsAsk, TensorStats, stats_pages
from tensorhold.model.versions import Ref

_HEADS = ["KEY", "DTYPE", "SHAPE", "MIN", "MAX", "MEAN", "STD", "NORM", "ZEROS", "NAN", "INF"]
_BAR_WIDTH = 50


def show(
    url: str | None,
    name: str,
    version: int | None,
    step: int | None,
    key: str | None,
    nan: bool,
    bins: int,
    json: bool,
) -> None:
    ask = StatsAsk(keys=(key,) if key else None, nan=nan, bins=bins)
    with connect(url) as client:
        pages = list(stats_pages(client.service().stats, Ref(bare(name), version, step), ask))
    found, tensors = pages[0].version, [tensor for page in pages for tensor in page.tensors]
    if json:
        output.say_json({**msgspec.structs.asdict(found), "tensors": spelled(tensors)})
        return
    output.say(output.summary(found))
    if not tensors:
        output.note("No such tensor has NaN." if nan else "There is no tensor there.")
        return
    print()
    output.say_table(_HEADS, [_row(tensor) for tensor in tensors], right=_HEADS[3:])
    for tensor in tensors:
        if tensor.histogram and tensor.histogram.counts:
            print()
            output.say(output.keyed(tensor.key, tensor.rank) or "The tensor")
            _say_histogram(tensor.histogram)


def _row(it: TensorStats) -> list[object]:
    figures = map(output.figure, (it.min, it.max, it.mean, it.std, it.norm))
    counts = (it.zeros, it.nans, it.infinities)
    return [output.keyed(it.key, it.rank), it.dtype, list(it.shape), *figures, *counts]


def _say_histogram(histogram: Histogram) -> None:
    edges, most = list(map(output.figure, histogram.edges)), max(histogram.counts)
    rows = [
        # Rounded up, so that a lone outlier shows.
        [edges[at], edges[at + 1], count, "#" * math.ceil(_BAR_WIDTH * count / most)]
        for at, count in enumerate(histogram.counts)
    ]
    output.say_table(["FROM", "TO", "COUNT", ""], rows, right=["FROM", "TO", "COUNT"])
