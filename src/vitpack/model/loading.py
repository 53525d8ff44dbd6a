"""`load` and `from_weights`."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Literal, TypedDict, Unpack

import torch
from torch import Tensor

from vitpack.arguments import as_list, is_integer
from vitpack.backends import choose_backend
from vitpack.backends.sharded import ShardedBackend
from vitpack.checkpoint import Checkpoint
from vitpack.errors import VitpackError
from vitpack.families.preprocessing import square
from vitpack.inputs.decoding import DecodeSettings
from vitpack.model.context import Context
from vitpack.model.image_encoder import ImageEncoder
from vitpack.model.model import Model
from vitpack.model.parallel import DataRunner, TensorRunner
from vitpack.model.running import Runner
from vitpack.model.team import Team
from vitpack.model.text_encoder import TextEncoder
from vitpack.spec import DEFAULT_MODEL, Size


class Options(TypedDict, total=False):
    device: str | torch.device
    precision: str
    towers: Iterable[str] | None
    num_layers: int | None
    image_size: int | Size | None
    max_patches: int | None
    parallel: Literal["tensor", "data"] | None
    group: Any
    fast_decode: bool
    max_pixels: int | None
    max_file_bytes: int | None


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
    parallel, group: "tensor" or "data", over a torch.distributed process group.
    fast_decode: decode large JPEGs at a reduced scale, which changes vectors slightly.
    max_pixels, max_file_bytes: refuse larger images.
    """
    return _start(lambda: Checkpoint.open(model, revision, subfolder), options, eager=False)


def from_weights(
    config: Mapping[str, Any],
    weights: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor],
    **options: Unpack[Options],
) -> Model:
    """Builds a model from a config and named tensors, with the options of `load`.

    Images get their family's default preprocessing. There is no tokenizer: pass `input_ids=`.
    """
    return _start(lambda: Checkpoint.from_weights(config, weights), options, eager=True)


def recipe_of(model: Model) -> dict[str, Any]:
    """The keywords with which `load` gives the same model in another process."""
    checkpoint = model._context.checkpoint
    if (files := checkpoint.files) is None:
        raise VitpackError("other processes cannot load a model that came from from_weights")
    place = {"model": files.name, "revision": files.revision, "subfolder": checkpoint.folder}
    return {**place, **model._options}


def _start(find: Callable[[], Checkpoint], options: Options, eager: bool) -> Model:
    parallel = options.get("parallel")
    if parallel not in ("tensor", "data") and (parallel, options.get("group")) != (None, None):
        raise VitpackError(f"parallel must be 'tensor' or 'data', not {parallel!r}")
    team = Team(options.get("group"), options.get("device", "auto")) if parallel else None
    with team.together() if team else nullcontext():
        _check(options)
        # All ranks read their weights now, so that one rank's failure cannot strand the others.
        model = _assemble(find(), options, team, eager or team is not None)
        if team is not None:
            same = {k: value for k, value in model._options.items() if k not in ("device", "group")}
            team.agree((model._spec, model.precision, same))
    return model


def _runner(options: Options, team: Team | None) -> Runner:
    device = team.device if team else options.get("device", "auto")
    backend, _ = choose_backend(device, options.get("precision", "auto"))
    if team is None:
        return Runner(backend)
    if options["parallel"] == "data":
        return DataRunner(backend, team)
    return TensorRunner(ShardedBackend(backend, team.group), team)


def _check(options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        known = ", ".join(Options.__annotations__)
        raise VitpackError(f"the keyword {unknown[0]}= is unknown; these are known: {known}")
    least = {
        "num_layers": 0,
        "image_size": 1,
        "max_patches": 1,
        "max_pixels": 1,
        "max_file_bytes": 1,
    }
    for name, minimum in least.items():
        value = options.get(name)
        if value is None or (name == "image_size" and isinstance(value, Size)):
            continue
        if not is_integer(value) or value < minimum:
            also = " or a vitpack.Size" if name == "image_size" else ""
            raise VitpackError(f"{name} must be a whole number from {minimum}{also}, not {value!r}")


def _assemble(checkpoint: Checkpoint, options: Options, team: Team | None, eager: bool) -> Model:
    spec = checkpoint.architecture.spec
    depths = {
        name: t.transformer.depth for name, t in [("image", spec.image), ("text", spec.text)] if t
    }
    asked = options.get("towers")
    towers = list(depths) if asked is None else as_list(asked)
    if not towers or not all(tower in list(depths) for tower in towers):
        raise VitpackError(f"towers={asked!r} does not fit this model, which has {list(depths)}")
    num_layers = options.get("num_layers")
    if num_layers is not None and num_layers > (most := max(depths[tower] for tower in towers)):
        raise VitpackError(f"num_layers={num_layers} is more than the checkpoint's {most} blocks")

    context = Context(checkpoint, _runner(options, team), num_layers)
    size, max_patches = options.get("image_size"), options.get("max_patches")
    decoding = DecodeSettings(
        options.get("max_pixels") or DecodeSettings.max_pixels,
        options.get("max_file_bytes") or DecodeSettings.max_bytes,
        bool(options.get("fast_decode")),
    )
    size = size if size is None or isinstance(size, Size) else square(size)
    if spec.image is None and (size or max_patches):
        raise VitpackError("image_size and max_patches need an image tower; this model has none")
    images = ImageEncoder(context, size, max_patches, decoding) if "image" in towers else None
    texts = TextEncoder(context) if "text" in towers else None
    if eager or asked is not None:  # these properties read the weights
        _ = images and (images.tower, images.projector), texts and texts.tower
    # Replicas load from these again, so an iterator that has been read would not do.
    return Model(context, images, texts, {**options, "towers": None if asked is None else towers})
