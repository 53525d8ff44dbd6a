"""The options that several commands share."""

import gc
import glob
import os
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from vitpack.spec import Precision
from vitpack.system import paths

if TYPE_CHECKING:
    from vitpack.engine import Engine
    from vitpack.model.model import Model
    from vitpack.store.reader import Reader

PRECISIONS = ("auto", *get_args(Precision))


def check_precision(value: str) -> str:
    if value not in PRECISIONS:
        raise typer.BadParameter(f"use one of {', '.join(PRECISIONS)}")
    return value


def expand_wildcards(values: list[str] | None) -> list[str]:
    """Windows' shells leave that to the program. Brackets are part of a name there."""
    expanded = []
    for value in values or ():
        is_pattern = paths.WINDOWS and "://" not in value and {"*", "?"} & set(value)
        pattern = os.path.expanduser(value).replace("[", "[[]")  # noqa: PTH111
        found = glob.glob(pattern, recursive=True) if is_pattern else []  # noqa: PTH207
        expanded += sorted(found) or [value]
    return expanded


ModelName = Annotated[str, typer.Option("--model", "-m", help="A hub name or a folder.")]
StoreModel = Annotated[
    str | None, typer.Option("--model", "-m", help="Where the store's model is, if it moved.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
Subfolder = Annotated[str | None, typer.Option(help="The model's folder within the checkpoint.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, or any PyTorch device.")]
Devices = Annotated[str, typer.Option(help="A device, or several for replicas: cuda:0,cuda:1.")]
PrecisionName = Annotated[str, typer.Option(callback=check_precision, help=", ".join(PRECISIONS))]
ImageSize = Annotated[int | None, typer.Option(min=1, help="Run a fixed-size tower at this size.")]
MaxPatches = Annotated[int | None, typer.Option(min=1, help="NaFlex's budget for one image.")]
MinPixels = Annotated[int | None, typer.Option(min=1, help="Qwen: enlarge smaller images.")]
MaxPixels = Annotated[int | None, typer.Option(min=1, help="Qwen: shrink larger images.")]
NoTiling = Annotated[bool, typer.Option("--no-tiling", help="Give a tiling VLM one tile an image.")]
FastDecode = Annotated[
    bool, typer.Option("--fast-decode", help="Decode large JPEGs at a reduced scale.")
]
NoColorProfiles = Annotated[
    bool,
    typer.Option("--no-color-profiles", help="Ignore colour profiles and HDR, like transformers."),
]
MaxMegapixels = Annotated[float, typer.Option(min=1e-6, max=1e6, help="Refuse larger images.")]
MaxFileMb = Annotated[float, typer.Option(min=1e-6, max=1e6, help="Refuse larger files.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Images = Annotated[
    list[str],
    typer.Argument(callback=expand_wildcards, help="Image files, folders, shards or lists."),
]


def split_devices(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def load_model(name: str, **options: Any) -> "Model":
    from vitpack.model.model import Model

    return Model(load_engine(name, **options))


def load_stored_engine(
    reader: "Reader", model: str | None, precision: str, device: str
) -> "Engine":
    keywords = reader.manifest.keywords()
    own = keywords.pop("model")
    return load_engine(model or own, precision=precision, device=device, **keywords)


def load_engine(name: str, **options: Any) -> "Engine":
    from PIL import Image

    from vitpack.engine import open_engine

    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    Image.MAX_IMAGE_PIXELS = None  # the decoder has its own limit, and this process is ours
    return open_engine(name, **options)
