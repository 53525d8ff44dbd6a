"""Packing: Pixtral at its real size, on twelve 512x384 images in one call."""

import copy
import sys

import torch
import transformers as hf

import vitpack
from benchmarks import material
from benchmarks.harness import cosines, interleave, scratch, table, whole_process

# Depth adds time but no memory to a call, so the memory job runs one block.
_MEMORY_JOB = """
import sys, vitpack, PIL.Image
model = vitpack.load(sys.argv[1], device="cpu", precision="bfloat16", num_layers=1)
images = (PIL.Image.new("RGB", (512, 384), (n, 0, 0)) for n in range(int(sys.argv[2])))
features = model.image_features(images, layers=[1])
"""

tower = material.random_tower("pixtral")
images = [image.resize((512, 384)) for image in material.photographs(12)]
inputs = hf.PixtralImageProcessorPil()(images[:1], return_tensors="pt")


def one_at_a_time(module: torch.nn.Module) -> torch.Tensor:
    """Its batched call is slower, so its cost for each of twelve is that of one."""
    with torch.inference_mode():
        return module(inputs.pixel_values.to(module.dtype), inputs.image_sizes).last_hidden_state


with scratch() as folder:
    narrow = copy.deepcopy(tower).bfloat16()
    narrow.save_pretrained(folder)
    model = vitpack.load(folder, device="cpu", precision="bfloat16", towers=["image"])
    runs = {
        "transformers float32, one at a time": lambda: one_at_a_time(tower),
        "transformers bfloat16, one at a time": lambda: one_at_a_time(narrow),
        "vitpack bfloat16, one image": lambda: model.image_features(images[:1]),
        "vitpack bfloat16, twelve in one call": lambda: model.image_features(images),
    }
    seconds, results = interleave(runs, 3, warm_up=False)
    exact = results["transformers float32, one at a time"][0]
    rows = [
        [name, f"{seconds[name] / len(found):.2f}", f"{cosines(found[0], exact).mean():.5f}"]
        for name, found in results.items()
    ]
    table("Pixtral, 512x384", ["Engine", "Seconds an image", "Mean token cosine"], rows)
    rows = [
        [
            count,
            f"{whole_process(sys.executable, '-c', _MEMORY_JOB, folder, count)[1]:.0f}",
            f"{count * exact.numel() * 2 / 1000000.0:.0f}",
        ]
        for count in (12, 120)
    ]
    table("Pixtral's memory", ["Images", "Peak MB", "Of which results"], rows)
