"""EmbeddingGemma 2 beside transformers and OpenVINO: pictures, texts, and a cold search."""

import compileall
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image

import vitpack
from benchmarks import material, peers
from benchmarks.harness import interleave, race_transformers, scratch, table, whole_process

NAME = "google/embeddinggemma-2"
_WITH_TORCHVISION = ".venv-open-clip/bin/python"  # sentence-transformers needs it for this model
# Kind to the peer: neither the image tower nor the audio tower, and no look at the network.
_QUERY_SCRIPT = """
import sys, torch
from sentence_transformers import SentenceTransformer
unused = {"audio_config": None, "vision_config": None}
options = {"config_kwargs": unused, "model_kwargs": {"dtype": torch.float32}}
model = SentenceTransformer(sys.argv[1], device="cpu", local_files_only=True, **options)
model.encode("a cat", prompt_name="query")
"""
Runs = dict[str, Callable[[], Any]]


@cache
def reference() -> tuple[Any, Any]:
    model = hf.AutoModel.from_pretrained(NAME, audio_config=None, dtype=torch.float32)
    return model, hf.AutoTokenizer.from_pretrained(NAME)


class MeanOfTokens(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = reference()[0]

    def forward(self, input_ids: torch.Tensor, **more: Any) -> torch.Tensor:
        states = self.model(input_ids=input_ids, **more).last_hidden_state
        mask = more["attention_mask"]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@torch.inference_mode()
def in_batches(items: Sequence[Any], size: int, prepare: Callable[[Any], Any]) -> torch.Tensor:
    batches = (items[start : start + size] for start in range(0, len(items), size))
    return torch.cat([MeanOfTokens()(**prepare(batch)) for batch in batches])


def text_inputs(texts: Sequence[str]) -> Any:
    return reference()[1](list(texts), padding=True, return_tensors="pt")


def picture_inputs(tokens: int, files: Sequence[str]) -> dict[str, torch.Tensor]:
    processor = hf.Gemma4ImageProcessorPil(max_soft_tokens=tokens)
    pixels = dict(processor(list(map(Image.open, files)), return_tensors="pt"))
    counts = pixels.pop("num_soft_tokens_per_image")
    used = int((pixels["image_position_ids"][..., 0] >= 0).sum(1).max())
    pixels = {name: values[:, :used] for name, values in pixels.items()}  # padding only costs time
    return {**pixels, **text_inputs([f"<|image>{'<|image|>' * int(n)}<image|>" for n in counts])}


def ours(call: Callable[[vitpack.Model], Any], **options: Any) -> Runs:
    load = partial(vitpack.load, NAME, device="cpu", **options)
    return {f"vitpack {name}": partial(call, load(precision=name)) for name in ("auto", "int8")}


def pictures(tokens: int, count: int) -> None:
    prepare = partial(picture_inputs, tokens)
    with scratch() as folder:
        files = [f"{folder}/{number}.jpg" for number in range(count)]
        for image, file in zip(material.photographs(count), files, strict=True):
            image.resize((640, 480)).save(file)
        runs: Runs = {
            f"transformers float32, batches of {size}": partial(in_batches, files, size, prepare)
            for size in (1, count)
        }
        traced = peers.openvino_traced(MeanOfTokens().eval(), prepare(files[:1]))
        runs["OpenVINO"] = lambda: np.concatenate([traced(prepare([file])) for file in files])
        runs |= ours(lambda model: model.embed_images(files), max_image_tokens=tokens)
        race_transformers(f"JPEGs of 640x480 at {tokens} tokens", runs, 3)


def texts() -> None:
    captions = material.captions(16)
    for size, title in ((1, "one at a time"), (16, "in one batch")):
        runs: Runs = {"transformers float32": partial(in_batches, captions, size, text_inputs)}
        groups = [captions[start : start + size] for start in range(0, 16, size)]
        runs |= ours(lambda model, groups=groups: np.vstack(list(map(model.embed_texts, groups))))
        race_transformers(f"16 short texts, {title}", runs, 5)


def long_texts() -> None:
    """Four blocks of the 24 see the whole text, so their share grows with its length."""
    model, lengths = vitpack.load(NAME, device="cpu"), (1024, 2048, 4096, 8192)
    ids = np.random.default_rng(0).integers(1000, 200_000, (1, max(lengths)))
    runs = {str(n): partial(model.embed_texts, input_ids=ids[:, :n]) for n in lengths}
    seconds, _ = interleave(runs, 3, warm_up=False)
    rows = [[n, f"{taken:.2f}", f"{1000 * taken / int(n):.2f}"] for n, taken in seconds.items()]
    table("One long text, auto", ["Tokens", "Seconds", "Milliseconds a token"], rows)


def cold_search() -> None:
    compileall.compile_dir(vitpack.__path__[0], quiet=1)  # as installing does, unless in place
    model = vitpack.load(NAME, device="cpu", precision="int8", max_image_tokens=70)
    with scratch() as folder:
        vitpack.embed_to_store(model, material.PHOTOGRAPHS[:2], f"{folder}/store")
        search = [sys.executable, "-m", "vitpack", "search", f"{folder}/store", "a cat"]
        commands = {
            "A sentence-transformers script": [_WITH_TORCHVISION, "-c", _QUERY_SCRIPT, NAME],
            "vitpack search": search,
            "vitpack search, int8": [*search, "--precision=int8"],
        }
        rounds = [[whole_process(*command) for command in commands.values()] for _ in range(3)]
    medians = np.median(rounds, axis=0)
    rows = [
        [name, f"{seconds:.2f}", f"{seconds / medians[0, 0]:.3f}", f"{peak:.0f}"]
        for name, (seconds, peak) in zip(commands, medians, strict=True)
    ]
    table("One query, from a cold start", ["Command", "Seconds", "Ratio", "Peak MB"], rows)


WORKLOADS = {
    "70": partial(pictures, 70, 4),
    "280": partial(pictures, 280, 1),
    "texts": texts,
    "long": long_texts,
    "search": cold_search,
}

if __name__ == "__main__":
    for workload in sys.argv[1:] or WORKLOADS:
        WORKLOADS[workload]()
