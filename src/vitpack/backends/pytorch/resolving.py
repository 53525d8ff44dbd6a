"""From a user's `device` and `precision` to ones that this machine has."""

from typing import Any, cast

import torch

from vitpack.backends.pytorch.base import has_fast_bfloat16, taking_turns
from vitpack.errors import VitpackError, first_line
from vitpack.spec import Precision


def resolve_device(device: Any) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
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
