"""`load` and `from_weights`."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

from vitpack.arrays.interop import Array, require_torch
from vitpack.checkpoint import Checkpoint
from vitpack.engine.config import Options, config_from_user
from vitpack.engine.loading import assemble
from vitpack.errors import VitpackError
from vitpack.model.model import Model
from vitpack.spec import DEFAULT_MODEL


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    **options: Unpack[Options],
) -> Model:
    """Opens a checkpoint by its hub name or folder.

    device: "auto" (CUDA where there is one) or any PyTorch device.
    precision: "auto", "float32", "bfloat16", "float16", "int16", "int8" or "fp8".
    towers: read these ("image", "text") now and no others; by default, each on first use.
    num_layers: read only the first blocks of each tower.
    image_size: run a fixed-size tower at another size.
    max_patches: NaFlex's budget for one image.
    max_image_tokens: the budget of Gemma 4's tower: 70, 140, 280, 560 or 1120.
    dimensions: cut vectors to this length, if the model was trained for that.
    min_pixels, max_pixels: a Qwen tower resizes images to lie between these.
    tiling: False gives a VLM that cuts images into tiles just one for each.
    parallel, group: "tensor" or "data", over a torch.distributed process group.
    fast_decode: decode large JPEGs at a reduced scale, which changes vectors slightly.
    color_profiles: False ignores colour profiles and HDR, as transformers does.
    max_decoded_pixels, max_file_bytes: refuse larger images.
    """
    return _start(lambda: Checkpoint.open(model, revision, subfolder), options, eager=False)


def from_weights(
    config: Mapping[str, Any],
    weights: Iterable[tuple[str, Array]] | Mapping[str, Array],
    **options: Unpack[Options],
) -> Model:
    """Builds a model from a config and named tensors, with the options of `load`.

    Images get their family's default preprocessing. There is no tokenizer: pass `input_ids=`.
    """
    return _start(lambda: Checkpoint.from_weights(config, weights), options, eager=True)


def _start(find: Callable[[], Checkpoint], options: Options, eager: bool) -> Model:
    parallel = options.get("parallel")
    if parallel in ("tensor", "data"):
        require_torch("parallel=")
        from vitpack.model.ranks import RankModel
        from vitpack.parallel.engines import open_on_ranks

        return RankModel(open_on_ranks(find, options))
    if (parallel, options.get("group")) != (None, None):
        raise VitpackError(f"parallel must be 'tensor' or 'data', not {parallel!r}")
    config = config_from_user(options)
    engine = assemble(find(), config)
    if eager:
        engine.towers.read_weights()
    return Model(engine)
