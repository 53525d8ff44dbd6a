"""Embeds on a Ray cluster. The actors send vectors back, and the driver alone writes the store."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from vitpack.engine import Embed, Recipe
from vitpack.errors import VitpackError
from vitpack.jobs.embedder import Outcome
from vitpack.jobs.planner import Read
from vitpack.jobs.pool_embedder import PoolEmbedder, pool_embedder, work_units
from vitpack.sources.addresses import without_queries
from vitpack.store.key_sets import KnownContents
from vitpack.system.installation import distribution

try:
    import ray
except ImportError as error:
    raise VitpackError(f"this needs Ray: install '{distribution()[0]}[ray]'") from error

_UNIT_RECORDS = 256
_MOST_ACTOR_CORES = 8
_MOST_RETRIES = 3  # of a unit whose actor is lost


@contextmanager
def connected(address: str) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    local: dict[str, Any] = {"include_dashboard": False}
    if sys.platform == "linux":  # stay on loopback; Ray would replace 127.0.0.1 by a public address
        local["_node_ip_address"] = "127.0.0.2"
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(
            address,
            logging_level=logging.ERROR,
            log_to_driver=False,
            **local if address == "local" else {},
        )
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise VitpackError(f"Ray at {address!r} cannot be reached: {error}") from error
    ray.data.DataContext.get_current().enable_progress_bars = False  # older releases look here
    # Ray's own handler exits in silence, and outlives the connection. The default skips the commit.
    if callable(on_terminate) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)
    try:
        yield
    finally:
        ray.shutdown()


class _Actor:
    """It embeds in a pool of one, which deals with an input that kills or hangs a process."""

    def __init__(self, recipe: Recipe, task: Embed, device: str, known: KnownContents) -> None:
        self._arguments, self._stack = (recipe, task, [device]), ExitStack()
        self._known = known  # its own copy, so two actors may each embed one new content

    @cached_property
    def _embedder(self) -> PoolEmbedder:
        return self._stack.enter_context(pool_embedder(*self._arguments))  # until the actor ends

    def embed(self, unit: list[Read]) -> list[Outcome]:
        return list(self._embedder.embed(unit, self._known))


def embed_on_cluster(
    address: str, recipe: Recipe, task: Embed, work: Iterable[Read], known: KnownContents
) -> Iterator[Outcome]:
    with connected(address):
        count, resources = _plan_actors(str(recipe.config.device))
        device = "cuda" if "num_gpus" in resources else "cpu"
        actors = ray.remote(max_restarts=-1, max_task_retries=_MOST_RETRIES, **resources)(_Actor)
        running: dict[Any, tuple[Any, str]] = {}  # each call's actor, and a name for its inputs
        shared = ray.put(known)
        for unit in work_units(work, _UNIT_RECORDS):
            actor, outcomes = _next_done(running) if len(running) == count else (None, [])
            actor = actor or actors.remote(recipe, task, device, shared)
            name = without_queries(f"{unit[0].record.key.id} to {unit[-1].record.key.id}")
            running[actor.embed.remote(unit)] = actor, name
            yield from outcomes
        while running:
            yield from _next_done(running)[1]


def _next_done(running: dict[Any, tuple[Any, str]]) -> tuple[Any, list[Outcome]]:
    (call,), _ = ray.wait(list(running))
    actor, inputs = running.pop(call)
    try:
        return actor, ray.get(call)
    except ray.exceptions.RayError as error:
        if isinstance(own := getattr(error, "cause", None), VitpackError):
            raise own from None
        cause = str(error).strip().split("\n")[-1]
        raise VitpackError(
            f"Ray failed on the inputs from {inputs} ({cause}); if its actors keep dying, give "
            "them more memory. The same job resumes"
        ) from error


def _plan_actors(device: str) -> tuple[int, dict[str, Any]]:
    """One for each GPU. On processors, a few cores each, within the smallest node's."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if gpus and device != "cpu":
        return gpus, {"num_gpus": 1}
    if device not in ("auto", "cpu"):
        raise VitpackError(f"the Ray cluster has no GPU for the device {device!r}; use auto or cpu")
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not cores:
        raise VitpackError("the Ray cluster has no worker with a processor; start one")
    each = min(_MOST_ACTOR_CORES, *cores)
    return sum(count // each for count in cores), {"num_cpus": each}
