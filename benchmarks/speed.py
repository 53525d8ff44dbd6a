"""vitpack beside its peers, from the same pixels or token ids to the same vectors."""

import os
import sys
import time
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers as hf
from PIL import Image
from torch import Tensor

import vitpack
from benchmarks import material, peers
from benchmarks.harness import (
    SIGLIP,
    block_operations,
    core_build,
    cosines,
    interleave,
    mean_and_worst,
    peak,
    table,
)
from vitpack.backends.cpu.builds import BUILDS
from vitpack.backends.pytorch.base import processor_has

EXACT = ("float32", "bfloat16", "int16")


def ours(make: Any, inputs: Tensor, precisions: list[str]) -> dict[str, peers.Run]:
    def run(model: vitpack.Model) -> peers.Run:
        if inputs.is_floating_point():
            return partial(model.embed_images, pixel_values=inputs)
        return partial(model.embed_texts, input_ids=inputs)

    models = {name: make(device="cpu", precision=name) for name in precisions}
    return {
        f"vitpack {model.precision}{' (auto)' * (name == 'auto')}": run(model)
        for name, model in models.items()
    }


def report(
    title: str, runs: dict[str, peers.Run], exact: Tensor, rounds: int, operations: int
) -> None:
    """`operations` are those of one item. The peaks are timed by turns with the engines."""
    core = {name: name.split()[1] for name in runs if "vitpack" in name and "," not in name}
    peaks: dict[str, list[float]] = {name: [] for name in core}

    def time_peaks() -> None:
        time.sleep(0.5)  # a peer's threads may spin for longer than the usual pause
        for name, precision in core.items():
            peaks[name].append(peak(precision))

    seconds, results = interleave(runs | {"peaks": time_peaks}, rounds)
    rates = {name: len(results[name]) / seconds[name] for name in runs}
    best_peer = max(r for name, r in rates.items() if "OpenVINO" in name and "int8" not in name)
    rows = []
    for name, rate in sorted(rates.items(), key=lambda pair: pair[1]):
        accuracy, share = cosines(results[name], exact), ""
        if name in core:
            most = max(peaks[name])
            share = f"{rate * operations / most:.0%} of {most / 1e9:.0f}"
        rows.append(
            [name, f"{rate:.2f}", f"{rate / best_peer:.2f}", mean_and_worst(accuracy), share]
        )
    header = ["Engine", "Items/s", "Against OpenVINO", "Cosine, mean / worst"]
    table(title, [*header, "Share of peak, in billion operations/s"], rows)


def pixels_for(count: int, side: int) -> Tensor:
    processor = hf.SiglipImageProcessorPil(size={"height": side, "width": side})
    return processor(material.photographs(count), return_tensors="pt").pixel_values


def base_images() -> None:
    tower = hf.AutoModel.from_pretrained(SIGLIP).vision_model
    module, (pixels, others) = material.Pooled(tower).eval(), pixels_for(48, 224).split([16, 32])
    make, graph = partial(vitpack.load, SIGLIP), peers.openvino_graph(module, pixels[:2])
    # Without bfloat16 instructions PyTorch takes seconds for an image, whatever the batch.
    few = pixels if processor_has("avx512_bf16") else pixels[:2]
    runs = {
        "transformers float32": peers.transformers(module, pixels, torch.float32),
        "transformers bfloat16": peers.transformers(module, few, torch.bfloat16),
        **peers.onnx_runtime(module, pixels),
        **peers.openvino(graph, pixels),
        **peers.openvino(peers.calibrated_int8(graph, others), pixels, "NNCF int8"),
        **ours(
            make, pixels, ["auto", *(p for p in EXACT if p != BUILDS[core_build()].auto), "int8"]
        ),
    }
    with mock.patch.dict(os.environ, VITPACK_BACKEND="torch"):
        runs["vitpack float32, portable"] = ours(make, pixels, ["float32"])["vitpack float32"]
    exact = runs["transformers float32"]()
    operations = block_operations(tower.config, 196)
    images = [image.resize((224, 224), Image.BICUBIC) for image in material.photographs(16)]
    with peers.vllm(SIGLIP, images) as served:
        report("SigLIP base, 16 images", runs | served, exact, 7, operations)
    runs = peers.openvino(graph, pixels[:1]) | ours(make, pixels[:1], ["auto", "int8"])
    report("SigLIP base, one image", runs, exact, 15, operations)


def base_texts() -> None:
    tower = hf.AutoModel.from_pretrained(SIGLIP).text_model
    tokenizer, module = hf.AutoTokenizer.from_pretrained(SIGLIP), material.Pooled(tower).eval()
    ids = tokenizer(material.captions(16), padding="max_length", return_tensors="pt").input_ids
    make, graph = partial(vitpack.load, SIGLIP), peers.openvino_graph(module, ids[:2])
    runs = peers.openvino(graph, ids) | ours(make, ids, ["auto", "int8"])
    exact = peers.transformers(module, ids, torch.float32)()
    operations = block_operations(tower.config, ids.shape[1])
    report("SigLIP base, 16 texts", runs, exact, 5, operations)
    runs = peers.openvino(graph, ids[:1]) | ours(make, ids[:1], ["auto", "int8"])
    report("SigLIP base, one text", runs, exact, 15, operations)


def wide(name: str, title: str, count: int) -> None:
    tower = material.random_tower(name)
    module, pixels = material.Pooled(tower).eval(), pixels_for(count, tower.config.image_size)
    runs = peers.openvino(peers.openvino_graph(module, pixels[:1]), pixels)
    make = partial(vitpack.from_weights, tower.config.to_dict(), tower.state_dict())
    runs |= ours(make, pixels, ["auto", "int8"])
    exact = peers.transformers(module, pixels, torch.float32)()
    tokens = (tower.config.image_size // tower.config.patch_size) ** 2
    report(f"{title}, {count} images", runs, exact, 3, block_operations(tower.config, tokens))


WORKLOADS = {
    "images": base_images,
    "texts": base_texts,
    "clip-l": partial(wide, "clip-l", "CLIP L-14", 4),
    "so400m": partial(wide, "so400m", "So400m at 384", 2),
}

if __name__ == "__main__":
    for workload in sys.argv[1:] or WORKLOADS:
        WORKLOADS[workload]()
