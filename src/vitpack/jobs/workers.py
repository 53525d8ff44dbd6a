"""Chooses the processes that embed a job's inputs."""

import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from vitpack.engine import Embed, Engine, Recipe
from vitpack.errors import VitpackError
from vitpack.inputs.parts import Modality
from vitpack.jobs.embedder import Outcome, embed_records, read_and_embed
from vitpack.jobs.planner import Fail, Read
from vitpack.jobs.pool_embedder import PoolEmbedder, pool_embedder
from vitpack.sources.locations import Location
from vitpack.store.key_sets import KnownContents
from vitpack.store.notes import RUNNING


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


@dataclass(frozen=True)
class Workers:
    engine: Engine
    task: Embed
    towers: tuple[Modality, ...]  # those that the job uses
    ray: str | None
    devices: Sequence[str]

    def __post_init__(self) -> None:
        if self.engine.info.config.parallel:
            raise VitpackError("a store has one writer; load without parallel=, and pass devices=")
        if self.devices and self.ray is not None:
            raise VitpackError("Ray chooses the devices itself; give one of the two")
        if self.ray is not None:
            import vitpack.jobs.cluster  # noqa: F401 (a missing Ray is refused before a store is made)

    def embed(
        self, work: Iterator[Read], known: KnownContents, after_death: bool
    ) -> Generator[Outcome, None, None]:
        with ExitStack() as stack:
            if self.ray is not None:
                from vitpack.jobs.cluster import embed_on_cluster

                yield from embed_on_cluster(self.ray, self._recipe(), self.task, work, known)
            elif self.devices:
                replicas = pool_embedder(self._recipe(), self.task, self.devices)
                yield from stack.enter_context(replicas).embed(work, known)
            elif after_death and (child := self._pool_of_one(stack)):
                yield from child.embed(work, known)
            else:
                embed = partial(embed_records, self.engine, self.task)
                yield from read_and_embed(embed, work, known, self.engine.info.config.decoding)

    def retry(self, killers: Sequence[Fail]) -> Generator[Outcome, None, None]:
        """Inputs that have killed a process, as they failed then. They never run in this one."""
        with ExitStack() as stack:
            child = self._pool_of_one(stack) if killers else None
            yield from child.embed_alone(each.record for each in killers) if child else killers

    def _recipe(self) -> Recipe:
        return Recipe.of(self.engine.info).changed(towers=self.towers)

    def _pool_of_one(self, stack: ExitStack) -> PoolEmbedder | None:
        try:
            devices = [self.engine.info.device]
            return stack.enter_context(pool_embedder(self._recipe(), self.task, devices))
        except (VitpackError, OSError) as error:
            warnings.warn(f"an input that kills the job cannot be sought: {error}", stacklevel=1)
            return None
