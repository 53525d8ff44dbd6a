"""The table of processor features: which builds of the core exist, and what each needs.

setup.py reads this file too, so it imports nothing of the package.
"""

from collections.abc import Set
from typing import Literal, NamedTuple

_EAX, _EBX, _ECX, _EDX = range(4)
# The bits of XCR0 by which the system promises to save registers.
_YMM, _ZMM, _TILES = 0b110, 0b1110_0110, 0b11 << 17


class Feature(NamedTuple):
    """Where CPUID reports it."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    saved_state: int


# Named as in the compiler's -m flags.
FEATURES = {
    "avx": Feature(1, 0, _ECX, 28, _YMM),
    "fma": Feature(1, 0, _ECX, 12, _YMM),
    "avx2": Feature(7, 0, _EBX, 5, _YMM),
    "avxvnni": Feature(7, 1, _EAX, 4, _YMM),
    "avx512f": Feature(7, 0, _EBX, 16, _ZMM),
    "avx512dq": Feature(7, 0, _EBX, 17, _ZMM),
    "avx512bw": Feature(7, 0, _EBX, 30, _ZMM),
    "avx512vl": Feature(7, 0, _EBX, 31, _ZMM),
    "avx512vnni": Feature(7, 0, _ECX, 11, _ZMM),
    "avx512bf16": Feature(7, 1, _EAX, 5, _ZMM),
    "amx-bf16": Feature(7, 0, _EDX, 22, _TILES),  # no build uses it, but oneDNN does
}


class Build(NamedTuple):
    features: tuple[str, ...]
    auto: Literal["float32", "bfloat16", "int16"]  # its fastest arithmetic of 16 bits or more

    @property
    def flags(self) -> list[str]:
        return [f"-m{feature}" for feature in self.features]


_AVX2 = ("avx", "avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")

# Of those that a processor runs, the last is the best.
BUILDS = {
    "avx2": Build(_AVX2, "int16"),
    "avx_vnni": Build((*_AVX2, "avxvnni"), "int16"),
    # With only two 512-bit pipes, a 16-bit product and its sum take as long as two in float32.
    "avx512": Build(_AVX512, "float32"),
    "avx512_vnni": Build((*_AVX512, "avx512vnni"), "int16"),
    "avx512_bf16": Build((*_AVX512, "avx512vnni", "avx512bf16"), "bfloat16"),
}


def builds_for(features: Set[str]) -> list[str]:
    return [name for name, build in BUILDS.items() if features >= set(build.features)]
