"""Prepares items ahead of the model, and cuts them into batches by token budget."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    share: Callable[[Item], float],
) -> Iterator[Result]:
    """`map` in order, on threads that run ahead while the waiting items' shares are under 1."""
    pool = ThreadPoolExecutor(workers, thread_name_prefix="vitpack-decode")
    pending: deque[tuple[Future[Result], float]] = deque()
    waiting = 0.0
    try:
        for item in items:
            pending.append((pool.submit(function, item), share(item)))
            waiting += pending[-1][1]
            while waiting >= 1:
                future, freed = pending.popleft()
                waiting -= freed
                yield future.result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def batches(
    items: Iterable[Item], cost: Callable[[Item], int], budget: int
) -> Iterator[list[Item]]:
    """Runs of items within the budget. One that exceeds it has a batch to itself."""
    batch: list[Item] = []
    total = 0
    for item in items:
        if batch and total + cost(item) > budget:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += cost(item)
    if batch:
        yield batch
