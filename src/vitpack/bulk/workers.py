"""Chooses the processes that embed a job's inputs."""

import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain

from vitpack.bulk.captions import scored
from vitpack.bulk.embedding import Outcome, decoding_of, embed_entries
from vitpack.bulk.isolation import Isolation, Plan
from vitpack.bulk.locations import Location
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.shards import Shard
from vitpack.bulk.store.manifest import Embedding
from vitpack.engine import Engine, Vectors
from vitpack.errors import VitpackError

RUNNING = "_running"


@contextmanager
def noting_death(store: Location) -> Iterator[bool]:
    """Gives whether a job on this store has died since the last one finished."""
    marker = store / RUNNING
    if not (died := marker.status() is not None):
        marker.write(b"")
    try:
        yield died
    except BaseException as error:
        if not died and not isinstance(error, MemoryError):
            with suppress(OSError):  # the first error says more
                marker.delete()
        raise
    marker.delete()


class Workers:
    def __init__(
        self, engine: Engine, task: Embedding, ray: str | None, devices: Sequence[str]
    ) -> None:
        if engine.info.options.get("parallel"):
            raise VitpackError("a store has one writer; load without parallel=, and pass devices=")
        if devices and ray is not None:
            raise VitpackError("Ray chooses the devices itself; give one of the two")
        if ray is not None:
            import vitpack.bulk.cluster  # noqa: F401 (a missing Ray is refused before a store is made)
        self._engine, self._task, self._ray, self._devices = engine, task, ray, devices
        self.settings = decoding_of(engine, task)

    def embed(
        self, entries: Iterator[Item | Shard], after_death: bool
    ) -> Generator[Outcome, None, None]:
        if self._devices:
            from vitpack.bulk.replicated import embed_on_replicas

            yield from embed_on_replicas(self._devices, self._engine, entries, self._task)
        elif self._ray is not None:
            from vitpack.bulk.cluster import embed_on_cluster

            yield from embed_on_cluster(self._ray, self._engine, entries, self._task)
        elif not after_death:
            yield from embed_entries(self._engine, entries, self._task)
        elif (first := next(entries, None)) is not None:
            entries = chain([first], entries)
            if isolation := self._isolation():
                with closing(isolation):
                    yield from isolation.embed(entries)
            else:
                yield from embed_entries(self._engine, entries, self._task)

    def retry(self, killers: Sequence[tuple[Item, str]]) -> Generator[Outcome, None, None]:
        """Inputs that have killed a process, with their errors. They never run in this one."""
        if killers and (isolation := self._isolation()):
            with closing(isolation):
                yield from isolation.embed_singly(item for item, _ in killers)
        elif killers:
            yield Outcome(self._engine.info.precision, failures=list(killers))

    def score_captions(self, items: Sequence[Item], vectors: Vectors) -> list[Item]:
        """In this process, for images that need no embedding."""
        return scored(self._engine, items, vectors)

    def _isolation(self) -> Isolation | None:
        try:
            return Isolation(Plan.of(self._engine, self._task))
        except (VitpackError, OSError) as error:
            warnings.warn(f"an input that kills the job cannot be sought: {error}", stacklevel=1)
            return None
