"""Compares a tuned back end with the portable one, on a few small packed batches.

This decides whether the back end is used at all. The builds of kernels that a model's own shapes
need are checked as they are met, in `cuda/checked.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitpack.arrays.interop import to_numpy
from vitpack.backends.base import Dense, Norm, Rotary
from vitpack.backends.pytorch.base import TorchBackend
from vitpack.backends.pytorch.portable import PortableBackend
from vitpack.errors import first_line
from vitpack.spec import Packing

_WIDTH, _HEAD_DIM, _MLP_WIDTH = 144, 72, 1080  # none fills a tile
_TOKEN_BUDGET = 200
_BATCHES = (
    Packing((5, 70, 21), (5, 70, 21), (5, 70, 21)),
    Packing((48, 48), (48, 48), (48, 48)),  # one graph replays this and the first
    Packing((9, 30), (4, 29), (9, 30)),  # with padding
    Packing((9, 30), (9, 30), (9, 30), causal=True),
    Packing((90, 90), (90, 90), (90, 90)),  # full, which gets dense attention
    Packing((90, 90), (90, 90), (90, 90), causal=True),
)
BOUNDS = {"bfloat16": 0.03, "float16": 0.02, "int8": 0.05, "fp8": 0.1}


def find_fault(make: Callable[[], TorchBackend[Any]]) -> str | None:
    """What is wrong, if anything is."""
    try:
        tuned = make()
        tuned.token_budget = _TOKEN_BUDGET
        with tuned.computing():
            portable = PortableBackend(tuned.device, tuned.precision)
            pairs = zip(_exercise(tuned), _exercise(portable), strict=True)
            problems = (mismatch(*pair, BOUNDS[tuned.precision]) for pair in pairs)
            return next(filter(None, problems), None)
    except Exception as failure:  # a missing compiler, an old driver, another release of Triton
        return describe_failure(failure)


def describe_failure(failure: Exception) -> str:
    return f"{type(failure).__name__}: {first_line(failure)}"


def mismatch(ours: Tensor, expected: Tensor, bound: float) -> str | None:
    """Judges the worst row, against its own length or the usual one, whichever is more."""
    lengths = expected.float().norm(dim=1)
    lengths = lengths.maximum(lengths.mean()).clamp_min(1e-30)
    error = float(((ours.float() - expected.float()).norm(dim=1) / lengths).max())
    return None if error <= bound else f"its relative error was {error:.2g}"


def _exercise(ops: TorchBackend[Any]) -> list[Tensor]:
    """Each kind of matmul and of attention, a replay, and the copies both ways."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return ops.upload([values])

    def layer(outputs: int, inputs: int = _WIDTH, **options: Any) -> Any:
        weight = random(outputs, inputs) * inputs**-0.5
        return ops.pack(
            Dense(to_numpy(weight), to_numpy(random(outputs) / 4), quantize=True, **options)
        )

    qkv, output, down = layer(3 * _WIDTH), layer(_WIDTH), layer(_WIDTH, _MLP_WIDTH)
    gated = layer(2 * _MLP_WIDTH, activation="silu", gated=True)
    plain = layer(_MLP_WIDTH, activation="gelu_tanh")
    norm, rms = (Norm(1 + random(_WIDTH) / 4, bias, 1e-5) for bias in (random(_WIDTH) / 4, None))

    def blocks(x: Tensor, packings: Sequence[Packing], rotaries: Sequence[Rotary]) -> list[Tensor]:
        (packing,), (rotary,) = packings, rotaries
        q, k, v = ops.linear(x, qkv, norm).chunk(3, dim=1)
        attended = ops.attention(q, k, v, packing, _HEAD_DIM, _HEAD_DIM**-0.5, rotary)
        stream = ops.add_linear(attended, output, x)
        up = (plain, norm) if packing.causal else (gated, rms)
        return [ops.flush_residual(ops.add_linear(ops.linear(stream, *up), down, stream))]

    results = []
    for packing in _BATCHES:
        rows, count = sum(packing.lengths), len(packing.lengths)
        x, angles = random(rows, _WIDTH), random(rows, _HEAD_DIM // 2)
        rotary = Rotary(angles.cos(), angles.sin())
        results += blocks(x / 8, [packing], [rotary])
        results += ops.replay(blocks, blocks, x / 8, [packing], [rotary], _HEAD_DIM)
        one_query = Packing(packing.lengths, packing.kv_lengths, (1,) * count)
        queries = random(count, _WIDTH)
        results.append(ops.attention(queries, x, x, one_query, _HEAD_DIM, 0.1))
        results.append(ops.pool(queries, x, replace(packing, causal=False), 0.1))
    return [torch.from_numpy(np.array(list(ops.download(rows.float())))) for rows in results]
