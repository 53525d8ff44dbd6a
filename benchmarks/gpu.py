"""vitpack on a GPU beside transformers in 16 bits, eager and compiled. It needs no network.

Every engine starts from pixels on the GPU. Vectors end on the host, and token features on the GPU.
The last table sets the results against their targets.
"""

import copy
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import vitpack
from benchmarks import material
from benchmarks.harness import block_operations, cosines, interleave, table

DEVICE = "cuda"
PEER_BATCHES = 4
PRODUCT_SIDE = 8192
MIXED_IMAGES = 32  # and 32 times as many for NaFlex, whose images are small
NEW_SIZES = (2, 3, 5, 11, 23, 47, 101, 203, 334)  # the last is SigLIP base's full batch
OURS, EAGER, COMPILED = "vitpack auto", "transformers eager", "transformers compiled"

Runs = dict[str, Callable[[], Any]]
Seconds = dict[str, float]


class Verdict(NamedTuple):
    measure: str
    found: str
    target: str
    met: bool


def peer_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16


def narrowed(module: Any) -> Any:
    return copy.deepcopy(module).to(peer_dtype())


def random_pixels(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE).to(peer_dtype())


def load(tower: Any, precision: str = "auto") -> vitpack.Model:
    config, weights = tower.config.to_dict(), tower.state_dict()
    return vitpack.from_weights(config, weights, device=DEVICE, precision=precision)


def ours(tower: Any, method: str, **inputs: Any) -> Runs:
    precisions = ["auto", "int8", "fp8"][: 2 + (torch.cuda.get_device_capability() >= (9, 0))]
    return {f"vitpack {p}": partial(getattr(load(tower, p), method), **inputs) for p in precisions}


def waited(run: Callable[[], Any]) -> Any:
    result = run()
    torch.cuda.synchronize()
    return result


def timed(run: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    waited(run)
    return time.perf_counter() - start


@cache
def dense_rate() -> float:
    """The operations a second of one large product in cuBLAS."""
    a, b = random_pixels(2, PRODUCT_SIDE, PRODUCT_SIDE)
    return 2 * PRODUCT_SIDE**3 / statistics.median(timed(lambda: a @ b.T) for _ in range(31))


def best_peer(seconds: Seconds) -> float:
    return min(taken for name, taken in seconds.items() if name.startswith("transformers"))


def race(
    title: str, runs: Runs, exact: Tensor, items: int, work: float, rounds: int = 7
) -> Seconds:
    first = {name: timed(run) for name, run in runs.items()}
    seconds, results = interleave(
        {n: partial(waited, run) for n, run in runs.items()}, rounds, pause=0
    )
    best, rows = best_peer(seconds), []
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
    return seconds


def judge_mixed(name: str, seconds: Seconds, work: float) -> Verdict:
    gain, share = best_peer(seconds) / seconds[OURS], work / seconds[OURS] / dense_rate()
    return Verdict(
        f"{name}, mixed sizes, against transformers' best way",
        f"{gain:.2f} times, {share:.0%} of the dense rate",
        "3 times, or 85%",
        gain >= 3 or share >= 0.85,
    )


def in_batches(module: Any, batches: int, pixels: Tensor, **more: Tensor) -> Tensor:
    parts = zip(
        pixels.chunk(batches), *(value.chunk(batches) for value in more.values()), strict=True
    )
    return torch.cat(
        [module(first, **dict(zip(more, rest, strict=True))) for first, *rest in parts]
    ).cpu()


def pooled(title: str, tower: Any, work: float, pixels: Tensor, **more: Tensor) -> Seconds:
    module = material.Pooled(tower)
    exact = module(pixels[:8].float(), **{name: value[:8] for name, value in more.items()})
    narrow = narrowed(module)
    peers = {EAGER: narrow, COMPILED: torch.compile(narrow, dynamic=False)}
    runs: Runs = {
        name: partial(in_batches, peer, PEER_BATCHES, pixels, **more)
        for name, peer in peers.items()
    }
    runs |= ours(tower, "embed_images", pixel_values=pixels, **more)
    return race(f"{title}, {len(pixels)} images", runs, exact, len(pixels), work)


def fixed(name: str, title: str, batch: int, tokens: int) -> Iterator[Verdict]:
    tower, count = material.random_tower(name, DEVICE), batch * PEER_BATCHES
    side, work = tower.config.image_size, count * block_operations(tower.config, tokens)
    seconds = pooled(title, tower, work, random_pixels(count, 3, side, side))
    for precision, target in (("auto", 1.15), ("int8", 1.5)):
        gain = seconds[COMPILED] / seconds[f"vitpack {precision}"]
        measure = f"{title} in {precision}, against compiled"
        yield Verdict(measure, f"{gain:.2f} times", f"{target} times", gain >= target)


def naflex() -> Iterator[Verdict]:
    tower, chance = material.random_tower("naflex", DEVICE), random.Random(0)
    grids = [
        chance.choice([(16, 16), (14, 18), (18, 14), (12, 21), (21, 12), (9, 27)])
        for _ in range(32 * MIXED_IMAGES)
    ]
    lengths = [rows * columns for rows, columns in grids]
    mask = (torch.arange(256) < torch.tensor(lengths)[:, None]).int().to(DEVICE)
    pixels = random_pixels(len(grids), 256, 768) * mask[:, :, None]
    more = {"pixel_attention_mask": mask, "spatial_shapes": torch.tensor(grids)}
    work = sum(block_operations(tower.config, length) for length in lengths)
    yield judge_mixed("NaFlex base", pooled("NaFlex base", tower, work, pixels, **more), work)


def mixed_grids(step: int) -> list[tuple[int, int]]:
    """Rows and columns of patches, from 14 to 48."""
    side = partial(random.Random(0).randrange, 14, 49, step)
    return [(side(), side()) for _ in range(MIXED_IMAGES)]


def with_compiled_blocks(module: Any, blocks: str) -> Any:
    """Compiled whole, it would compile again for each size; its blocks take any length."""
    compiled = copy.deepcopy(module)
    for block in compiled.get_submodule(blocks):
        block.compile(dynamic=True)
    return compiled


def pixtral() -> Iterator[Verdict]:
    tower, grids = material.random_tower("pixtral", DEVICE), mixed_grids(1)
    sizes = [(16 * rows, 16 * columns) for rows, columns in grids]
    images, narrow = [random_pixels(3, *size) for size in sizes], narrowed(tower)
    exact = tower(images[0][None].float()).last_hidden_state[0]
    padded = torch.stack(
        [torch.nn.functional.pad(i, (0, 768 - i.shape[2], 0, 768 - i.shape[1])) for i in images]
    )

    def singly(module: Any) -> list[Tensor]:
        return [module(image[None]).last_hidden_state[0] for image in images]

    compiled = with_compiled_blocks(narrow, "transformer.layers")
    runs: Runs = {
        f"{EAGER}, in one call": lambda: narrow(padded, sizes).last_hidden_state[0],
        f"{EAGER}, one at a time": partial(singly, narrow),
        f"{COMPILED}, one at a time": partial(singly, compiled),
        **ours(tower, "image_features", pixel_values=images),
    }
    work = sum(block_operations(tower.config, h * w, gated=True) for h, w in grids)
    seconds = race(f"Pixtral, {len(images)} mixed images", runs, exact, len(images), work, 3)
    yield judge_mixed("Pixtral", seconds, work)


def qwen_operations(config: Any, rows: int, columns: int) -> int:
    """For one image. All but a few blocks attend within windows."""
    side, tokens, width = (
        config.window_size // config.patch_size,
        rows * columns,
        config.hidden_size,
    )
    down, across = (n // side * side**2 + (n % side) ** 2 for n in (rows, columns))
    full = len(config.fullatt_block_indexes)
    pairs = full * tokens**2 + (config.depth - full) * down * across
    per_token = config.depth * (4 * width + 3 * config.intermediate_size)
    return 2 * width * (tokens * per_token + 2 * pairs)


def qwen() -> Iterator[Verdict]:
    tower, grids = material.random_tower("qwen2.5", DEVICE), mixed_grids(2)
    # Qwen's processor gives a still image as two equal frames.
    images = [random_pixels(h * w, 3, 1, 14 * 14).repeat(1, 1, 2, 1).flatten(1) for h, w in grids]
    thw, narrow = torch.tensor([(1, *grid) for grid in grids], device=DEVICE), narrowed(tower)
    pixels, exact = torch.cat(images), tower(images[0].float(), thw[:1]).pooler_output

    def singly(module: Any) -> list[Tensor]:
        return [module(i, grid[None]).pooler_output for i, grid in zip(images, thw, strict=True)]

    runs: Runs = {
        f"{EAGER}, in one call": lambda: narrow(pixels, thw).pooler_output,
        f"{EAGER}, one at a time": partial(singly, narrow),
        f"{COMPILED}, one at a time": partial(singly, with_compiled_blocks(narrow, "blocks")),
        **ours(tower, "image_features", pixel_values=pixels, image_grid_thw=thw.cpu()),
    }
    work = sum(qwen_operations(tower.config, *grid) for grid in grids)
    seconds = race(f"Qwen2.5-VL, {len(images)} mixed images", runs, exact, len(images), work, 3)
    yield judge_mixed("Qwen2.5-VL", seconds, work)


def latency() -> Iterator[Verdict]:
    tower, pixels = material.random_tower("siglip", DEVICE), random_pixels(1, 3, 224, 224)
    module = material.Pooled(tower)
    with mock.patch.dict(os.environ, VITPACK_CUDA_GRAPHS="1"):
        graphed = load(tower)
    runs: Runs = {
        EAGER: partial(in_batches, narrowed(module), 1, pixels),
        OURS: partial(load(tower).embed_images, pixel_values=pixels),
        f"{OURS} with graphs": partial(graphed.embed_images, pixel_values=pixels),
    }
    work = block_operations(tower.config, 196)
    seconds = race("SigLIP base, one image", runs, module(pixels.float()), 1, work, 101)
    for name, how in ((OURS, "by default"), (f"{OURS} with graphs", "with graphs")):
        share = seconds[name] / seconds[EAGER]
        measure = f"One image {how}, against eager"
        yield Verdict(measure, f"{share:.2f} of its time", "at most 0.35", share <= 0.35)


def new_sizes() -> Iterator[Verdict]:
    """What a server meets after its warm-up with one image."""
    model = load(material.random_tower("siglip", DEVICE))
    pixels, rows, ratios = random_pixels(max(NEW_SIZES), 3, 224, 224), [], []
    model.embed_images(pixel_values=pixels[:1])
    for size in NEW_SIZES:
        run = partial(model.embed_images, pixel_values=pixels[:size])
        first, later = timed(run), statistics.median(timed(run) for _ in range(7))
        rows.append([size, f"{first * 1e3:.1f}", f"{later * 1e3:.1f}", f"{first / later:.2f}"])
        ratios.append(first / later)
    table("SigLIP base, new batch sizes", ["Images", "First, ms", "Later, ms", "Ratio"], rows)
    for kind, ratio in (("batch of a new size", max(ratios[:-1])), ("full batch", ratios[-1])):
        measure = f"The first {kind}, against a later one"
        yield Verdict(measure, f"{ratio:.2f} times", "at most 2 times", ratio <= 2)


WORKLOADS: dict[str, Callable[[], Iterator[Verdict]]] = {
    "new-sizes": new_sizes,  # first, before other work has filled PyTorch's caches
    "siglip": partial(fixed, "siglip", "SigLIP base", 256, 196),
    "clip-l": partial(fixed, "clip-l", "CLIP L/14", 128, 257),
    "so400m": partial(fixed, "so400m", "So400m at 384", 64, 729),
    "naflex": naflex,
    "pixtral": pixtral,
    "qwen": qwen,
    "latency": latency,
}


@torch.no_grad()
def main(names: list[str]) -> None:
    if unknown := set(names) - set(WORKLOADS):
        sys.exit(f"there is no workload {unknown.pop()}; use {', '.join(WORKLOADS)}")
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU, and a CUDA build of PyTorch")
    os.environ.pop("VITPACK_CUDA_GRAPHS", None)  # the targets are for the default settings
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, peers in {peer_dtype()}")
    verdicts: list[Verdict] = []
    for name in names or WORKLOADS:
        torch.compiler.reset()
        verdicts += WORKLOADS[name]()
    table(
        f"Targets, with a dense rate of {dense_rate() / 1e12:.0f} TFLOP/s",
        ["Measure", "Found", "Target", "Met"],
        [[*verdict[:3], "yes" if verdict.met else "no"] for verdict in verdicts],
    )


if __name__ == "__main__":
    main(sys.argv[1:])
