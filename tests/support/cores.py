"""Builds of the C++ core for tests: the real ones, and stand-ins for those that cannot run here."""

import subprocess
from pathlib import Path

import toolchain

from vitpack.backends.cpu import library
from vitpack.backends.cpu.builds import BUILDS

EMULATION = Path(__file__).parents[1] / "backends" / "cpu" / "emulated.cpp"
CASES = Path(__file__).parents[1] / "emulator" / "cases.cpp"
REAL = list(library.usable_builds()[0])
NATIVE = toolchain.native_compiler()
X86 = [name for name, build in BUILDS.items() if build.machine == "x86_64"]
ARM = [name for name in BUILDS if name not in X86]
# avx512_vnni has no format or tile shape that the two around it lack.
EMULATED = [f"emulated {name}" for name in X86 if name not in (*REAL, "avx512_vnni")]


def features(name):
    return BUILDS[name.removeprefix("emulated ")].features


def has_dot_int8(name):
    return name in ARM or any("vnni" in feature for feature in features(name))


def emulation_flags(name):
    flags = [f"-DVITPACK_LANES={16 if 'avx512f' in features(name) else 8}"]
    flags += ["-DVITPACK_HAS_DOT_INT8"] * has_dot_int8(name)
    flags += ["-DVITPACK_IS_ZEN"] * ("sse4a" in features(name))
    flags += ["-DVITPACK_HAS_TILES"] * ("amx-tile" in features(name))
    return flags + ["-DVITPACK_HAS_BF16"] * ("avx512bf16" in features(name))


def compile_core(name, folder, *flags):
    compiler, target = NATIVE._replace(command=("g++",)), folder / f"{name}.so"
    if name in BUILDS:
        command = [*compiler.invocation(features(name)), toolchain.CORE / "core.cpp"]
    else:
        at_hand = features(REAL[0]) if REAL else ()
        command = [*compiler.invocation(at_hand), *emulation_flags(name), EMULATION]
    quick = ["-O1", "-shared", "-fPIC", "-Wno-psabi", "-I", toolchain.CORE]
    subprocess.run([*command, *quick, *flags, "-o", target], check=True)
    return target
