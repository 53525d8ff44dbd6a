"""The choice of a build, and whole towers from files and strings against transformers."""

import subprocess

import numpy as np
import pytest
import toolchain
import torch
from support.cores import CASES
from support.measures import cosines, error
from support.pictures import AWKWARD
from support.vocabularies import TEXTS


def test_each_processor_gets_its_best_build(python, build):
    precision = "bfloat16" if build == "neon_bf16" else "float32"
    assert python("choice") == (f"C++ core, {build}", precision)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int16", "int8"])
@pytest.mark.parametrize(("name", "kind"), [("clip", "texts"), ("naflex", "images")])
def test_a_tower_agrees_and_has_equal_bits_in_any_batch(
    python, build, precision, name, kind, zoo, tmp_path
):
    saved = zoo(name)
    if kind == "images":
        items = [str(tmp_path / f"{index}.png") for index in range(4)]
        for image, path in zip(AWKWARD, items, strict=False):
            image.save(path)
    else:
        items = list(TEXTS[:4])

    def reference(side):
        is_text = kind == "texts"
        rows = (
            side.text_vectors(items) if is_text else torch.stack([*map(side.vector, AWKWARD[:4])])
        )
        return torch.nn.functional.normalize(rows.float())

    batches = [items, items[:0:-1], items[2:3]]
    whole, backwards, alone = python(
        "embed", build, precision, saved.path, f"embed_{kind}", batches
    )
    assert np.array_equal(backwards, whole[:0:-1])
    assert np.array_equal(alone, whole[2:3])
    exact = reference(saved)
    if precision == "int8":
        assert cosines(whole, exact).mean() >= 0.99
    elif precision == "float32":
        assert error(whole, exact) <= 1e-4
    else:
        assert error(whole, exact) <= 1.5 * error(reference(saved.cast(torch.bfloat16)), exact)


def test_gcc_and_clang_give_the_same_bits(qemu, gcc, libraries, tmp_path):
    printed = []
    for library in libraries.values():
        link = [CASES, library, f"-Wl,-rpath,{library.parent}", "-o", tmp_path / "cases"]
        subprocess.run([*gcc.invocation(), "-O1", "-I", toolchain.CORE, *link], check=True)
        printed.append(subprocess.check_output([*qemu, tmp_path / "cases"], text=True).splitlines())
    assert len(printed[0]) > 200
    assert printed[0] == printed[1]
