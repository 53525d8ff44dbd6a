"""Compares a tuned back end with the portable one, on a small packed batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitpack.backends.base import Backend, Dense, Norm, Rotary
from vitpack.backends.portable import PortableBackend
from vitpack.spec import Packing

_WIDTH, _HEAD_WIDTH = 128, 64
_BATCHES = ((5, 70, 21), (48, 48))  # mixed, then equal: one graph replays both
_BOUNDS = {"bfloat16": 0.02, "float16": 0.02, "fp8": 0.1}


def self_check(make: Callable[[], Backend[Any]]) -> str | None:
    """What is wrong, if anything is."""
    try:
        tuned = make()
        with torch.no_grad(), torch.autocast(tuned.device.type, enabled=False), tuned.selected():
            ours, expected = _block(tuned), _block(PortableBackend(tuned.device, tuned.precision))
            error = float(((ours - expected).norm(dim=1) / expected.norm(dim=1)).max())
    except Exception as failure:  # a missing compiler, an old driver, another release of Triton
        return f"{type(failure).__name__}: {failure}".strip().split("\n")[0]
    return None if error <= _BOUNDS[tuned.precision] else f"its relative error was {error:.2g}"


def _block(ops: Backend[Any]) -> Tensor:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def layer(outputs: int, **options: Any) -> Any:
        weight = random(outputs, _WIDTH) * _WIDTH**-0.5
        return ops.pack(Dense(weight, random(outputs) / 4, quantize=True, **options))

    qkv, up, down = (
        layer(3 * _WIDTH),
        layer(2 * _WIDTH, activation="silu", gated=True),
        layer(_WIDTH),
    )
    norm = Norm((1 + random(_WIDTH) / 4).to(ops.device), (random(_WIDTH) / 4).to(ops.device), 1e-5)

    def blocks(x: Tensor, packing: Packing, rotary: Rotary | None) -> list[Tensor]:
        q, k, v = ops.linear(x, qkv, norm).chunk(3, dim=1)
        attended = ops.attention(q, k, v, packing, _HEAD_WIDTH, _HEAD_WIDTH**-0.5, rotary)
        return [ops.project(ops.linear(attended, up, norm), down, onto=x)]

    results = []
    for lengths in _BATCHES:
        x, angles = (random(sum(lengths), w).to(ops.device) for w in (_WIDTH, _HEAD_WIDTH // 2))
        packing, rotary = Packing(lengths, lengths, lengths), Rotary(angles.cos(), angles.sin())
        results += blocks(x / 8, packing, rotary)
        results += ops.run_blocks(blocks, blocks, x / 8, packing, rotary, _HEAD_WIDTH)
    return torch.cat(results)
