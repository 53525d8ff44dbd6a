"""Emulation says nothing of speed, so this reads the products' machine code."""

import re
import subprocess

import pytest

# fmla counts only by lane: the other form is for norms and activations.
MULTIPLY = re.compile(r"fmla\s.*\]|(?:sdot|smmla|bfdot|bfmmla|smull2?|addp|sadalp)\s+v")
BRANCH = re.compile(r"(?:b|bl|br|blr|b\.\w+|[ct]bn?z|ret)\b")
SPILL = re.compile(r"st\w+\s+(?:[qds]\d|\{)|ld\w+\s+[qds]\d.*\[(?:sp|x29)|mov\s+v\d+\.16b")
# Each build's Neoverse core, and the instructions of its products.
EXPECTED = {
    "neon": ("neoverse-n1", {"fmla", "smull"}),
    "neon_dotprod": ("neoverse-n1", {"fmla", "sdot"}),
    "neon_i8mm": ("neoverse-n2", {"fmla", "smmla"}),
    "neon_bf16": ("neoverse-v2", {"fmla", "smmla", "bfmmla", "bfdot"}),
}


def product_loops(library):
    """Each loop without another branch in it whose instructions are mostly products."""
    command = ["llvm-objdump-19", "-d", "--no-show-raw-insn", "--mattr=+all", library]
    functions = subprocess.check_output(command, text=True).split("\n\n")
    # That one only measures the processor, on operands that it makes on its stack.
    listing = "\n".join(each for each in functions if not re.match(r".*Kernel.*run_at_peak", each))
    code = {int(at, 16): text for at, text in re.findall(r"^ +(\w+): +\t([^<\n]*)", listing, re.M)}
    for end, text in code.items():
        if BRANCH.match(text) and (target := re.search(r"0x(\w+) *$", text)):
            body = [code.get(at, "ret") for at in range(int(target[1], 16), end, 4)]
            if not any(map(BRANCH.match, body)) and len(products(body)) > len(body) / 3:
                yield [*body, "b.ne ."]


def products(loop):
    return list(filter(MULTIPLY.match, loop))


def estimate(instructions, processor, field):
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={processor}", "-iterations=50"]
    report = subprocess.check_output(command, input="\n".join(instructions), text=True)
    return float(re.search(rf"{field}: +([\d.]+)", report)[1])


@pytest.mark.parametrize("compiler", ["clang", "gcc"])
def test_no_spills_and_busy_pipes(build, libraries, compiler):
    (processor, kinds), shares = EXPECTED[build], {}
    for loop in product_loops(libraries[compiler]):
        assert list(filter(SPILL.match, loop)) == []
        work = products(loop)
        if len({text.split()[1] for text in work}) >= 24:  # narrower tiles are for a panel's end
            least = 50 * estimate(work, processor, "Block RThroughput")
            share = least / estimate(loop, processor, "Total Cycles")
            shares.setdefault(work[0].split()[0], []).append(share)
    worst = {kind: round(min(each), 2) for kind, each in shares.items()}
    print(build, compiler, processor, worst)
    assert set(worst) == kinds
    assert min(worst.values()) >= 0.85, worst
