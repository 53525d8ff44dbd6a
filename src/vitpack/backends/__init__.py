"""Chooses the back end for a device and a precision. PyTorch is imported only if it will run."""

import os
import warnings
from typing import cast, get_args

from vitpack.arguments import setting
from vitpack.arrays.interop import has_torch, require_torch
from vitpack.backends.base import Choice
from vitpack.backends.cpu import amx
from vitpack.backends.cpu.backend import CpuBackend
from vitpack.backends.cpu.builds import BUILDS
from vitpack.backends.cpu.library import Core, library_path, usable_builds
from vitpack.errors import VitpackError
from vitpack.spec import Precision
from vitpack.system.hardware import may_have_gpu

_CORE_PRECISIONS = ("float32", "bfloat16", "int16", "int8")


def choose_backend(device: object, precision: str, fits_float16: bool = True) -> Choice:
    """`auto` is never float16 for a model that does not fit it."""
    if precision not in ("auto", *get_args(Precision)):
        names = ", ".join(get_args(Precision))
        raise VitpackError(f"the precision {precision!r} is unknown; use auto, {names}")
    where = _resolve_device(device)
    if setting("VITPACK_BACKEND", ("torch",)):
        return _portable(where, precision, "VITPACK_BACKEND=torch is set")
    if where.startswith("cuda"):
        from vitpack.backends.pytorch.choosing import for_cuda

        choice = for_cuda(where, precision)
        overflows = choice.backend.precision == "float16" and not fits_float16
        return for_cuda(where, "float32") if overflows and precision == "auto" else choice
    if where != "cpu":
        return _portable(where, precision, f"there are no kernels of ours for {where}")
    build, reason = _choose_build()
    if build is None:
        return _portable(where, precision, reason)

    how = BUILDS[build].auto if precision == "auto" else cast(Precision, precision)
    if how not in _CORE_PRECISIONS:
        cure = "int8 or auto" if how == "fp8" else "bfloat16 or float32"
        raise VitpackError(f"the device 'cpu' does not compute in {how}; use {cure}")
    # oneDNN is tuned for AMX, and our own bfloat16 has not been timed against it.
    if how == "bfloat16" and build == "amx" and not os.environ.get("VITPACK_ISA") and has_torch():
        from vitpack.backends.pytorch.choosing import for_amx

        if detour := for_amx():
            return detour
    return Choice(CpuBackend(Core(library_path(build)), build, how), reason)


def _resolve_device(device: object) -> str:
    if device in ("cpu", "cpu:0") or (device == "auto" and not (may_have_gpu() and has_torch())):
        return "cpu"
    require_torch(f"the device '{device}'")
    from vitpack.backends.pytorch.choosing import automatic_device, resolve_device

    if device != "auto":
        return str(resolve_device(device))
    found, obstacle = automatic_device()
    if obstacle:
        warnings.warn(f"the CPU is used and not the GPU, since {obstacle}", stacklevel=2)
    return found


def _choose_build() -> tuple[str | None, str]:
    usable, why_none = usable_builds()
    forced = setting("VITPACK_ISA", tuple(BUILDS))
    if forced and forced not in usable:
        raise VitpackError(
            f"VITPACK_ISA={forced} cannot run here; unset it. "
            f"Available: {', '.join(usable) or f'none, as {why_none}'}"
        )
    if not usable:
        return None, why_none
    if (build := forced or usable[-1]) == "amx" and (fault := amx.find_fault(usable[-2])):
        if forced:
            raise VitpackError(f"VITPACK_ISA=amx cannot run here, as {fault}; unset it")
        return usable[-2], f"this processor has AMX, but {fault}"
    if forced:
        return build, f"VITPACK_ISA={forced} is set"
    return build, "it is the best build that this processor runs"


def _portable(device: str, precision: str, reason: str) -> Choice:
    require_torch(f"{reason}, and the portable back end")
    from vitpack.backends.pytorch.choosing import portable

    return Choice(portable(device, precision), reason)
