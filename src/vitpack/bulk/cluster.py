"""Embeds on a Ray cluster. The actors send vectors back, and the driver alone writes the store."""

import logging
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import pyarrow

from vitpack.bulk.embedding import Outcome, embed_entries, work_units
from vitpack.bulk.isolation import Isolation, Plan
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.shards import Shard
from vitpack.bulk.store.manifest import Embedding
from vitpack.engine import Engine, open_engine
from vitpack.errors import VitpackError
from vitpack.installation import distribution
from vitpack.parallel.attempts import Attempts

try:
    import ray
except ImportError as error:
    raise VitpackError(f"this needs Ray: install '{distribution()[0]}[ray]'") from error

_UNIT_ITEMS = 256
_ROUND_UNITS, _ROUND_BYTES = 20_000, 4 << 30  # sent at once; each round starts its actors anew
_MOST_ACTOR_CORES = 8
_MOST_ATTEMPTS = 2  # at a unit in an actor, and as many again in an actor's child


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
    def __init__(self, plan: Plan, attempts: Any) -> None:
        self._plan, self._attempts = plan, attempts
        self._engine: Engine | None = None

    def __call__(self, batch: Any) -> Iterator[Any]:
        try:
            entries = [entry for unit in batch["pickled"] for entry in pickle.loads(unit.as_py())]
            # One answer for a unit: a retry may cut batches otherwise, and Ray skips by count.
            yield _table(self._embed(entries))
        except VitpackError as error:  # raised here, it would arrive wrapped in tracebacks
            yield _table(error)

    def _embed(self, entries: list[Item | Shard]) -> list[Outcome]:
        if ray.get(self._attempts.allow.remote(entries[0].id)):
            self._engine = self._engine or open_engine(**self._plan.recipe)
            return list(embed_entries(self._engine, entries, self._plan.task))
        if ray.get(self._attempts.allow.remote((entries[0].id, "isolated"))):
            with closing(Isolation(self._plan)) as isolation:
                return list(isolation.embed(entries))
        raise VitpackError(
            f"Ray's actors keep dying on the inputs from {entries[0].id} to "
            f"{entries[-1].id}; give them more memory"
        )


def _table(value: object) -> Any:
    return pyarrow.table({"pickled": pyarrow.array([pickle.dumps(value)], pyarrow.large_binary())})


def embed_on_cluster(
    address: str, engine: Engine, entries: Iterable[Item | Shard], task: Embedding
) -> Iterator[Outcome]:
    recipe, units = engine.info.recipe(), work_units(entries, _UNIT_ITEMS)
    with connected(address):
        try:
            count, resources = _plan_actors(str(recipe.get("device", "auto")))
            plan = Plan.of(engine, task, device="cuda" if "num_gpus" in resources else "cpu")
            counter = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Attempts)
            attempts = counter.remote(_MOST_ATTEMPTS)
            while blocks := _next_round(units):
                yield from _run_round(
                    blocks,
                    fn_constructor_args=(plan, attempts),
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
