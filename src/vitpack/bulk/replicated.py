"""Embeds on several devices of this machine, with one replica for each."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import chain, islice

from vitpack.bulk.embedding import Outcome, embed_entries, work_units
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.shards import Shard
from vitpack.engine import Engine
from vitpack.errors import VitpackError
from vitpack.parallel.pool import Pool, WorkerDied
from vitpack.parallel.replicas import replicas_of

Unit = list[Item | Shard]


def _embed(engines: Sequence[Engine], unit: Unit, texts: bool) -> list[Outcome]:
    return list(embed_entries(engines[0], unit, texts))


def _warn(death: str) -> None:
    warnings.warn(f"{death}; the others take over its work", stacklevel=1)


def embed_on_replicas(
    devices: Sequence[str], engine: Engine, entries: Iterable[Item | Shard], texts: bool
) -> Iterator[Outcome]:
    units = work_units(entries, 32 if engine.info.device == "cpu" else 2048)
    if (first := next(units, None)) is None:
        return
    units = chain([first], units)
    running: dict[Future[list[Outcome]], Unit] = {}
    with ThreadPoolExecutor(len(devices)) as threads, replicas_of([engine], devices) as replicas:
        pool = Pool(replicas, on_death=_warn)
        while True:
            for unit in islice(units, pool.size - len(running)):
                running[threads.submit(pool.call, _embed, unit, texts)] = unit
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
