"""Runs a model on all ranks of a process group.

Before each batch the ranks compare notes. A bad input or option is told at such a meeting, so that
all ranks raise and none is left waiting.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import xxhash
from torch import Tensor, distributed

from vitpack.backends.base import Backend
from vitpack.backends.hardware import usable_cores
from vitpack.errors import InputError, VitpackError
from vitpack.inputs.batching import batches, map_ahead
from vitpack.model.running import Done, Entry, Runner, Task, sort_out
from vitpack.model.streams import Undecoded
from vitpack.nn.patches import Patches
from vitpack.nn.text_tower import Tokens

_ROUND_BATCHES = 4  # for each rank: enough items to even out mixed sizes


class Team:
    def __init__(self, group: Any, device: str | torch.device) -> None:
        if not (distributed.is_available() and distributed.is_initialized()):
            raise VitpackError(
                "parallel= needs a process group: start the script with `torchrun "
                "--nproc-per-node N`, and call torch.distributed.init_process_group() first"
            )
        if distributed.get_rank(group) < 0:
            raise VitpackError("this process is not in the given group; only its members may load")
        self.group = group
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
        self.device = _own_gpu() if device == "auto" and torch.cuda.is_available() else device
        self._told: BaseException | None = None

    def gather(self, value: object) -> list[Any]:
        """Each rank's value. If any of them is an error, it is raised here on all."""
        values: list[Any] = [None] * self.size
        # NCCL sends from the current device. A rank whose own is wrong must still say so.
        on_gpu = str(self.device) in [f"cuda:{n}" for n in range(torch.cuda.device_count())]
        with torch.cuda.device(self.device) if on_gpu else nullcontext():
            distributed.all_gather_object(values, value, self.group)
        for rank, other in enumerate(values):
            if isinstance(other, VitpackError):
                reason = (
                    f"on rank {rank}: {other.reason if isinstance(other, InputError) else other}"
                )
                self._told = type(other)(reason, *other.args[1:])
                raise self._told
        return values

    def agree(self, what: object) -> None:
        values = self.gather(what)
        if odd := [rank for rank, value in enumerate(values) if value != values[0]]:
            self._told = InputError(
                f"rank {odd[0]} has other inputs or options than rank 0; every rank must make "
                "the same calls, with the same arguments, in the same order"
            )
            raise self._told

    def keep_quiet_about(self, error: Exception) -> None:
        self._told = error

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if error is not self._told:
                self.gather(error if isinstance(error, VitpackError) else VitpackError(repr(error)))
            raise


def _own_gpu() -> str:
    chosen = torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", 0))
    return f"cuda:{chosen % torch.cuda.device_count()}"


class TensorRunner(Runner):
    """Every rank computes every batch, on its slice of the weights."""

    def __init__(self, ops: Backend[Any], team: Team) -> None:
        super().__init__(ops)
        self.team = team
        ops.token_budget = self.budget = min(team.gather(ops.token_budget))

    def together(self) -> Any:
        return self.team.together()

    def agree(self, what: object) -> None:
        self.team.agree(what)

    def run(self, items: Iterable[Any], task: Task) -> Iterator[Done]:
        with self.together():
            for batch in self.cut(items, task, self.budget):
                self.agree((task.name, [_digest(item) for _, item in batch]))
                yield sort_out(self.compute_shared(batch, task), task)
            self.agree((task.name, "no more"))

    def compute_shared(self, batch: list[Entry], task: Task) -> list[Entry]:
        try:
            return list(self.start(batch, task))
        except Exception as error:
            self.team.keep_quiet_about(error)  # the others are in the middle of a sum
            raise

    def check_retry(self, tokens: int, items: int) -> None:
        # A retry on one rank would put the sums out of step.
        raise VitpackError(f"{self.ops.device} ran out of memory; use more ranks") from None


class DataRunner(TensorRunner):
    """Every rank decodes and computes its share of the items, and gets all results."""

    decodes_late = True
    check_retry = Runner.check_retry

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
    return (
        value.to(device, copy=True) if isinstance(value, Tensor) else value
    )  # a view pickles whole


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
