"""The cases, by their names on the command line."""

from collections.abc import Callable

from benchmarks.bench import Bench
from benchmarks.cases import (
    blocked,
    cluster,
    curl,
    files,
    large,
    many,
    memory,
    placed,
    ranks,
    small,
    startup,
    streaming,
    unchanged,
)
from benchmarks.report import Outcome

CASES: dict[str, Callable[[Bench], Outcome]] = {
    "large": large.run,
    "many": many.run,
    "unchanged": unchanged.run,
    "async": blocked.run,
    "ranks": ranks.run,
    "memory-only": placed.run_memory_only,
    "same-host": placed.run_same_host,
    "cluster": cluster.run,
    "small": small.run,
    "curl": curl.run,
    "files": files.run,
    "streaming": streaming.run,
    "memory": memory.run,
    "memory-15gb": memory.run_huge,
    "startup": startup.run,
}
DEFAULT_CASES = [name for name in CASES if name != "memory-15gb"]
CASES_ON_LARGE = {"large", "cluster", "unchanged", "async", "ranks", "memory", "memory-only", "same-host"}
