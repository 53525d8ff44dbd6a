"""vitpack on a GPU beside transformers in bfloat16, eager and compiled. It needs no network.

Every engine starts from pixels on the GPU. Vectors end on the host, and token features on the GPU.
"""

import copy
import os
import random
import sys
import time
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import vitpack
from benchmarks import material
from benchmarks.harness import block_operations, cosines, interleave, table

PEER_BATCHES = 4


def ours(tower: Any, **environment: str) -> dict[str, vitpack.Model]:
    precisions = ["bfloat16", "fp8"][: 1 + (torch.cuda.get_device_capability() >= (9, 0))]
    make = partial(vitpack.from_weights, tower.config.to_dict(), tower.state_dict())
    with mock.patch.dict(os.environ, environment):
        return {f"vitpack {precision}": make(precision=precision) for precision in precisions}


def report(
    title: str, runs: dict[str, Any], exact: Tensor, items: int, work: float, rounds: int = 7
) -> None:
    def waited(run: Any) -> Any:
        result = run()
        torch.cuda.synchronize()
        return result

    first = {}
    for name, run in runs.items():
        start = time.perf_counter()
        waited(run)
        first[name] = time.perf_counter() - start
    seconds, results = interleave(
        {n: partial(waited, run) for n, run in runs.items()}, rounds, pause=0
    )
    best = min(taken for name, taken in seconds.items() if name.startswith("transformers"))
    rows = []
    for name, taken in seconds.items():
        found = torch.cat(results[name]) if isinstance(results[name], list) else results[name]
        accuracy = cosines(found[: len(exact)], exact).mean()
        speed = [f"{items / taken:.0f}", f"{best / taken:.2f}", f"{work / taken / 1e12:.0f}"]
        rows.append([name, *speed, f"{accuracy:.5f}", f"{first[name]:.1f}"])
    table(
        title,
        ["Engine", "Images/s", "Against the best peer", "TFLOP/s", "Mean cosine", "First call, s"],
        rows,
    )


def in_batches(module: Any, batches: int, pixels: Tensor, **more: Tensor) -> Tensor:
    parts = zip(
        pixels.chunk(batches), *(value.chunk(batches) for value in more.values()), strict=True
    )
    return torch.cat(
        [module(first, **dict(zip(more, rest, strict=True))) for first, *rest in parts]
    ).cpu()


def pooled(title: str, tower: Any, lengths: list[int], pixels: Tensor, **more: Tensor) -> None:
    module = material.Pooled(tower)
    exact = module(pixels[:8].float(), **{name: value[:8] for name, value in more.items()})
    narrow = copy.deepcopy(module).bfloat16()
    peers = {
        "transformers eager": narrow,
        "transformers compiled": torch.compile(narrow, dynamic=False),
    }
    runs = {
        name: partial(in_batches, peer, PEER_BATCHES, pixels, **more)
        for name, peer in peers.items()
    }
    runs |= {
        name: partial(m.embed_images, pixel_values=pixels, **more)
        for name, m in ours(tower).items()
    }
    report(title, runs, exact, len(pixels), sum(block_operations(tower.config, n) for n in lengths))


def fixed(name: str, title: str, batch: int, tokens: int) -> None:
    tower, count = material.random_tower(name, "cuda"), batch * PEER_BATCHES
    side = tower.config.image_size
    pixels = torch.randn(count, 3, side, side, device="cuda").bfloat16()
    pooled(f"{title}, {count} images", tower, [tokens] * count, pixels)


def naflex() -> None:
    chance = random.Random(0)
    grids = [
        chance.choice([(16, 16), (14, 18), (18, 14), (12, 21), (21, 12), (9, 27)])
        for _ in range(1024)
    ]
    lengths = [rows * columns for rows, columns in grids]
    mask = (torch.arange(256) < torch.tensor(lengths)[:, None]).int().cuda()
    pixels = (torch.randn(len(grids), 256, 768, device="cuda") * mask[:, :, None]).bfloat16()
    more = {"pixel_attention_mask": mask, "spatial_shapes": torch.tensor(grids)}
    pooled(
        "NaFlex base, 1024 mixed images",
        material.random_tower("naflex", "cuda"),
        lengths,
        pixels,
        **more,
    )


def pixtral() -> None:
    tower, chance = material.random_tower("pixtral", "cuda"), random.Random(0)
    sizes = [(16 * chance.randint(14, 48), 16 * chance.randint(14, 48)) for _ in range(32)]
    images = [torch.randn(3, *size, device="cuda").bfloat16() for size in sizes]
    exact, narrow = (
        tower(images[0][None].float()).last_hidden_state[0],
        copy.deepcopy(tower).bfloat16(),
    )
    padded = torch.stack(
        [torch.nn.functional.pad(i, (0, 768 - i.shape[2], 0, 768 - i.shape[1])) for i in images]
    )
    # Compiled whole, it would compile again for each size; its blocks take any length.
    compiled = copy.deepcopy(narrow)
    for block in compiled.transformer.layers:
        block.compile(dynamic=True)

    def singly(module: Any) -> list[Tensor]:
        return [module(image[None]).last_hidden_state[0] for image in images]

    runs = {
        "transformers eager, in one call": lambda: narrow(padded, sizes).last_hidden_state[0],
        "transformers eager, one at a time": partial(singly, narrow),
        "transformers compiled, one at a time": partial(singly, compiled),
    }
    runs |= {
        name: partial(m.image_features, pixel_values=images) for name, m in ours(tower).items()
    }
    work = sum(
        block_operations(tower.config, height * width // 256, gated=True) for height, width in sizes
    )
    report("Pixtral, 32 mixed images", runs, exact, len(images), work, 3)


def latency() -> None:
    tower, pixels = (
        material.random_tower("siglip", "cuda"),
        torch.randn(1, 3, 224, 224, device="cuda"),
    )
    module, narrow = material.Pooled(tower), pixels.bfloat16()
    runs = {"transformers eager": partial(in_batches, copy.deepcopy(module).bfloat16(), 1, narrow)}
    for setting, words in (("0", "without"), ("1", "with")):
        model = ours(tower, VITPACK_CUDA_GRAPHS=setting)["vitpack bfloat16"]
        runs[f"vitpack bfloat16 {words} graphs"] = partial(model.embed_images, pixel_values=narrow)
    report(
        "SigLIP base, one image", runs, module(pixels), 1, block_operations(tower.config, 196), 101
    )


WORKLOADS = {
    "siglip": partial(fixed, "siglip", "SigLIP base", 256, 196),
    "clip-l": partial(fixed, "clip-l", "CLIP L/14", 128, 257),
    "so400m": partial(fixed, "so400m", "So400m at 384", 64, 729),
    "naflex": naflex,
    "pixtral": pixtral,
    "latency": latency,
}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU, and a CUDA build of PyTorch")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with torch.no_grad():
        for workload in sys.argv[1:] or WORKLOADS:
            torch.compiler.reset()
            WORKLOADS[workload]()
