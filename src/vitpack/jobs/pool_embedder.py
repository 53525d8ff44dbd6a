"""Embeds in a pool of worker processes: one for each device, or a single one for safety's sake.

Only a death that this process lives to see counts against an input. So none is blamed for a power
cut or a killed job, and nothing need be written down about the inputs in flight.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice

from vitpack.engine import Embed, Engine, Recipe
from vitpack.errors import Fault, InputError, VitpackError
from vitpack.inputs.batching import batches
from vitpack.jobs.embedder import Outcome, embed_records, read_and_embed
from vitpack.jobs.planner import Fail, Read
from vitpack.parallel.pool import FatalWork, Pool, WorkerDied
from vitpack.parallel.worker import worker_processes
from vitpack.sources.addresses import without_queries
from vitpack.sources.records import Record
from vitpack.store.key_sets import KnownContents

_UNIT_BYTES = 128 << 20
_CPU_UNIT_RECORDS, _GPU_UNIT_RECORDS = 64, 2048
_KILLS = "it kills the process that embeds it"


def work_units(work: Iterable[Read], records: int) -> Iterator[list[Read]]:
    """Pieces of a job for other processes: a shard, or some records of bounded size."""
    return batches(work, lambda step: _cost(step.record, records), _UNIT_BYTES)


def _cost(record: Record, records: int) -> int:
    return _UNIT_BYTES if record.medium == "shard" else max(_UNIT_BYTES // records, record.size)


@dataclass(frozen=True)
class PoolEmbedder:
    pool: Pool
    recipe: Recipe
    task: Embed
    unit_records: int

    def embed(self, work: Iterable[Read], known: KnownContents) -> Iterator[Outcome]:
        """Each unit is read on a thread of its own, while the workers embed others."""
        units = work_units(work, self.unit_records)
        settings = self.recipe.config.decoding
        streams = (read_and_embed(self._embed, unit, known, settings) for unit in units)
        return _interleave(streams, self.pool.size + 1)

    def embed_alone(self, records: Iterable[Record]) -> Iterator[Outcome]:
        """Embeds each record in a batch of its own, and tries it only once."""

        def try_each(fetched: Iterator[Record]) -> Iterator[Outcome]:
            for record in fetched:
                try:
                    yield from self.pool.call(_embed_unit, [record], self.task, tries=1)
                except FatalWork as death:
                    yield _fatal(record, death)

        work = (Read(record, must_embed=True) for record in records)
        return read_and_embed(try_each, work, KnownContents(), self.recipe.config.decoding)

    def _embed(self, records: Iterator[Record]) -> Iterator[Outcome]:
        embed = partial(_embed_unit, task=self.task)
        for unit in batches(records, partial(_cost, records=self.unit_records), _UNIT_BYTES):
            for part, result in self.pool.call_batch(embed, unit):
                if isinstance(result, FatalWork):
                    yield _fatal(part[0], result)
                elif isinstance(result, WorkerDied):
                    raise VitpackError(
                        f"{result}, at the inputs from {without_queries(unit[0].key.id)} to "
                        f"{without_queries(unit[-1].key.id)}; "
                        "finished work is saved, and the same job resumes"
                    ) from result
                elif isinstance(result, Exception):
                    raise result
                else:
                    yield from result


@contextmanager
def pool_embedder(recipe: Recipe, task: Embed, devices: Sequence[str]) -> Iterator[PoolEmbedder]:
    """Raises if no worker can run the model, so that no input is blamed for that."""
    with worker_processes([recipe], devices) as workers:
        pool = Pool(workers, on_death=_warn)
        pool.start()
        records = _CPU_UNIT_RECORDS if devices[0] == "cpu" else _GPU_UNIT_RECORDS
        yield PoolEmbedder(pool, recipe, task, records)


def _embed_unit(engines: Sequence[Engine], records: list[Record], task: Embed) -> list[Outcome]:
    return list(embed_records(engines[0], task, records))


def _fatal(record: Record, death: FatalWork) -> Fail:
    reason = f"{_KILLS} ({death}); save it anew, or if it is large, free some memory"
    return Fail(record._replace(content=None), InputError(reason, kind=Fault.FATAL))


def _warn(death: str) -> None:
    warnings.warn(f"{death}; starting it again", stacklevel=1)


def _interleave(streams: Iterator[Iterator[Outcome]], width: int) -> Iterator[Outcome]:
    """Runs `width` streams at a time, and yields from whichever has something."""
    running: dict[Future[Outcome | None], Iterator[Outcome]] = {}
    threads = ThreadPoolExecutor(width)
    try:
        while True:
            for stream in islice(streams, width - len(running)):
                running[threads.submit(next, stream, None)] = stream
            if not running:
                return
            done = wait(running, return_when=FIRST_COMPLETED).done
            for future in sorted(done, key=lambda future: bool(future.exception())):
                stream = running.pop(future)
                if (outcome := future.result()) is not None:
                    running[threads.submit(next, stream, None)] = stream
                    yield outcome
    finally:
        threads.shutdown(wait=False)  # they end when the workers are stopped
