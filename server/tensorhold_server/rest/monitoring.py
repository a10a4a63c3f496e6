"""The probes, and the metrics for Prometheus."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Annotated, cast

from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorhold.model.errors import DeadlineError, ForbiddenError, UnavailableError
from tensorhold_server import metrics
from tensorhold_server.handling import queries
from tensorhold_server.handling.readiness import Readiness
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest.gate import Admitted, problem
from tensorhold_server.rest.listings import as_json
from tensorhold_server.store import Store


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"tensorhold_{name}", text, value)


def _gauges(name: str, text: str, label: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(f"tensorhold_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _families(store: Store, is_ready: bool) -> Iterator[Metric]:
    yield _gauge("ready", "1 while /readyz says so.", is_ready)
    # A catalog that is down is when the rest is wanted most.
    with contextlib.suppress(*() if is_ready else (UnavailableError, DeadlineError)):
        found = store.census()
        healths = {health.name.lower(): count for health, count in found.versions.items()}
        yield _gauges("versions", "Versions stored.", "health", healths)
        yield _gauge("version_bytes", "Bytes of their tensors; shared ones count each time.", found.nbytes)
        yield _gauge("last_commit_timestamp_seconds", "When the newest was committed.", found.last_commit)
        yield _gauge("open_uploads", "Saves that have begun and not ended.", found.open_uploads)
    # The rest is of the whole server, so a token with a prefix goes without.
    with contextlib.suppress(ForbiddenError, UnavailableError, DeadlineError):
        devices = store.devices().devices
        yield _gauges("device_used_bytes", "Memory in use.", "device", {it.name: it.used for it in devices})
        yield _gauges("device_budget_bytes", "Its limit.", "device", {it.name: it.budget for it in devices})
    with contextlib.suppress(ForbiddenError):
        if (free := store.free_bytes()) is not None:
            yield _gauge("disk_free_bytes", "Room left on the store's disk.", free)
        yield from metrics.REGISTRY.collect()


def monitoring_routes(readiness: Readiness, workers: Workers) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz")
    async def healthz() -> Response:
        """Whether the process answers."""
        return as_json({"status": "ok"})

    @router.get("/readyz")
    async def readyz() -> Response:
        """Whether to send it requests: catalog and storage answer and agree, and it is not stopping."""
        why = await readiness.obstacle()
        return problem(503, UnavailableError.code, why) if why else as_json({"status": "ok"})

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics_(store: Admitted, _: Annotated[queries.Query, Query()]) -> Response:
        """Figures for Prometheus. A token with a prefix gets those of its own names alone."""
        is_ready = await readiness.obstacle() is None
        collector = cast(Collector, SimpleNamespace(collect=lambda: _families(store, is_ready)))
        return Response(await workers.ask(generate_latest, collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
