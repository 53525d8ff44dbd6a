"""Embeds on several devices of this machine, with one replica for each."""

import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import chain, islice

from vitpack.bulk.embedding import Outcome, embed_entries, work_units
from vitpack.bulk.isolation import Isolation, Plan
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.shards import Shard
from vitpack.bulk.store.manifest import Embedding
from vitpack.engine import Engine
from vitpack.errors import VitpackError
from vitpack.parallel.pool import Pool, WorkerDied
from vitpack.parallel.replicas import replicas_of

Unit = list[Item | Shard]


def _embed(engines: Sequence[Engine], unit: Unit, task: Embedding) -> list[Outcome]:
    return list(embed_entries(engines[0], unit, task))


def _warn(death: str) -> None:
    warnings.warn(f"{death}; the others take over its work", stacklevel=1)


def embed_on_replicas(
    devices: Sequence[str], engine: Engine, entries: Iterable[Item | Shard], task: Embedding
) -> Iterator[Outcome]:
    units = work_units(entries, 32 if engine.info.device == "cpu" else 2048)
    while (first := next(units, None)) is not None:
        lost = yield from _until_given_up(devices, engine, chain([first], units), task)
        if not lost:
            return
        with closing(Isolation(Plan.of(engine, task, device=devices[0]))) as isolation:
            yield from isolation.embed(entry for unit, _ in lost for entry in unit)
        if not isolation.killers:  # so new replicas would fare no better
            unit, error = lost[0]
            raise VitpackError(
                f"{error}, at the inputs from {unit[0].id} to {unit[-1].id}; finished "
                "work is saved, and the same job resumes"
            ) from error


def _until_given_up(
    devices: Sequence[str], engine: Engine, units: Iterator[Unit], task: Embedding
) -> Generator[Outcome, None, list[tuple[Unit, WorkerDied]]]:
    """Returns the units that were taken but not done."""
    running: dict[Future[list[Outcome]], Unit] = {}
    lost: list[tuple[Unit, WorkerDied]] = []
    with ThreadPoolExecutor(len(devices)) as threads, replicas_of([engine], devices) as replicas:
        pool = Pool(replicas, on_death=_warn)
        while True:
            for unit in islice(units, 0 if lost else pool.size - len(running)):
                running[threads.submit(pool.call, _embed, unit, task)] = unit
            if not running:
                return lost
            done = wait(running, return_when=FIRST_COMPLETED).done
            for future in sorted(done, key=lambda future: bool(future.exception())):
                unit = running.pop(future)
                try:
                    yield from future.result()
                except WorkerDied as error:
                    lost.append((unit, error))
