"""Chooses among the back ends on PyTorch."""

import warnings
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from vitpack.backends.base import Choice
from vitpack.backends.pytorch.base import TorchBackend, processor_has
from vitpack.backends.pytorch.onednn import OneDnnBackend, onednn_runs
from vitpack.backends.pytorch.portable import PortableBackend
from vitpack.backends.pytorch.resolving import resolve_precision
from vitpack.backends.pytorch.self_check import find_fault
from vitpack.backends.settings import setting
from vitpack.spec import Precision

_CHECKED: dict[object, str | None] = {}


def portable(device_name: str, asked: str) -> PortableBackend:
    device = torch.device(device_name)
    precision = resolve_precision(asked, device)
    if device.type == "cpu" and processor_has("avx2") and onednn_runs(precision):
        return OneDnnBackend(device, precision)
    return PortableBackend(device, precision)


def for_amx() -> Choice | None:
    if not onednn_runs("bfloat16"):
        return None
    backend = OneDnnBackend(torch.device("cpu"), "bfloat16")
    return Choice(backend, "this processor has AMX, which oneDNN uses")


def for_cuda(device_name: str, asked: str) -> Choice:
    device = torch.device(device_name)
    precision = resolve_precision(asked, device)
    graphs = setting("VITPACK_CUDA_GRAPHS", ("0", "1")) == "1"
    # Without bfloat16, only the tuned path makes `auto` float16; what stands in for it is exact.
    tuned: Precision = "float16" if asked == "auto" and precision == "float32" else precision
    if tuned in ("float32", "int16"):
        reason = f"the tuned CUDA path has no {precision}"
    elif torch.version.hip or torch.cuda.get_device_capability(device) < (7, 5):
        reason = "the tuned CUDA path needs an NVIDIA GPU of compute capability 7.5 or more"
    elif find_spec("triton") is None:
        reason = "the tuned CUDA path needs Triton, which is not installed"
    else:
        make = partial(_tuned_cuda, device, tuned, graphs)
        if (key := (device, tuned, graphs)) not in _CHECKED:
            _CHECKED[key] = find_fault(partial(make, trials=False))
        if (problem := _CHECKED[key]) is None:
            how = "with" if graphs else "without"
            return Choice(make(), f"it passed its self-check, {how} graphs")
        reason = f"the tuned CUDA path failed its self-check ({problem})"
        warnings.warn(f"{reason}, so the slower portable back end runs", stacklevel=2)
    return Choice(PortableBackend(device, precision), reason)


def _tuned_cuda(
    device: torch.device, precision: Precision, graphs: bool, trials: bool = True
) -> TorchBackend[Any]:
    from vitpack.backends.cuda.backend import CudaBackend
    from vitpack.backends.cuda.device_calls import DeviceCalls

    return CudaBackend(device, precision, DeviceCalls(device), graphs, trials)
