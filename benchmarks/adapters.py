"""A LoRA adapter against its base: the speed of running it, and the cost of loading it."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import vitpack
from benchmarks import material
from benchmarks.harness import SIGLIP, interleave, scratch, table, whole_process

RANK, IMAGES = 16, 16
LAYERS = {f"self_attn.{name}_proj": (768, 768) for name in ("q", "k", "v", "out")}
LAYERS |= {"mlp.fc1": (3072, 768), "mlp.fc2": (768, 3072)}
LOAD = "import sys, vitpack; vitpack.load(sys.argv[1], device='cpu', towers=['image'])"


def save_adapter(folder: Path) -> None:
    random, tensors = np.random.default_rng(0), {}
    for block in range(12):
        for layer, (outputs, inputs) in LAYERS.items():
            name = f"base_model.model.vision_model.encoder.layers.{block}.{layer}"
            for half, shape in {"A": (RANK, inputs), "B": (outputs, RANK)}.items():
                tensors[f"{name}.lora_{half}.weight"] = random.random(shape, np.float32) / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": SIGLIP, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))


with scratch() as adapter:
    save_adapter(Path(adapter))
    names, images = {"The base": SIGLIP, "With an adapter": adapter}, material.photographs(IMAGES)
    runs = {
        title: partial(vitpack.load(name, device="cpu").embed_images, images)
        for title, name in names.items()
    }
    seconds, vectors = interleave(runs, 7)
    assert not np.allclose(*vectors.values())
    loads = {
        title: partial(whole_process, sys.executable, "-c", LOAD, name)
        for title, name in names.items()
    }
    loading, last = interleave(loads, 3)
    rows = [
        [title, f"{IMAGES / seconds[title]:.1f}", f"{loading[title]:.2f}", f"{last[title][1]:.0f}"]
        for title in names
    ]
    table("LoRA on every linear layer", ["Model", "Images/s", "Seconds to load", "Peak MB"], rows)
