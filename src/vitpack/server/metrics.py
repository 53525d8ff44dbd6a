"""What `/metrics` reports."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="vitpack", registry=registry)
        gauge = partial(Gauge, namespace="vitpack", registry=registry)
        histogram = partial(Histogram, namespace="vitpack", registry=registry, buckets=_SECONDS)
        self.requests = counter("requests", "Answered.", ["route", "status"])
        self.request_seconds = histogram("request_seconds", "Time to answer.", ["route"])
        self.in_progress = gauge("requests_in_progress", "The queue.")
        self.batch_seconds = histogram("batch_seconds", "Time in the model.")
        self.batch_items = histogram("batch_items", "Computed.", buckets=[2**n for n in range(10)])
        self.cache_hits = counter("cache_hits", "Items not computed again.")
        self.workers = gauge("workers", "Workers that are alive.")
        self.restarts = counter("worker_restarts", "Workers that died and are back.")
        self.upstream_failures = counter("upstream_failures", "Chat requests lost.", ["cause"])
        self.fatal_items = counter("fatal_items", "Items refused because they kill workers.")
