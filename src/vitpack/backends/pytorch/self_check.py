"""Compares a tuned back end with the portable one, on a small packed batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitpack.backends.base import Dense, Norm, Replays, Rotary
from vitpack.backends.pytorch.base import TorchBackend
from vitpack.backends.pytorch.portable import PortableBackend
from vitpack.errors import first_line
from vitpack.interop import to_numpy
from vitpack.spec import Packing

_WIDTH, _HEAD_WIDTH, _MLP_WIDTH = 144, 72, 1080  # none fills a tile
_LARGE_BATCH = (700, 900)
_SMALL_BATCHES = ((5, 70, 21), (48, 48))  # mixed, then equal: one graph replays both
_BOUNDS = {"bfloat16": 0.03, "float16": 0.02, "fp8": 0.1}


def find_fault(make: Callable[[], TorchBackend[Any]]) -> str | None:
    """What is wrong, if anything is."""
    try:
        tuned = make()
        with tuned.computing():
            ours, expected = (
                _exercise(tuned),
                _exercise(PortableBackend(tuned.device, tuned.precision)),
            )
            error = float(((ours - expected).norm(dim=1) / expected.norm(dim=1)).max())
    except Exception as failure:  # a missing compiler, an old driver, another release of Triton
        return f"{type(failure).__name__}: {first_line(failure)}"
    return None if error <= _BOUNDS[tuned.precision] else f"its relative error was {error:.2g}"


def _exercise(ops: TorchBackend[Any]) -> Tensor:
    """Each kind of product, in both sizes of tile, and each kind of attention."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(ops.device)

    def layer(outputs: int, inputs: int = _WIDTH, **options: Any) -> Any:
        weight = random(outputs, inputs) * inputs**-0.5
        return ops.pack(
            Dense(to_numpy(weight), to_numpy(random(outputs) / 4), quantize=True, **options)
        )

    qkv, down = layer(3 * _WIDTH), layer(_WIDTH, _MLP_WIDTH)
    gated, plain = (
        layer(2 * _MLP_WIDTH, activation="silu", gated=True),
        layer(_MLP_WIDTH, activation="gelu_tanh"),
    )
    norm, rms = (Norm(1 + random(_WIDTH) / 4, bias, 1e-5) for bias in (random(_WIDTH) / 4, None))

    def blocks(x: Tensor, packing: Packing, rotary: Rotary | None) -> list[Tensor]:
        q, k, v = ops.linear(x, qkv, norm).chunk(3, dim=1)
        attended = ops.attention(q, k, v, packing, _HEAD_WIDTH, _HEAD_WIDTH**-0.5, rotary)
        hidden = (
            ops.linear(attended, plain, norm)
            if packing.causal
            else ops.linear(attended, gated, rms)
        )
        return [ops.output_linear(hidden, down, residual=x)]

    results = []
    for lengths, causal in [
        *((lengths, False) for lengths in _SMALL_BATCHES),
        (_LARGE_BATCH, True),
    ]:
        x, angles = random(sum(lengths), _WIDTH), random(sum(lengths), _HEAD_WIDTH // 2)
        packing, rotary = (
            Packing(lengths, lengths, lengths, causal),
            Rotary(angles.cos(), angles.sin()),
        )
        results += blocks(x / 8, packing, rotary)
        if isinstance(ops, Replays):
            results += ops.replay(blocks, blocks, x / 8, packing, rotary, _HEAD_WIDTH)
        else:
            results += blocks(x / 8, packing, rotary)
        one_query, queries = (
            Packing(lengths, lengths, (1,) * len(lengths)),
            random(len(lengths), _WIDTH),
        )
        results.append(ops.attention(queries, x, x, one_query, _HEAD_WIDTH, 0.1))
        results.append(ops.pool(queries, x, packing, 0.1))
    rows = torch.cat([result.float() for result in results])
    return torch.from_numpy(np.array(list(ops.download(rows))))
