"""The layouts besides transformers' own: open_clip's and sentence-transformers'."""

import json
from pathlib import Path

from vitpack.checkpoint.files import Files, damaged, is_inner_path, read_json
from vitpack.checkpoint.tensors import weight_files
from vitpack.errors import CheckpointError
from vitpack.families import has_reader
from vitpack.families.base import Config

OPEN_CLIP_CONFIG = "open_clip_config.json"
MODULES = "modules.json"  # sentence-transformers' list, of which the first may be a whole CLIP
_ENCODERS = ("CLIPModel", "Transformer")  # the second has replaced the first


def choose_config(files: Files, folder: str, name: str, path: Path) -> Config:
    """`name` is the first config found. transformers' wins over open_clip's, cached or not."""
    usual, other = f"{folder}config.json", folder + OPEN_CLIP_CONFIG
    if name == other:
        files.first([other], companions=[usual])
        path = files.at_hand(usual) or path
    config, weights = read_json(path), weight_files(folder)
    if has_reader(config) and (config["model_type"] != "clip" or any(map(files.at_hand, weights))):
        return config
    # It may be timm's config.json, or one for transformers that comes without its weights.
    found = files.fetch_if_reachable(other)
    if found is None or (has_reader(config) and any(map(files.may_have, weights))):
        return config
    return read_json(found)


def encoder_folder(path: Path) -> str:
    """Where, beside this list of modules, transformers' files are."""
    try:
        modules = json.loads(path.read_bytes())
        first, *later = (module["type"].rpartition(".")[2] for module in modules)
        folder: str = modules[0]["path"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, "it is not a list of modules, each with a type and a path") from error
    if not is_inner_path(folder):
        raise damaged(path, "its first module's path is not within the checkpoint")
    if first not in _ENCODERS or set(later) - {"Normalize"}:
        raise CheckpointError(
            f"{path} lists the sentence-transformers modules {', '.join([first, *later])}; "
            "only a CLIP model is implemented, with at most Normalize after it"
        )
    return folder
