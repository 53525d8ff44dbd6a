"""Embeds on several devices of this machine, with one replica for each."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from vitpack.bulk.embedding import Outcome, embed_entries, work_units
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.shards import Shard
from vitpack.errors import VitpackError
from vitpack.model.model import Model
from vitpack.model.replicas import Replica, ReplicaDied, replicas_of

Unit = list[Item | Shard]


def _embed(models: Sequence[Model], unit: Unit, texts: bool) -> list[Outcome]:
    return list(embed_entries(models[0], unit, texts))


def embed_on_replicas(
    devices: Sequence[str], model: Model, entries: Iterable[Item | Shard], texts: bool
) -> Iterator[Outcome]:
    units = work_units(entries, 32 if model.device.type == "cpu" else 2048)
    if (first := next(units, None)) is None:
        return
    again = deque([first])
    running: dict[Future[list[Outcome]], tuple[Replica, Unit]] = {}
    with ThreadPoolExecutor(len(devices)) as pool, replicas_of([model], devices) as replicas:
        idle = list(replicas)
        while True:
            while idle and (unit := again.popleft() if again else next(units, None)):
                replica = idle.pop()
                running[pool.submit(replica.call, _embed, unit, texts)] = replica, unit
            if not running:
                break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                replica, unit = running.pop(future)
                try:
                    yield from future.result()
                    idle.append(replica)
                except ReplicaDied as error:
                    warnings.warn(f"{error}; the others take over its work", stacklevel=1)
                    again.append(unit)
    if again:
        raise VitpackError("every replica died; finished work is saved, and the same job resumes")
