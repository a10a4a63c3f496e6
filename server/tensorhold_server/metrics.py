"""What this process counts for Prometheus. No label holds a name."""

import functools
from collections.abc import Callable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _counter(name: str, text: str, *labels: str) -> Counter:
    return Counter(f"tensorhold_{name}", text, labels, registry=REGISTRY)


COMMITS = _counter("commits", "Versions committed.")
COMMITTED_BYTES = _counter("committed_bytes", "Bytes of tensors in the versions committed.")
RECEIVED_BYTES = _counter("received_bytes", "Bytes of packs that writers have begun to send.")
READ_BYTES = _counter("read_bytes", "Bytes of packs that readers have asked for.")
UNDER_WAY = Gauge("tensorhold_requests_under_way", "Requests not yet answered in full.", registry=REGISTRY)
_REQUESTS = _counter(
    "requests", "Requests ended, with ok or an error's code.", "transport", "operation", "outcome"
)
_SECONDS = Histogram(
    "tensorhold_request_seconds",
    "How long requests took.",
    ("transport", "operation"),
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600),
    registry=REGISTRY,
)


@functools.cache
def _series(
    transport: str, operation: str, outcome: str
) -> tuple[Callable[[], None], Callable[[float], None]]:
    return _REQUESTS.labels(transport, operation, outcome).inc, _SECONDS.labels(transport, operation).observe


def count_request(transport: str, operation: str, outcome: str, seconds: float) -> None:
    count, observe = _series(transport, operation, outcome)
    count()
    observe(seconds)
