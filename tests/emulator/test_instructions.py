"""Runs every x86 build's machine code under Bochs, and compares its bits with the stand-in's.

BOCHS names a Bochs other than the one on the path.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.cores import NATIVE, X86, compile_core, features
from toolchain import CORE, FLAGS

from vitpack.backends.cpu import library
from vitpack.backends.cpu.builds import builds_for

HERE = Path(__file__).parent
BOCHS = os.environ.get("BOCHS", "bochs")
# Some compilers turn on by default what needs a C library.
BARE = ["-fno-stack-protector", "-U_FORTIFY_SOURCE", "-I", CORE]
PROGRAM = 0x200000
BLOCK = 128 << 10  # Bochs misplaces what an image holds beyond one block of its memory

# For each build, a processor that runs it. On the last that is named with it, it is the best.
MODELS = {
    "avx2": "corei7_haswell_4770",
    "avx2_zen": "ryzen",
    "avx_vnni": "arrow_lake",
    "avx512": "corei7_skylake_x",
    "avx512_vnni": "corei7_icelake_u",
    "avx512_bf16": "sapphire_rapids",
    "avx512_zen": "sapphire_rapids",  # Bochs has no Zen 4, and the build has no instruction of AMD's
    "amx": "sapphire_rapids",
}
SETTINGS = """
cpu: model={model}, ips=100000000, reset_on_triple_fault=0
megs: 64
romimage: file=rom.bin
vgaromimage: file=blank.bin
display_library: term
sound: driver=dummy
speaker: enabled=0
port_e9_hack: enabled=1
panic: action=fatal
"""


def run(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def bochs(*arguments, folder=None):
    if not shutil.which(BOCHS):
        pytest.fail(
            f"{BOCHS} is missing: install bochs and bochs-term, or set BOCHS",
            pytrace=False,
        )
    return subprocess.run(
        [BOCHS, *arguments],
        cwd=folder,
        env={**os.environ, "TERM": "vt100"},
        input="continue\nquit\n",  # for a Bochs that starts in its debugger
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
    )


def lines(output, kinds):
    return re.findall(rf"@((?:{kinds}) .*)", output)


def emulate(model, folder, *inputs):
    """What the program prints on a bare machine."""
    listing = bochs("--help", "cpu")
    models = (listing.stdout + listing.stderr).split()
    assert MODELS["avx2"] in models, listing.stderr
    if model not in models:
        pytest.skip(f"this Bochs has no {model} model; Bochs 3.0 has")
    run(folder, "g++", "-c", f"-DPROGRAM={PROGRAM}", HERE / "rom.S")
    link = [
        "-nostdlib",
        "-static",
        "-T",
        HERE / "program.ld",
        f"-Wl,-Ttext={PROGRAM:#x},--gc-sections,--build-id=none",
    ]
    link += ["-Wl,--unresolved-symbols=ignore-all"]  # those of the thread pool
    run(
        folder,
        "g++",
        *FLAGS,
        *BARE,
        *link,
        HERE / "bare.cpp",
        HERE / "cases.cpp",
        *inputs,
        "-o",
        "program.o",
    )
    for name in ("rom", "program"):
        run(
            folder,
            "objcopy",
            "-O",
            "binary",
            "-j",
            ".text",
            "-j",
            ".data",
            f"{name}.o",
            f"{name}.bin",
        )
    (folder / "blank.bin").write_bytes(bytes(512))
    settings, program = SETTINGS.format(model=model), (folder / "program.bin").read_bytes()
    for part, start in enumerate(range(0, len(program), BLOCK), 1):
        (folder / f"{part}.bin").write_bytes(program[start : start + BLOCK])
        settings += f"optramimage{part}: file={part}.bin, address={PROGRAM + start:#x}\n"
    (folder / "settings").write_text(settings)
    result = bochs("-q", "-f", "settings", folder=folder)
    assert "@end" in result.stdout, result.stdout[-500:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize(
    ("model", "best"),
    [
        ("corei7_ivy_bridge_3770k", []),
        *{model: [name] for name, model in MODELS.items()}.items(),
    ],
)
def test_the_best_build_is_chosen(model, best, tmp_path):
    output = emulate(model, tmp_path, "-DPROBE_ONLY")
    (state,), *answers = (
        [int(word, 16) for word in line.split()[1:]] for line in lines(output, "xcr0|cpuid")
    )
    registers = {tuple(question): value for *question, value in answers}
    probe = SimpleNamespace(
        vitpack_saved_state=lambda: state, vitpack_cpuid=lambda *question: registers[question]
    )
    assert builds_for(library._x86_features(probe))[-1:] == best


@pytest.mark.parametrize("build", X86)
def test_the_instructions_give_the_bits_of_the_stand_in(build, tmp_path):
    emulate(MODELS[build], tmp_path, "-DPROBE_ONLY")  # skips before the slow compilations
    flags = [*BARE, "-fPIC", "-include", HERE / "errata.h"]
    run(tmp_path, *NATIVE.invocation(features(build)), *flags, "-c", CORE / "core.cpp")
    real = emulate(MODELS[build], tmp_path, "core.o")
    stand_in = compile_core(f"emulated {build}", tmp_path)
    run(tmp_path, "g++", *FLAGS, *BARE, HERE / "cases.cpp", stand_in, "-o", "native")
    expected = lines(run(tmp_path, "./native"), "linear|norm|attention")
    assert expected
    pairs = zip(lines(real, "linear|norm|attention"), expected, strict=True)
    # Bochs 3.0 flushes a difference of just over 2^-126 to zero, which tdpbf16ps meets in kExtreme.
    unreliable = ("linear 1 2 ",) if build == "amx" else ()
    assert [got for got, wanted in pairs if got != wanted and not got.startswith(unreliable)] == []
