"""vitpack's share of the most operations a second that the cores can do."""

import ctypes
import subprocess
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers as hf

import vitpack
from benchmarks.harness import RESULTS, SIGLIP, block_operations, interleave, table
from vitpack.backends.cpu import abi, library
from vitpack.backends.hardware import compute_threads


def build() -> Any:
    best = library.usable_instruction_sets()[0][-1]
    RESULTS.mkdir(parents=True, exist_ok=True)
    built = RESULTS.resolve() / "limit.so"
    flags = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    flags += [f"-I{Path(library.__file__).parent / 'core'}", f'-DCORE_SOURCE="{best}.cpp"']
    subprocess.run(["g++", *flags, Path(__file__).with_suffix(".cpp"), "-o", built], check=True)
    measure = ctypes.CDLL(str(built)).vitpack_limit
    measure.restype = ctypes.c_double
    return measure


measure, pixels, rows = build(), torch.randn(16, 3, 224, 224), []
work = len(pixels) * block_operations(hf.AutoConfig.from_pretrained(SIGLIP).vision_config, 196)
for precision, code in abi.PRECISIONS.items():
    model = vitpack.load(SIGLIP, device="cpu", precision=precision, towers=["image"])
    limits, rates = [], []
    for _ in range(3):  # by turns, since a shared machine's speed drifts
        limits.append(max(measure(code, compute_threads()) for _ in range(3)))
        run = {"model": partial(model.embed_images, pixel_values=pixels)}
        rates.append(work / interleave(run, 1, warm_up=False)[0]["model"])
    rows.append([precision, f"{median(limits) / 1e9:.0f}", f"{median(rates) / median(limits):.0%}"])
table("The cores' limit", ["Precision", "Limit, billion operations/s", "vitpack's share"], rows)
