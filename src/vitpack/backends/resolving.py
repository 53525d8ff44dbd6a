"""From a user's `device` and `precision` to ones that this machine has."""

from typing import cast, get_args

import torch

from vitpack.backends.cpu.builds import BUILDS
from vitpack.backends.hardware import processor_has
from vitpack.errors import VitpackError, first_line
from vitpack.spec import Precision


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=device)
        probe.cpu()
    except Exception as error:  # each kind of device fails with an error of its own
        cause = first_line(error).split(". ")[0]
        raise VitpackError(f"the device '{device}' cannot be used ({cause}); try 'cpu'") from error
    return probe.device


def _computes_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and (processor_has("avx512_bf16") or processor_has("bf16"))


def resolve_precision(precision: str, device: torch.device, build: str | None) -> Precision:
    """`build` is that of the C++ core, if one is going to run."""
    if precision == "auto" and build:
        return BUILDS[build].auto
    if precision == "auto":
        return "bfloat16" if _computes_in_bfloat16(device) else "float32"
    if precision not in get_args(Precision):
        names = ", ".join(get_args(Precision))
        raise VitpackError(f"the precision {precision!r} is unknown; use auto, {names}")
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    if (precision == "fp8" and not has_fp8) or (precision == "float16" and device.type == "cpu"):
        cure = "int8 or auto" if precision == "fp8" else "bfloat16 or float32"
        raise VitpackError(f"the device '{device}' does not compute in {precision}; use {cure}")
    if precision == "bfloat16" and device.type == "cuda" and not _computes_in_bfloat16(device):
        raise VitpackError(f"the device '{device}' does not compute in bfloat16; use float16")
    return cast(Precision, precision)
