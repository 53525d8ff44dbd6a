"""Altered copies of a checkpoint."""

import json
import shutil

from safetensors.torch import load_file, save_file


def copy_of(saved, target, weights=None, config=None, processor=None):
    """Each editor changes its dictionary in place, or returns a new one."""
    shutil.copytree(saved.path, target)
    if weights:
        tensors = {k: v.clone() for k, v in load_file(target / "model.safetensors").items()}
        save_file(_apply(weights, tensors), target / "model.safetensors")
    for name, edit in (("config.json", config), ("preprocessor_config.json", processor)):
        if edit:
            content = _apply(edit, json.loads((target / name).read_text()))
            (target / name).write_text(json.dumps(content))
    return target


def as_sentence_transformer(saved, target, *later_modules):
    """As sentence-transformers 2 saved a CLIP, with more modules after it."""
    shutil.copytree(saved.path, target / "0_CLIPModel")
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}",
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(["CLIPModel", *later_modules])
    ]
    (target / "modules.json").write_text(json.dumps(modules))
    return target


def _apply(edit, content):
    result = edit(content)
    return result if isinstance(result, dict) else content
