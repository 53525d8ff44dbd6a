"""Qwen3-VL-Embedding-2B's widths, on random weights, beside transformers.

The argument is how many of the language model's 28 blocks to use, with as large a share of the
tower's 24. All 28 need about 14 GB, and more where transformers also runs in bfloat16.
"""

import copy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image

import vitpack
from benchmarks import material
from benchmarks.harness import race_transformers, scratch
from vitpack.backends.pytorch.base import processor_has

sys.path.append("tests")
from support import decoders

_TEXT = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5_000_000},
}
_VISION = {"hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
_BOUNDS = {"shortest_edge": 4 * 32**2, "longest_edge": 1800 * 32**2}
CAPTIONS = material.captions(16)


def save(path: Path, blocks: int) -> Any:
    """Its vocabulary is small, but has a token for each word, as the real one would."""
    words = decoders.tokenizer([*CAPTIONS, decoders.DEFAULT_PROMPT, "system\nuser\nassistant"], 999)
    depth = max(3, round(blocks * 24 / 28))
    deep = [max(n, depth * (n + 1) // 4 - 1) for n in range(3)]
    vision = {**_VISION, "depth": depth, "deepstack_visual_indexes": deep}
    text = {**_TEXT, "num_hidden_layers": blocks, "vocab_size": len(words)}
    torch.manual_seed(0)
    model = hf.Qwen3VLForConditionalGeneration(decoders.vl_config(words, vision, text)).eval()
    processor = hf.Qwen2VLImageProcessorPil(**{**decoders.IMAGES, "size": _BOUNDS})
    return decoders.save_vl_files(path, model, words, processor)


def picture_vector(saved: Any, file: Path) -> torch.Tensor:
    return decoders.vector(saved, [Image.open(file)])[None]


@torch.inference_mode()
def text_vectors(saved: Any, size: int) -> torch.Tensor:
    ids = [decoders.inputs(saved, [text])["input_ids"][0] for text in CAPTIONS]
    found = []
    for start in range(0, len(ids), size):
        batch = saved.tokenizer.pad({"input_ids": ids[start : start + size]}, return_tensors="pt")
        states = saved.model.model(**batch, use_cache=False).last_hidden_state
        found.append(states[torch.arange(len(states)), batch["attention_mask"].sum(1) - 1])
    return torch.cat(found).float()


def main(blocks: int = 14) -> None:
    with scratch() as folder:
        saved, file = save(Path(folder), blocks), Path(folder, "picture.jpg")
        material.photographs(1)[0].resize((640, 480)).save(file)
        load = partial(vitpack.load, folder, device="cpu")
        ours = {f"vitpack {name}": load(precision=name) for name in ("auto", "int8")}
        peers = {"transformers float32": saved}
        if processor_has("avx512_bf16"):  # without it, bfloat16 takes six times as long
            narrow = peers["transformers bfloat16"] = copy.copy(saved)
            narrow.model = copy.deepcopy(saved.model).bfloat16()
        runs = {name: partial(picture_vector, peer, file) for name, peer in peers.items()}
        runs |= {name: partial(model.embed_images, [file]) for name, model in ours.items()}
        race_transformers(f"A JPEG of 640x480, {blocks} of 28 blocks", runs, 5)
        runs = {name: partial(text_vectors, peer, len(CAPTIONS)) for name, peer in peers.items()}
        runs |= {name: partial(model.embed_texts, CAPTIONS) for name, model in ours.items()}
        tokens = np.mean([decoders.inputs(saved, [text])["input_ids"].numel() for text in CAPTIONS])
        title = f"Texts of {tokens:.0f} tokens with their template, {blocks} of 28 blocks"
        race_transformers(title, runs, 5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
