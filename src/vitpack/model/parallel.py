"""Runs a model on all ranks of a process group."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import xxhash
from torch import Tensor

from vitpack.backends.base import Backend
from vitpack.backends.hardware import usable_cores
from vitpack.errors import InputError, VitpackError
from vitpack.inputs.batching import batches, map_ahead
from vitpack.model.running import Done, Entry, Runner, Task, sort_out
from vitpack.model.streams import Undecoded
from vitpack.model.team import Team
from vitpack.nn.patches import Patches
from vitpack.nn.text_tower import Tokens

_ROUND_BATCHES = 4  # for each rank: enough items to even out mixed sizes


class _TeamRunner(Runner, ABC):
    """Runs a batch once all ranks agree that they have the same one."""

    def __init__(self, ops: Backend[Any], team: Team) -> None:
        super().__init__(ops)
        self.team = team
        ops.token_budget = self.budget = min(team.gather(ops.token_budget))

    def together(self) -> AbstractContextManager[None]:
        return self.team.together()

    def agree(self, what: object) -> None:
        self.team.agree(what)

    def run(self, items: Iterable[Any], task: Task) -> Iterator[Done]:
        with self.together():
            for batch in self.cut(items, task, self.budget):
                self.agree((task.name, [_digest(item) for _, item in batch]))
                yield sort_out(self.compute_shared(batch, task), task)
            self.agree((task.name, "no more"))

    @abstractmethod
    def compute_shared(self, batch: list[Entry], task: Task) -> list[Entry]:
        """The whole batch's results, on every rank."""


class TensorRunner(_TeamRunner):
    """Every rank computes every batch, on its slice of the weights."""

    def compute_shared(self, batch: list[Entry], task: Task) -> list[Entry]:
        try:
            return list(self.start(batch, task))
        except Exception as error:
            self.team.keep_quiet_about(error)  # the others are in the middle of a sum
            raise

    def check_retry(self, tokens: int, items: int) -> None:
        # A retry on one rank would put the sums out of step.
        raise VitpackError(f"{self.ops.device} ran out of memory; use more ranks") from None


class DataRunner(_TeamRunner):
    """Every rank decodes and computes its share of the items, and gets all results."""

    decodes_late = True

    def __init__(self, ops: Backend[Any], team: Team) -> None:
        super().__init__(ops, team)
        self.budget *= team.size * _ROUND_BATCHES

    def compute_shared(self, batch: list[Entry], task: Task) -> list[Entry]:
        good = [entry for entry in batch if not isinstance(entry[1], InputError)]
        ranks = share_out([task.cost(item) for _, item in good], self.team.size)
        own = [entry for entry, rank in zip(good, ranks, strict=True) if rank == self.team.rank]
        decoded = map_ahead(_decode, own, usable_cores(), lambda _: 0)
        cost = lambda entry: 0 if isinstance(entry[1], InputError) else task.cost(entry[1])  # noqa: E731
        started = [self.start(part, task) for part in batches(decoded, cost, self.ops.token_budget)]
        results = [(index, _moved(value, "cpu")) for part in started for index, value in part]
        found = dict(entry for part in self.team.gather(results) for entry in part)
        return [(index, _moved(found.get(index, item), self.ops.device)) for index, item in batch]


def share_out(costs: list[int], ranks: int) -> list[int]:
    """Each item's rank. The largest go first, each to the rank that has least so far."""
    loads, owners = [0] * ranks, [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        owners[item] = loads.index(min(loads))
        loads[owners[item]] += costs[item]
    return owners


def _decode(entry: Entry) -> Entry:
    return entry[0], entry[1].decode() if isinstance(entry[1], Undecoded) else entry[1]


def _moved(value: Any, device: str | torch.device) -> Any:
    if isinstance(value, tuple):
        return tuple(_moved(part, device) for part in value)
    # Copied, because a view pickles with all of its base.
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def _digest(item: object) -> object:
    match item:
        case Undecoded():
            return item.digest
        case Patches(values, grid):
            return grid, _digest(values)
        case Tokens(ids, visible, _, positions, embeddings):
            return hash((*ids, visible, *positions)), _digest(embeddings)
        case Tensor():
            return xxhash.xxh3_64_intdigest(item.cpu().contiguous().view(torch.uint8).numpy().data)
    return None
