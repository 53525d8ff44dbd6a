"""Packing: Pixtral at its real size, on images of mixed sizes."""

import copy
import sys
from functools import partial
from typing import Any

import torch
import transformers as hf

import vitpack
from benchmarks import material
from benchmarks.harness import cosines, interleave, scratch, table, whole_process
from vitpack.backends.pytorch.base import processor_has

# Depth adds time but no memory to a call, so the memory job runs one block.
_MEMORY_JOB = """
import sys, vitpack, PIL.Image
model = vitpack.load(sys.argv[1], device="cpu", precision="bfloat16", num_layers=1)
images = (PIL.Image.new("RGB", (512, 384), (n, 0, 0)) for n in range(int(sys.argv[2])))
features = model.image_features(images, layers=[1])
"""

SIZES = [(768, 576), (512, 384), (320, 480), (256, 256), (400, 112), (128, 96)]

tower = material.random_tower("pixtral")
photographs = material.photographs(len(SIZES))
images = [image.resize(size) for image, size in zip(photographs, SIZES, strict=True)]
processor = hf.PixtralImageProcessorPil()


def reference(module: torch.nn.Module, groups: list[list[Any]]) -> torch.Tensor:
    states = []
    for group in groups:
        inputs = processor(group, return_tensors="pt")
        with torch.inference_mode():
            outputs = module(inputs.pixel_values.to(module.dtype), inputs.image_sizes)
        states.append(outputs.last_hidden_state[0])
    return torch.cat(states)


def ours(folder: str, precision: str) -> Any:
    model = vitpack.load(folder, device="cpu", precision=precision, towers=["image"])
    return lambda: torch.cat(model.image_features(images))


with scratch() as folder:
    tower.save_pretrained(folder)
    singly = [[image] for image in images]
    runs = {
        "transformers float32, one at a time": partial(reference, tower, singly),
        "transformers float32, one call": partial(reference, tower, [images]),
    }
    if processor_has("avx512_bf16"):  # without it, bfloat16 takes six times as long
        narrow = copy.deepcopy(tower).bfloat16()
        runs["transformers bfloat16, one at a time"] = partial(reference, narrow, singly)
        runs["transformers bfloat16, one call"] = partial(reference, narrow, [images])
    runs |= {f"vitpack {precision}": ours(folder, precision) for precision in ("auto", "int8")}
    seconds, results = interleave(runs, 3, warm_up=False)
    exact = results["transformers float32, one at a time"]
    best = min(taken for name, taken in seconds.items() if "transformers" in name)
    rows = [
        [name, f"{taken:.1f}", f"{best / taken:.2f}", f"{cosines(results[name], exact).mean():.5f}"]
        for name, taken in seconds.items()
    ]
    header = ["Engine", "Seconds", "Against transformers' best", "Mean token cosine"]
    table(f"Pixtral, {len(images)} sizes, {len(exact)} tokens", header, rows)
    rows = [
        [
            count,
            f"{whole_process(sys.executable, '-c', _MEMORY_JOB, folder, count)[1]:.0f}",
            f"{count * 768 * exact.shape[1] * 2 / 1e6:.0f}",
        ]
        for count in (12, 120)
    ]
    table("Pixtral's memory", ["Images", "Peak MB", "Of which results"], rows)
