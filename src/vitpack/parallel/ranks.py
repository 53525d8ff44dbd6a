"""The ranks of a process group, and the collectives that keep them in step.

Before each batch the ranks exchange a digest of it. A rank with a bad input or option sends its
error instead, so that all ranks raise and none is left waiting.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import distributed

from vitpack.arrays.interop import Array, to_torch
from vitpack.errors import InputError, VitpackError


class Ranks:
    def __init__(self, group: Any, device: Any) -> None:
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
                reason = other.reason if isinstance(other, InputError) else other
                self._told = type(other)(f"on rank {rank}: {reason}", *other.args[1:])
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

    def sum(self, term: Array) -> Array:
        """All-reduces `term` in place."""
        distributed.all_reduce(to_torch(term), group=self.group)
        return term

    @contextmanager
    def alone(self) -> Iterator[None]:
        """An error in this block is not sent to the other ranks, which would not be listening."""
        try:
            yield
        except Exception as error:
            self._told = error
            raise

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in this block is raised on every rank."""
        try:
            yield
        except Exception as error:
            if error is not self._told:
                self.gather(error if isinstance(error, VitpackError) else VitpackError(repr(error)))
            raise


def _own_gpu() -> str:
    chosen = torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", 0))
    return f"cuda:{chosen % torch.cuda.device_count()}"
