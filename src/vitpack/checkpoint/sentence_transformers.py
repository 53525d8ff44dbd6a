"""sentence-transformers' layout: a list of modules, of which the first may be a whole CLIP."""

import json
from pathlib import Path

from vitpack.checkpoint.files import damaged, is_inner_path
from vitpack.errors import CheckpointError

MODULES = "modules.json"
_ENCODERS = ("CLIPModel", "Transformer")  # the second has replaced the first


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
