"""The Prometheus metrics of one server."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("dgseg_requests", "Responses.", ["route", "status"], registry=registry)
        self.request_seconds = Histogram(
            "dgseg_request_seconds",
            "Time from a request's headers to its response.",
            ["route"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self.queued_requests = Gauge(
            "dgseg_queued_requests", "Prediction requests that wait or are in progress.", registry=registry
        )
        self.batch_size = Histogram(
            "dgseg_batch_size", "Images in a batch.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        self.batch_seconds = Histogram(
            "dgseg_batch_seconds",
            "The network's time for a batch.",
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self.trust = Histogram(
            "dgseg_trust",
            "Trust scores of predictions.",
            buckets=[index / 20 for index in range(1, 21)],
            registry=registry,
        )

    def record_batch(self, size: int, seconds: float) -> None:
        self.batch_size.observe(size)
        self.batch_seconds.observe(seconds)


class MetricsMiddleware:
    """Counts and times responses. The label is a declared route, so a client cannot create time series."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status = time.perf_counter(), 500

        async def record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, record_status)
        finally:
            if scope["type"] == "http":
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, int(status)).inc()
                self._metrics.request_seconds.labels(route).observe(time.perf_counter() - start_time)
