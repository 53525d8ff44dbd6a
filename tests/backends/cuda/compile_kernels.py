"""Builds the kernels for each kind of GPU, as the back end launches them. That needs no GPU.

It fails if a build spills registers, needs more shared memory than the card has, or multiplies
without tensor cores. `--quick` builds each kernel for one card; else name targets, such as 75.
"""

import os

os.environ["TRITON_INTERPRET"] = "0"

import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from math import inf
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from vitpack.backends.base import Dense, Norm, Rotary
from vitpack.backends.cuda import paths
from vitpack.backends.cuda.layers import CudaLayer

# The most that a block may have, in KiB.
SHARED = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


class Tower(NamedTuple):
    width: int
    mlp_width: int
    head_dim: int
    activation: str
    gated: bool = False
    rms: bool = False


TOWERS = [
    Tower(1152, 4304, 72, "gelu_tanh"),  # So400m
    Tower(1024, 4096, 64, "quick_gelu"),  # CLIP L
    Tower(1280, 3420, 80, "silu", gated=True, rms=True),  # Qwen2.5-VL
    Tower(3200, 12800, 128, "gelu", rms=True),  # InternViT-6B, the widest
    Tower(192, 768, 64, "gelu"),  # ViT tiny, whose depth is no multiple of 128
]


class Card:
    """For Triton's driver."""

    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return GPUTarget("cuda", self.target, 32)

    def get_current_device(self):
        return self.target

    def get_current_stream(self, device):
        return 0


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def layer(path, precision, outputs, inputs, activation=None, gated=False, quantize=True):
    outputs *= 1 + gated
    dense = Dense(empty(outputs, inputs), empty(outputs), activation, gated, quantize)
    return CudaLayer.of(dense, torch.device("meta"), precision, path.dtype)


def run_block(path, precision, tower):
    width, x = tower.width, empty(300, tower.width)
    narrow, norm = x.to(path.dtype), Norm(empty(width), None if tower.rms else empty(width), 1e-6)
    up = layer(path, precision, tower.mlp_width, width, tower.activation, tower.gated)
    down = layer(path, precision, width, tower.mlp_width)
    qkv = layer(path, precision, 3 * width, width)
    path.norm(x, norm)
    q, k, _ = path.linear(x, qkv, norm).chunk(3, dim=1)
    path.rope(q, k, Rotary(*empty(2, 300, tower.head_dim // 2)))
    hidden = path.linear(x, up, norm, narrow if isinstance(path, paths.CublasPath) else None)
    path.output_linear(hidden, down, x)
    if tower == TOWERS[0]:  # the patches, and a head
        path.output_linear(empty(300, 588), layer(path, precision, width, 588, quantize=False), x)
        path.output_linear(x, layer(path, precision, 512, width, quantize=False))
        path.output_linear(x, layer(path, precision, width, width))


def everything(target):
    precisions = ["float16", "int8", "bfloat16", "fp8"][: 2 + (target >= 80) + (target >= 90)]
    for precision in precisions:
        path = paths.choose_path(divmod(target, 10), precision)
        for tower in TOWERS[:1] if precision == "float16" and target >= 80 else TOWERS:
            for large_from in (inf, 0):
                run_block(replace(path, large_from=large_from), precision, tower)


def quick(target):
    """Small builds, which take the least time."""
    path = paths.choose_path(divmod(target, 10), precision := {80: "int8"}.get(target, "float16"))
    x = empty(8, 64, dtype=path.dtype)
    path.linear(x, layer(path, precision, 64, 64, "silu", gated=True))
    if target == 75:
        path.rope(x, x, Rotary(*empty(2, 8, 32)))


def hoppers_matmul(target):
    path = paths.choose_path((9, 0), "float16")
    path.linear(empty(32768, 1024, dtype=path.dtype), layer(path, "float16", 4096, 1024, "silu"))


def amperes_product(target):
    path = replace(paths.choose_path((8, 0), "int8"), dtype=torch.float16)
    path.linear(empty(300, 1024), layer(path, "int8", 1024, 1024))


def measure(target, kernel, options):
    """Its name, registers, shared memory, and what is wrong with it."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    used = {name: int(size) for name, size in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    ptx, shared, spilled = kernel.asm["ptx"], kernel.metadata.shared, used["STACK"] + used["LOCAL"]
    if b"__cuda_syscall_cp_async_bulk" in kernel.asm["cubin"]:  # fp8 on sm_120
        spilled -= 8  # that call's last argument goes on the stack
    in_int8 = kernel.name == "prepare_rows" and kernel.src.signature["results"] == "*i8"
    # ptxas may fuse a product and a sum unless they name their rounding.
    fuses = options["enable_fp_fusion"] or re.search(r"\b(fma\.rn|mul|add)\.f32", ptx)
    faults = {
        f"spills {spilled} bytes": spilled,
        f"needs {shared} bytes of shared memory": shared > SHARED[target] * 1024,
        "uses no tensor cores": "matmul" in kernel.name and "mma" not in ptx,
        "may round otherwise than the portable back end": in_int8 and fuses,
        "is for another card": f".target sm_{target}" not in ptx,
    }
    return kernel.name, used["REG"], shared, [fault for fault, found in faults.items() if found]


def build(target, work):
    """A launch becomes a build, with the arguments' real types and alignments."""
    driver.set_active(Card(target))
    if work in (hoppers_matmul, amperes_product):  # a failed pass prints all of its input
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    launch, built = JITFunction.run, {}

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = launch(self, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in built:
            name, registers, shared, faults = measure(target, kernel, options)
            case = [getattr(a, "dtype", a) for a in arguments if not hasattr(a, "block_shape")]
            built[kernel.hash] = name, registers, shared, [(fault, str(case)) for fault in faults]

    JITFunction.run = compile_only
    try:
        work(target)
    except Exception as failure:  # Triton's own may not survive pickling
        raise RuntimeError(str(failure).strip().splitlines()[-1]) from failure
    return list(built.values())


def in_a_child(target, work):
    """LLVM ends the process over some targets."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(build, target, work).result()


def check(target, work):
    try:
        builds = in_a_child(target, work)
    except RuntimeError as failure:
        print(f"sm_{target}: FAILED: Triton {triton.__version__} cannot compile for it: {failure}")
        return False
    kernels = defaultdict(list)
    for name, *rest in builds:
        kernels[name].append(rest)
    for name, each in kernels.items():
        registers, shared, faults = zip(*each, strict=True)
        most = f"{max(registers)} registers and {max(shared)} bytes of shared memory"
        print(f"sm_{target}: {name}: {len(each)} builds, with at most {most}", flush=True)
        for fault, case in (fault for some in faults for fault in some):
            print(f"sm_{target}: FAILED: {name} {fault}, for {case}")
    return not any(faults for *_, faults in builds)


def report_unlaunched(target):
    """What the installed Triton makes of the products that this card leaves to cuBLAS."""
    for name, work, least in (
        ("matmul", hoppers_matmul, 90),
        ("int8_matmul", amperes_product, 80),
    ):
        if target < least:
            try:
                faults = [fault for *_, some in in_a_child(target, work) for fault, _ in some]
                outcome = f"it {' and '.join(faults) or 'compiles'}"
            except RuntimeError as failure:
                outcome = f"Triton {triton.__version__} cannot compile it ({failure})"
            print(f"sm_{target}: {name} is never launched here; {outcome}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--quick"]:
        passed = [check(target, quick) for target in (75, 80, 90)]
    else:
        targets = list(map(int, sys.argv[1:])) or SHARED
        passed = [check(target, everything) for target in targets]
        for target in targets:
            report_unlaunched(target)
    sys.exit(not all(passed))
