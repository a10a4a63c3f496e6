"""The cases, by their names on the command line."""

from collections.abc import Callable

from benchmarks.bench import Bench
from benchmarks.cases import (
    blocked,
    cluster,
    curl,
    files,
    gpu,
    inspecting,
    interfaces,
    large,
    many,
    memory,
    over_grpc,
    placed,
    ranks,
    small,
    startup,
    streaming,
    unchanged,
    versions,
    web,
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
    "gpu": gpu.run,
    "cluster": cluster.run,
    "small": small.run,
    "curl": curl.run,
    "grpc": over_grpc.run,
    "interfaces": interfaces.run,
    "files": files.run,
    "scan": inspecting.run_scan,
    "scan-yields": inspecting.run_yielding,
    "inspect-many": inspecting.run_many,
    "streaming": streaming.run,
    "memory": memory.run,
    "memory-15gb": memory.run_huge,
    "startup": startup.run,
    "versions": versions.run,
    "web": web.run,
}
DEFAULT_CASES = [name for name in CASES if name not in ("memory-15gb", "gpu", "web")]
CASES_ON_LARGE = {
    "large",
    "unchanged",
    "async",
    "ranks",
    "memory",
    "memory-only",
    "same-host",
    "grpc",
    "cluster",
}
