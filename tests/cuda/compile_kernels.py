"""Builds every kernel for the architecture named on the command line. That needs no GPU."""

import sys

import triton
from triton.backends.compiler import GPUTarget

from vitpack.backends.cuda import kernels, launches

ARCHITECTURE = int(sys.argv[1])


def build(kernel, values, **options):
    """A string that names a type is an argument; any other value is compiled in."""
    named = dict(zip(kernel.arg_names, values, strict=True))
    types = {k: v for k, v in named.items() if isinstance(v, str) and not k.isupper()}
    constants = {k: v for k, v in named.items() if k not in types}
    source = triton.compiler.ASTSource(
        kernel, {k: types.get(k, "constexpr") for k in named}, constants
    )
    compiled = triton.compile(source, GPUTarget("cuda", ARCHITECTURE, 32), options)
    assert f".target sm_{ARCHITECTURE}" in compiled.asm["ptx"] and compiled.asm["cubin"]
    assert compiled.metadata.shared <= 99 * 1024, "the least that a supported GPU has"


for kind in ["bf16", "fp8e4nv"][: 1 + (ARCHITECTURE >= 89)]:
    scales, deep = ("*fp32", 128) if "fp8" in kind else (None, 64)
    cases = [
        (9, "gelu", False, False),
        (9, None, False, True),
        (9999, "silu", True, False),
        (9999, None, False, True),
    ]
    for rows, activation, gated, accumulate in cases:
        tall, wide, warps, stages = launches._tile(rows, 768)
        operands = [f"tensordesc<{kind}[{side}, {deep}]>" for side in (tall, wide)]
        result = f"tensordesc<{'fp32' if accumulate else 'bf16'}[{tall}, {wide // (1 + gated)}]>"
        constants = [768, 4304, activation, gated, accumulate, tall, wide, deep]
        build(
            kernels.product,
            [*operands, result, "*bf16", scales, scales, "i32", *constants],
            num_warps=warps,
            num_stages=stages,
        )
    build(
        kernels.prepare_rows,
        ["*fp32", "*fp32", "*fp32", f"*{kind}", scales, "i32", "i32", "fp32", 1152, 2048],
    )
build(kernels.rope, ["*bf16", "*bf16", "*fp32", "*fp32", "i32", "i32", 1024, 32, 512])
print("built")
