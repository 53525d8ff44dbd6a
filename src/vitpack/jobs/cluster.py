"""Embeds on a Ray cluster. The actors send vectors back, and the driver alone writes the store."""

import logging
import os
import pickle
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import pyarrow

from vitpack.engine import Embed, Recipe
from vitpack.errors import VitpackError
from vitpack.jobs.embedding import Outcome
from vitpack.jobs.pooled import PoolEmbedder, pool_embedder, work_units
from vitpack.sources.records import Container, Record
from vitpack.system.installation import distribution

try:
    import ray
except ImportError as error:
    raise VitpackError(f"this needs Ray: install '{distribution()[0]}[ray]'") from error

_UNIT_RECORDS = 256
_ROUND_UNITS, _ROUND_BYTES = 20_000, 4 << 30  # sent at once; each round starts its actors anew
_MOST_ACTOR_CORES = 8
_MOST_TRIES = 4  # at a unit whose actor is lost, which Ray itself would try for ever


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


class _Tries:
    def __init__(self) -> None:
        self._counts = Counter[str]()

    def add(self, unit: str) -> int:
        self._counts[unit] += 1
        return self._counts[unit]


class _Actor:
    """It embeds in a pool of one, which deals with an input that kills or hangs a process."""

    def __init__(self, recipe: Recipe, task: Embed, device: str, tries: Any) -> None:
        self._arguments, self._tries, self._stack = (recipe, task, [device]), tries, ExitStack()

    @cached_property
    def _embedder(self) -> PoolEmbedder:
        return self._stack.enter_context(pool_embedder(*self._arguments))  # until the actor ends

    def __call__(self, batch: Any) -> Iterator[Any]:
        try:
            work = [entry for unit in batch["pickled"] for entry in pickle.loads(unit.as_py())]
            if ray.get(self._tries.add.remote(first := work[0].key.id)) > _MOST_TRIES:
                raise VitpackError(
                    f"Ray's actors keep dying on the inputs from {first} to {work[-1].key.id}; "
                    "give them more memory"
                )
            # One answer for a unit: a retry may cut batches otherwise, and Ray skips by count.
            yield _table(list(self._embedder.embed(work)))
        except VitpackError as error:  # raised here, it would arrive wrapped in tracebacks
            yield _table(error)


def _table(value: object) -> Any:
    return pyarrow.table({"pickled": pyarrow.array([pickle.dumps(value)], pyarrow.large_binary())})


def embed_on_cluster(
    address: str, recipe: Recipe, task: Embed, work: Iterable[Record | Container]
) -> Iterator[Outcome]:
    units = work_units(work, _UNIT_RECORDS)
    with connected(address):
        try:
            count, resources = _plan_actors(str(recipe.config.device))
            device = "cuda" if "num_gpus" in resources else "cpu"
            tries = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Tries).remote()
            while blocks := _next_round(units):
                yield from _run_round(
                    blocks,
                    fn_constructor_args=(recipe, task, device, tries),
                    compute=ray.data.ActorPoolStrategy(size=min(count, len(blocks))),
                    **resources,
                )
        except ray.exceptions.RayError as error:
            cause = str(error).strip().split("\n")[-1]
            raise VitpackError(f"Ray failed ({cause}); run the job again to resume") from error


def _run_round(blocks: list[Any], **actors: Any) -> Iterator[Outcome]:
    dataset = ray.data.from_arrow_refs(blocks)
    dataset.context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    results = dataset.map_batches(_Actor, batch_size=None, batch_format="pyarrow", **actors)
    for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for answer in batch["pickled"]:
            if isinstance(outcomes := pickle.loads(answer.as_py()), VitpackError):
                raise outcomes
            yield from outcomes


def _next_round(units: Iterator[object]) -> list[Any]:
    blocks, room = [], _ROUND_BYTES
    for table in map(_table, islice(units, _ROUND_UNITS)):
        blocks.append(ray.put(table))
        if (room := room - table.nbytes) <= 0:
            break
    return blocks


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
