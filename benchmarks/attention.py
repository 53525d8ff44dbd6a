"""Attention alone, on one long item, beside PyTorch's and the cores' peak."""

import statistics

import torch
from torch.nn import functional

from benchmarks.harness import cosines, interleave, peak, table
from vitpack.backends import choose_backend
from vitpack.spec import Packing

TOKENS, HEADS, WIDTH = 4096, 16, 64

torch.manual_seed(0)
operands, packing = torch.randn(3, TOKENS, HEADS * WIDTH), Packing(*[(TOKENS,)] * 3)
heads = [x.view(1, TOKENS, HEADS, WIDTH).transpose(1, 2).contiguous() for x in operands]
peaks: dict[str, list[float]] = {"float32": [], "int16": []}


def ours(precision: str) -> object:
    ops = choose_backend("cpu", precision).backend
    return lambda: ops.attention(*operands.numpy(), packing, WIDTH, WIDTH**-0.5)


runs = {
    "PyTorch float32": lambda: functional.scaled_dot_product_attention(*heads),
    **{f"vitpack {precision}": ours(precision) for precision in peaks},
    "peaks": lambda: [found.append(peak(precision)) for precision, found in peaks.items()],
}
seconds, results = interleave(runs, 7)
del seconds["peaks"]
exact = results["PyTorch float32"] = results["PyTorch float32"][0].transpose(0, 1).flatten(1)
operations, rows = 4 * TOKENS**2 * HEADS * WIDTH, []
for name, taken in seconds.items():
    share = operations / taken / statistics.median(peaks[name.split()[1]])
    rows.append(
        [name, f"{taken:.3f}", f"{share:.0%}", f"{cosines(results[name], exact).min():.6f}"]
    )
table(f"Attention, {TOKENS} tokens", ["Engine", "Seconds", "Share of peak", "Worst cosine"], rows)
