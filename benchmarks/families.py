"""Qwen2.5-VL's tower at its real size on mixed sizes, and the published DINOv2, from images."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf

import vitpack
from benchmarks import material
from benchmarks.harness import cosines, mean_and_worst, race_transformers, scratch, table
from vitpack.backends.pytorch.base import processor_has

DINO, VIT = "facebook/dinov2-small", "google/vit-base-patch16-224"
SIZES = [(640, 480), (448, 336), (280, 420), (224, 224), (392, 112), (112, 84)]


def contenders(
    model: Any, ways: dict[str, Callable[[Any], Any]], name: str, ours: Callable[[Any], Any]
) -> dict[str, Callable[[], Any]]:
    models = {"float32": model}
    if processor_has("avx512_bf16"):  # without it, bfloat16 takes six times as long
        models["bfloat16"] = copy.deepcopy(model).bfloat16()
    runs = {
        f"transformers {dtype}, {way}": partial(torch.inference_mode()(run), module)
        for dtype, module in models.items()
        for way, run in ways.items()
    }
    for precision in ("auto", "int8"):
        loaded = vitpack.load(name, device="cpu", precision=precision, towers=["image"])
        runs[f"vitpack {precision}"] = partial(ours, loaded)
    return runs


def qwen() -> None:
    photographs = material.photographs(len(SIZES))
    images = [image.resize(size) for image, size in zip(photographs, SIZES, strict=True)]
    tower, processor = material.random_tower("qwen2.5"), hf.Qwen2VLImageProcessorPil()

    def features(groups: list[list[Any]], module: Any) -> torch.Tensor:
        inputs = [processor(group, return_tensors="pt") for group in groups]
        outputs = [module(i.pixel_values.to(module.dtype), i.image_grid_thw) for i in inputs]
        return torch.cat([output.pooler_output for output in outputs])

    ways = {
        "one at a time": partial(features, [[image] for image in images]),
        "one call": partial(features, [images]),
    }
    with scratch() as folder:
        tower.save_pretrained(folder)
        runs = contenders(
            tower, ways, folder, lambda model: torch.cat(model.image_features(images))
        )
    race_transformers(f"Qwen2.5-VL, {len(images)} sizes", runs, 3, warm_up=False)


def dino() -> None:
    images = material.photographs(48)
    processor = hf.BitImageProcessorPil.from_pretrained(DINO)

    def vectors(batch: int, module: Any) -> torch.Tensor:
        groups = [images[start : start + batch] for start in range(0, len(images), batch)]
        inputs = [processor(group, return_tensors="pt").pixel_values for group in groups]
        return torch.cat([module(pixels.to(module.dtype)).pooler_output for pixels in inputs])

    ways = {f"batches of {batch}": partial(vectors, batch) for batch in (1, 4, 16)}
    model = hf.AutoModel.from_pretrained(DINO)
    race_transformers(
        "DINOv2 small", contenders(model, ways, DINO, lambda m: m.embed_images(images)), 5
    )


def drift() -> None:
    images, rows = material.photographs(96), []
    for name in (DINO, VIT):
        exact, *narrow = (
            vitpack.load(name, device="cpu", precision=precision).embed_images(images)
            for precision in ("float32", "bfloat16", "int16", "int8")
        )
        rows.append([name, *(mean_and_worst(cosines(vectors, exact)) for vectors in narrow)])
    title = f"Cosine to float32 on {len(images)} photographs, mean / worst"
    table(title, ["Model", "bfloat16", "int16", "int8"], rows)


for part in (qwen, dino, drift):
    if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
        part()
