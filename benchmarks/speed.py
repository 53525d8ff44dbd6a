"""vitpack beside its peers, from the same pixels or token ids to the same vectors."""

import json
import os
import sys
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers as hf
from torch import Tensor

import vitpack
from benchmarks import material, peers
from benchmarks.harness import (
    RESULTS,
    SIGLIP,
    cosines,
    interleave,
    mean_and_worst,
    table,
)
from vitpack.backends.hardware import processor_has


def ours(make: Any, inputs: Tensor, precisions: list[str]) -> dict[str, peers.Run]:
    def run(model: vitpack.Model) -> peers.Run:
        if inputs.is_floating_point():
            return partial(model.embed_images, pixel_values=inputs)
        return partial(model.embed_texts, input_ids=inputs)

    return {f"vitpack {name}": run(make(device="cpu", precision=name)) for name in precisions}


def report(title: str, runs: dict[str, peers.Run], exact: Tensor, rounds: int) -> None:
    seconds, results = interleave(runs, rounds)
    rates = {name: len(results[name]) / seconds[name] for name in runs}
    best_peer = max(r for name, r in rates.items() if "OpenVINO" in name and "int8" not in name)
    rows, points = [], {}
    for name, rate in sorted(rates.items(), key=lambda pair: pair[1]):
        accuracy = cosines(results[name], exact)
        rows.append([name, f"{rate:.2f}", f"{rate / best_peer:.2f}", mean_and_worst(accuracy)])
        points[name] = (rate, float(accuracy.min()))
    header = ["Engine", "Items/s", "Against OpenVINO", "Cosine, mean / worst"]
    table(title, header, rows)
    (RESULTS / f"{title}.json").write_text(json.dumps(points))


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
        "ONNX Runtime float32": peers.onnx_runtime(module, pixels),
        **peers.openvino(graph, pixels),
        **peers.openvino(peers.calibrated_int8(graph, others), pixels, "NNCF int8"),
        **ours(make, pixels, ["float32", "bfloat16", "int8"]),
    }
    with mock.patch.dict(os.environ, VITPACK_BACKEND="torch"):
        runs["vitpack float32, portable"] = ours(make, pixels, ["float32"])["vitpack float32"]
    exact = runs["transformers float32"]()
    report("SigLIP base, 16 images", runs, exact, 3)
    runs = peers.openvino(graph, pixels[:1]) | ours(make, pixels[:1], ["bfloat16", "int8"])
    report("SigLIP base, one image", runs, exact, 15)


def base_texts() -> None:
    tower = hf.AutoModel.from_pretrained(SIGLIP).text_model
    tokenizer, module = hf.AutoTokenizer.from_pretrained(SIGLIP), material.Pooled(tower).eval()
    ids = tokenizer(material.captions(16), padding="max_length", return_tensors="pt").input_ids
    runs = peers.openvino(peers.openvino_graph(module, ids[:2]), ids)
    runs |= ours(partial(vitpack.load, SIGLIP), ids, ["bfloat16", "int8"])
    exact = peers.transformers(module, ids, torch.float32)()
    report("SigLIP base, 16 texts", runs, exact, 5)


def wide(name: str, title: str, count: int) -> None:
    tower = material.random_tower(name)
    module, pixels = material.Pooled(tower).eval(), pixels_for(count, tower.config.image_size)
    runs = peers.openvino(peers.openvino_graph(module, pixels[:1]), pixels)
    make = partial(vitpack.from_weights, tower.config.to_dict(), tower.state_dict())
    runs |= ours(make, pixels, ["bfloat16", "int8"])
    exact = peers.transformers(module, pixels, torch.float32)()
    report(f"{title}, {count} images", runs, exact, 3)


WORKLOADS = {
    "images": base_images,
    "texts": base_texts,
    "clip-l": partial(wide, "clip-l", "CLIP L-14", 4),
    "so400m": partial(wide, "so400m", "So400m at 384", 2),
}

if __name__ == "__main__":
    for workload in sys.argv[1:] or WORKLOADS:
        WORKLOADS[workload]()
