"""Builds of the C++ core for tests: the real ones, and stand-ins for those that cannot run here."""

import subprocess
from pathlib import Path

from vitpack.backends.cpu import library
from vitpack.backends.cpu.builds import BUILDS

SOURCES = Path(library.__file__).parent / "core"
EMULATION = Path(__file__).parents[1] / "core" / "emulated.cpp"
REAL = list(library.usable_builds()[0])
# avx512_vnni has no format or tile shape that the two around it lack.
EMULATED = [f"emulated {name}" for name in BUILDS if name not in (*REAL, "avx512_vnni")]
_COMMON = "-std=c++17 -O1 -shared -fPIC -pthread -fno-strict-aliasing -ffp-contract=off -Wno-psabi"


def features(name):
    return BUILDS[name.removeprefix("emulated ")].features


def has_vnni(name):
    return any("vnni" in feature for feature in features(name))


def emulation_flags(name):
    flags = [f"-DVITPACK_LANES={16 if 'avx512f' in features(name) else 8}"]
    flags += ["-DVITPACK_HAS_DOT_INT8"] * has_vnni(name)
    flags += ["-DVITPACK_HAS_BF16"] * ("avx512bf16" in features(name))
    return flags + (BUILDS["avx2"].flags if REAL else [])


def compile_core(name, folder, *flags):
    source, own = (
        (SOURCES / f"{name}.cpp", BUILDS[name].flags)
        if name in BUILDS
        else (EMULATION, emulation_flags(name))
    )
    target = folder / f"{name}.so"
    command = ["g++", *_COMMON.split(), *own, *flags, "-I", SOURCES, source, "-o", target]
    subprocess.run(command, check=True)
    return target
