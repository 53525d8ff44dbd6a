"""Chooses a device and a precision that this machine has, and a back end on PyTorch for them."""

import sys
import warnings
from functools import partial
from importlib.util import find_spec
from typing import Any, cast

import torch

from vitpack.arguments import setting
from vitpack.backends.base import Choice
from vitpack.backends.pytorch.base import (
    TorchBackend,
    has_fast_bfloat16,
    processor_has,
    taking_turns,
)
from vitpack.backends.pytorch.onednn import OneDnnBackend, onednn_runs
from vitpack.backends.pytorch.portable import PortableBackend
from vitpack.backends.pytorch.self_check import find_fault
from vitpack.errors import VitpackError, first_line
from vitpack.spec import Precision
from vitpack.system.hardware import has_nvidia_driver_for_windows

_CHECKED: dict[object, str | None] = {}


def automatic_device() -> tuple[str, str]:
    """Also returns why a GPU that is present is not used."""
    if not torch.cuda.is_available():
        lacks_cuda = sys.platform == "win32" and torch.version.cuda is None
        if lacks_cuda and has_nvidia_driver_for_windows():
            return "cpu", "this PyTorch has no CUDA, as is usual on Windows; install a CUDA build"
        return "cpu", ""
    try:
        return str(resolve_device("cuda")), ""
    except VitpackError as error:
        if "no kernel image" not in str(error.__cause__):
            raise
    major, minor = torch.cuda.get_device_capability()
    return "cpu", (
        f"this PyTorch has no kernels for the {torch.cuda.get_device_name()}; "
        f"install a build that has them for compute capability {major}.{minor}"
    )


def resolve_device(device: Any) -> torch.device:
    try:
        with taking_turns(torch.device(device)):
            probe = torch.zeros(1, device=device)
            probe.cpu()
    except Exception as error:  # each kind of device fails with an error of its own
        cause = first_line(error).split(". ")[0]
        raise VitpackError(f"the device '{device}' cannot be used ({cause}); try 'cpu'") from error
    return probe.device


def _computes_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and has_fast_bfloat16()


def resolve_precision(precision: str, device: torch.device) -> Precision:
    if precision == "auto":
        return "bfloat16" if _computes_in_bfloat16(device) else "float32"
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    if (precision == "fp8" and not has_fp8) or (precision == "float16" and device.type == "cpu"):
        cure = "int8 or auto" if precision == "fp8" else "bfloat16 or float32"
        raise VitpackError(f"the device '{device}' does not compute in {precision}; use {cure}")
    if precision == "bfloat16" and device.type == "cuda" and not _computes_in_bfloat16(device):
        raise VitpackError(f"the device '{device}' does not compute in bfloat16; use float16")
    return cast(Precision, precision)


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
