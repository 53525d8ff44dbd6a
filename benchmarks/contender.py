"""One side of `baseline.py`. It runs the workloads that it is asked for, with any vitpack."""

import json
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

import vitpack
from vitpack.backends import choose_backend
from vitpack.spec import Packing

TOKENS, HEADS, HEAD_DIM = 4096, 16, 64


@cache
def _model(precision: str) -> Any:
    return vitpack.load(sys.argv[1], device="cpu", precision=precision, towers=["image"])


@cache
def _workload(kind: str, precision: str, count: int) -> Callable[[], Any]:
    if kind == "images":
        images = list(np.load(sys.argv[2])[:count])
        return lambda: _model(precision).embed_images(images)
    ops = choose_backend("cpu", precision).backend
    operands = np.random.default_rng(0).standard_normal((3, TOKENS, HEADS * HEAD_DIM), np.float32)
    return lambda: ops.attention(*operands, Packing(*[(TOKENS,)] * 3), HEAD_DIM, HEAD_DIM**-0.5)


for line in sys.stdin:
    run = _workload(*json.loads(line))
    start = time.perf_counter()
    run()
    print(time.perf_counter() - start, flush=True)
