"""What the back ends on PyTorch share: tensors as their arrays."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vitpack.arrays.dtypes import HostArray
from vitpack.arrays.interop import Array, to_torch, torch_dtype
from vitpack.backends.base import FEATURE_DTYPES, Backend, Layer
from vitpack.spec import Precision
from vitpack.system.hardware import is_default_over_quota, usable_cores

# PyTorch encodes all of a process's work for MPS into one command buffer, which has no lock.
_MPS_TURN = threading.RLock()


def taking_turns(device: torch.device) -> AbstractContextManager[Any]:
    return _MPS_TURN if device.type == "mps" else nullcontext()


@cache
def processor_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def has_fast_bfloat16() -> bool:
    """On Arm, PyTorch reaches the instructions only through oneDNN, which its macOS builds lack."""
    if processor_has("avx512_bf16"):
        return True
    onednn = processor_has("bf16") and torch.backends.mkldnn.is_available()
    return bool(onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class TorchBackend(Backend[Layer]):
    out_of_memory = (torch.OutOfMemoryError,)

    def __init__(self, device: torch.device, precision: Precision) -> None:
        super().__init__(str(device), precision)
        self.device, self.dtype = device, torch_dtype(FEATURE_DTYPES[precision])

    def describe_device(self) -> str:
        if self.device.type != "cuda":
            return self.device_name
        return f"{self.device}, {torch.cuda.get_device_name(self.device)}"

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Shields a computation from the caller's autograd and autocast, and on MPS its threads."""
        if self.device.type == "cpu" and is_default_over_quota(torch.get_num_threads()):
            # Not put back afterwards: each change rebuilds a thread pool and oneDNN's cache.
            torch.set_num_threads(usable_cores())
        autocasts = torch.amp.is_autocast_available(self.device.type)
        plain = torch.autocast(self.device.type, enabled=False) if autocasts else nullcontext()
        with taking_turns(self.device), torch.no_grad(), plain:
            yield

    def upload(self, parts: Sequence[Array]) -> Tensor:
        return torch.cat([to_torch(part).to(self.device) for part in parts])

    def download(self, rows: Tensor) -> Iterable[HostArray]:
        return rows.cpu().numpy()

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(list(parts), axis)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(torch_dtype(dtype), copy=True, memory_format=torch.contiguous_format)

    def lookup(self, table: HostArray) -> Callable[[Tensor], Tensor]:
        rows = to_torch(table).to(self.device)
        return lambda indices: rows[indices].float()
