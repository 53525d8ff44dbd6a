"""Which layout applies, where a checkpoint has open_clip's beside another."""

from pathlib import Path

from vitpack.checkpoint.files import Files, read_json
from vitpack.checkpoint.tensors import weight_files
from vitpack.families import has_reader
from vitpack.families.base import Config

OPEN_CLIP_CONFIG = "open_clip_config.json"


def choose_config(files: Files, folder: str, name: str, path: Path) -> Config:
    """`name` is the first config found. transformers' wins, whichever of them is cached."""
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
