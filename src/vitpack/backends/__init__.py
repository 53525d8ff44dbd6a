"""Chooses the back end for a device and a precision."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from vitpack.backends.base import Backend
from vitpack.backends.cpu.backend import CpuBackend
from vitpack.backends.cpu.builds import BUILDS
from vitpack.backends.cpu.library import Core, library_path, usable_instruction_sets
from vitpack.backends.hardware import processor_has
from vitpack.backends.onednn import OneDnnBackend, onednn_runs
from vitpack.backends.portable import PortableBackend
from vitpack.backends.resolving import resolve_device, resolve_precision
from vitpack.backends.self_check import find_fault
from vitpack.errors import VitpackError
from vitpack.spec import Precision

_CHECKED: dict[object, str | None] = {}


class Choice(NamedTuple):
    backend: Backend[Any]
    reason: str


def choose_backend(device: str | torch.device, precision: str) -> Choice:
    where = resolve_device(device)
    if _setting("VITPACK_BACKEND", ("torch",)):
        build, reason = None, "VITPACK_BACKEND=torch is set"
    elif where.type == "cuda":
        return _cuda(where, resolve_precision(precision, where, None))
    elif where.type != "cpu":
        build, reason = None, f"there are no kernels of ours for {where.type}"
    else:
        build, reason = _choose_build()
    how = resolve_precision(precision, where, build)
    if build is None:
        return Choice(_portable(where, how), reason)
    has_amx = processor_has("amx_bf16") and not os.environ.get("VITPACK_ISA")
    if how == "bfloat16" and has_amx and onednn_runs(how):
        return Choice(OneDnnBackend(where, how), "this processor has AMX, which oneDNN uses")
    return Choice(_core(build, how), reason)


def _choose_build() -> tuple[str | None, str]:
    usable, why_none = usable_instruction_sets()
    if forced := _setting("VITPACK_ISA", tuple(BUILDS)):
        if forced not in usable:
            raise VitpackError(
                f"VITPACK_ISA={forced} cannot run here; unset it. "
                f"Available: {', '.join(usable) or f'none, as {why_none}'}"
            )
        return forced, f"VITPACK_ISA={forced} is set"
    if not usable:
        return None, why_none
    return usable[-1], "it is the best build that this processor runs"


def _cuda(device: torch.device, precision: Precision) -> Choice:
    graphs = _setting("VITPACK_CUDA_GRAPHS", ("0", "1")) == "1"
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


def _tuned_cuda(device: torch.device, precision: Precision, graphs: bool) -> Backend[Any]:
    from vitpack.backends.cuda.backend import CudaBackend
    from vitpack.backends.cuda.device_calls import DeviceCalls

    return CudaBackend(device, precision, DeviceCalls(device), graphs)


def checked(
    make: Callable[[], Backend[Any]], device: torch.device, precision: Precision, graphs: bool
) -> Choice:
    """The tuned back end if it passes its self-check, which runs once for each setting."""
    if (key := (device, precision, graphs)) not in _CHECKED:
        _CHECKED[key] = find_fault(make)
    if (problem := _CHECKED[key]) is None:
        return Choice(make(), f"it passed its self-check, {'with' if graphs else 'without'} graphs")
    reason = f"the tuned CUDA path failed its self-check ({problem})"
    warnings.warn(f"{reason}, so the slower portable back end runs", stacklevel=2)
    return Choice(PortableBackend(device, precision), reason)


def _core(instruction_set: str, precision: Precision) -> CpuBackend:
    return CpuBackend(Core(library_path(instruction_set)), instruction_set, precision)


def _portable(device: torch.device, precision: Precision) -> PortableBackend:
    if device.type == "cpu" and processor_has("avx2") and onednn_runs(precision):
        return OneDnnBackend(device, precision)
    return PortableBackend(device, precision)


def _setting(name: str, choices: tuple[str, ...]) -> str:
    value = os.environ.get(name, "")
    if value and value not in choices:
        raise VitpackError(f"{name}={value} is unknown; unset it, or use {' or '.join(choices)}")
    return value
