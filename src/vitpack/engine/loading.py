"""From the keywords of `load` to an engine."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal, TypedDict, Unpack

from vitpack.arguments import as_list, is_integer
from vitpack.backends import choose_backend
from vitpack.backends.base import Backend
from vitpack.checkpoint import Checkpoint
from vitpack.engine.images import ImageSide, SizeOptions
from vitpack.engine.info import ModelInfo
from vitpack.engine.local import LocalEngine
from vitpack.engine.once import Once
from vitpack.errors import VitpackError
from vitpack.families.preprocessing import square
from vitpack.inputs.texts import TextPreparer
from vitpack.inputs.tokenizing import load_tokenizer
from vitpack.nn.builder import Builder
from vitpack.spec import AreaBounds, DecodeSettings, ModelSpec, Size


class Options(TypedDict, total=False):
    device: Any  # a name, or a torch.device
    precision: str
    towers: Iterable[str] | None
    num_layers: int | None
    image_size: int | Size | None
    max_patches: int | None
    parallel: Literal["tensor", "data"] | None
    group: Any
    fast_decode: bool
    color_profiles: bool
    min_pixels: int | None
    max_pixels: int | None
    max_decoded_pixels: int | None
    tiling: bool
    max_file_bytes: int | None
    stray_projection: bool


def open_engine(
    model: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str | None = None,
    **options: Unpack[Options],
) -> LocalEngine:
    check_options(options)
    return assemble(Checkpoint.open(model, revision, subfolder), backend_for(options), options)


def backend_for(options: Options) -> Backend[Any]:
    backend, _ = choose_backend(options.get("device", "auto"), options.get("precision", "auto"))
    return backend


def check_options(options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        known = ", ".join(Options.__annotations__)
        raise VitpackError(f"the keyword {unknown[0]}= is unknown; these are known: {known}")
    least = {
        "num_layers": 0,
        "image_size": 1,
        "max_patches": 1,
        "min_pixels": 1,
        "max_pixels": 1,
        "max_decoded_pixels": 1,
        "max_file_bytes": 1,
    }
    for name, minimum in least.items():
        value = options.get(name)
        if value is None or (name == "image_size" and isinstance(value, Size)):
            continue
        if not is_integer(value) or value < minimum:
            also = " or a vitpack.Size" if name == "image_size" else ""
            raise VitpackError(f"{name} must be a whole number from {minimum}{also}, not {value!r}")


def assemble(
    checkpoint: Checkpoint, ops: Backend[Any], options: Options, builder: type[Builder] = Builder
) -> LocalEngine:
    if options.get("stray_projection"):
        checkpoint.use_stray_projection()
    spec, asked = checkpoint.architecture.spec, options.get("towers")
    towers = _towers(spec, asked, options.get("num_layers"))
    size, max_patches = options.get("image_size"), options.get("max_patches")
    size = size if size is None or isinstance(size, Size) else square(size)
    most, rule = options.get("max_pixels"), spec.preprocessing and spec.preprocessing.resize
    limits = [options.get("max_decoded_pixels"), None if isinstance(rule, AreaBounds) else most]
    sizes = SizeOptions(
        size, max_patches, options.get("min_pixels"), most, _is_on(options.get("tiling"))
    )
    if spec.image is None and (size or max_patches):
        raise VitpackError("image_size and max_patches need an image tower; this model has none")
    decoding = DecodeSettings(
        min(filter(None, limits), default=DecodeSettings.max_pixels),
        options.get("max_file_bytes") or DecodeSettings.max_bytes,
        bool(options.get("fast_decode")),
        _is_on(options.get("color_profiles")),
    )
    images = ImageSide(checkpoint, sizes, decoding) if "image" in towers else None
    texts = None
    if spec.text and "text" in towers:
        tokenizer = Once(partial(load_tokenizer, checkpoint, spec.text.tokenizer))
        texts = TextPreparer(spec.text, tokenizer)
    # Replicas load from these again, so an iterator that has been read would not do.
    kept = {**options, "towers": None if asked is None else towers}
    engine = LocalEngine(ModelInfo(checkpoint, ops, images, texts, kept), checkpoint, ops, builder)
    if asked is not None:
        engine.read_weights()
    return engine


def _is_on(switch: object) -> bool:
    """As for the other keywords, None means the default."""
    return switch is None or bool(switch)


def _towers(spec: ModelSpec, asked: object, num_layers: int | None) -> list[str]:
    present = {"image": spec.image, "text": spec.text}
    depths = {name: tower.transformer.depth for name, tower in present.items() if tower}
    towers = list(depths) if asked is None else as_list(asked)
    if not towers or not all(tower in list(depths) for tower in towers):
        raise VitpackError(f"towers={asked!r} does not fit this model, which has {list(depths)}")
    if num_layers is not None and num_layers > (most := max(depths[tower] for tower in towers)):
        raise VitpackError(f"num_layers={num_layers} is more than the checkpoint's {most} blocks")
    return towers
