"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "vitpack_requests", "Answered.", ["route", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "vitpack_request_seconds",
            "Time to answer.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.in_progress = Gauge("vitpack_requests_in_progress", "The queue.", registry=registry)
        self.batch_seconds = Histogram(
            "vitpack_batch_seconds", "Time in the model.", buckets=_SECONDS, registry=registry
        )
        self.batch_items = Histogram(
            "vitpack_batch_items",
            "Items computed.",
            buckets=[2**n for n in range(10)],
            registry=registry,
        )
        self.cache_hits = Counter(
            "vitpack_cache_hits", "Items not computed again.", registry=registry
        )
        self.workers = Gauge("vitpack_workers", "Workers that are alive.", registry=registry)
        self.restarts = Counter(
            "vitpack_worker_restarts", "Workers that died and are back.", registry=registry
        )
        self.fatal_items = Counter(
            "vitpack_fatal_items", "Items refused because they kill workers.", registry=registry
        )
