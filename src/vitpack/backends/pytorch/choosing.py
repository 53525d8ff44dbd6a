"""Chooses among the back ends on PyTorch."""

import warnings
from collections.abc import Callable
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
    if precision in ("float32", "int16", "int8"):
        reason = f"the tuned CUDA path has no {precision}"
    elif torch.version.hip or torch.cuda.get_device_capability(device) < (9, 0):
        # The kernels build for older ones too, but into scalar loads that spill registers.
        reason = "the tuned CUDA path needs an NVIDIA GPU of compute capability 9.0 or more"
    elif find_spec("triton") is None:
        reason = "the tuned CUDA path needs Triton, which is not installed"
    else:
        return checked(partial(_tuned_cuda, device, precision, graphs), device, precision, graphs)
    return Choice(PortableBackend(device, precision), reason)


def _tuned_cuda(device: torch.device, precision: Precision, graphs: bool) -> TorchBackend[Any]:
    from vitpack.backends.cuda.backend import CudaBackend
    from vitpack.backends.cuda.device_calls import DeviceCalls

    return CudaBackend(device, precision, DeviceCalls(device), graphs)


def checked(
    make: Callable[[], TorchBackend[Any]], device: torch.device, precision: Precision, graphs: bool
) -> Choice:
    """The tuned back end if it passes its self-check, which runs once for each setting."""
    if (key := (device, precision, graphs)) not in _CHECKED:
        _CHECKED[key] = find_fault(make)
    if (problem := _CHECKED[key]) is None:
        return Choice(make(), f"it passed its self-check, {'with' if graphs else 'without'} graphs")
    reason = f"the tuned CUDA path failed its self-check ({problem})"
    warnings.warn(f"{reason}, so the slower portable back end runs", stacklevel=2)
    return Choice(PortableBackend(device, precision), reason)
