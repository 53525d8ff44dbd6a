"""Embeds on several devices of this machine, with one replica for each."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import chain, islice

import numpy as np

from vitpack.bulk.embedding import (
    Outcome,
    ShardTally,
    decoding_of,
    embed_entries,
    emptied,
    items_of,
    work_units,
)
from vitpack.bulk.isolation import KILLS
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.shards import Shard
from vitpack.bulk.store.manifest import Embedding
from vitpack.engine import EmbedTexts, Engine
from vitpack.errors import VitpackError
from vitpack.parallel.pool import FatalWork, Pool, WorkerDied
from vitpack.parallel.replicas import replicas_of

Unit = list[Item | Shard]


def _embed(engines: Sequence[Engine], unit: Unit, task: Embedding) -> list[Outcome]:
    return list(embed_entries(engines[0], unit, task))


def _warm_up(engines: Sequence[Engine], task: Embedding) -> None:
    source = "warm" if isinstance(task, EmbedTexts) else np.zeros((32, 32, 3), np.uint8)
    list(engines[0].stream(task, [source]))


def _warn(death: str) -> None:
    warnings.warn(f"{death}; starting it again", stacklevel=1)


def _embed_unit(pool: Pool, engine: Engine, unit: Unit, task: Embedding) -> list[Outcome]:
    """An input that kills its replicas is a failure like any other."""
    outcomes: list[Outcome] = []
    tallies: list[ShardTally] = []

    def one_by_one(unit: Unit) -> Iterator[Unit]:
        return ([item] for item in items_of(unit, decoding_of(engine, task), tallies.append))

    for part, result in pool.call_batch(partial(_embed, task=task), unit, one_by_one):
        if isinstance(result, FatalWork) and isinstance(item := part[0], Item):
            reason = f"{KILLS} ({result})"
            failures = [(emptied(item), reason)]
            outcomes.append(Outcome(engine.info.precision, failures=failures))
        elif isinstance(result, Exception):
            raise result
        else:
            outcomes += result
    return [*outcomes, Outcome(engine.info.precision, shards=tallies)] if tallies else outcomes


def embed_on_replicas(
    devices: Sequence[str], engine: Engine, entries: Iterable[Item | Shard], task: Embedding
) -> Iterator[Outcome]:
    units = work_units(entries, 32 if engine.info.device == "cpu" else 2048)
    if (first := next(units, None)) is None:
        return
    units = chain([first], units)
    running: dict[Future[list[Outcome]], Unit] = {}
    with ThreadPoolExecutor(len(devices)) as threads, replicas_of([engine], devices) as replicas:
        pool = Pool(replicas, on_death=_warn)
        pool.start(partial(_warm_up, task=task))
        while True:
            for unit in islice(units, pool.size - len(running)):
                running[threads.submit(_embed_unit, pool, engine, unit, task)] = unit
            if not running:
                return
            done = wait(running, return_when=FIRST_COMPLETED).done
            for future in sorted(done, key=lambda future: bool(future.exception())):
                unit = running.pop(future)
                try:
                    yield from future.result()
                except WorkerDied as error:
                    raise VitpackError(
                        f"{error}, at the inputs from {unit[0].id} to {unit[-1].id}; finished "
                        "work is saved, and the same job resumes"
                    ) from error
