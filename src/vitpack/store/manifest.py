"""`_vitpack.json`: what made a store's vectors, and so what may be added to it."""

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

from vitpack.engine import Embed, Engine, Modality, ModelIdentity, ModelInfo, Recipe
from vitpack.errors import VitpackError, keyword
from vitpack.sources import CAPTION_SCORE
from vitpack.sources.arrow_values import without_layout
from vitpack.sources.locations import TEMPORARY, Location, cause_of
from vitpack.spec import LongSideCap, PatchBudget, ResizeShortestEdge, Size, Stretch
from vitpack.store.parts import OWN_COLUMNS, list_parts
from vitpack.store.upgrades import upgrade_manifest

FORMAT_VERSION = 1
MANIFEST = "_vitpack.json"
LOCK = "_lock"
_STRAY = "stray_projection"
_PREPROCESSING_OPTIONS = ("image_size", "max_patches", "fast_decode")
_LAYOUT = re.compile(  # in a type's name, what `without_layout` takes from the type
    r"large_(?=string|binary|list)|(?<=string|binary)_view|, indices=\w+, ordered=\d"
    r"|(?<=list<)\w+: | \('[^']*'\)"
)


@dataclass(frozen=True)
class Manifest:
    model: ModelIdentity
    inputs: str  # "images" or "texts"
    dim: int
    preprocessing: dict[str, Any] | None  # of images
    load_options: dict[str, Any]  # those of `load` that the preprocessing came from
    columns: dict[str, str]  # the kept ones, with their types
    root: str | None = None

    @classmethod
    def of(
        cls,
        info: ModelInfo,
        modality: Modality,
        task: Embed,
        kept: list[Any],
        root: Location | None,
    ) -> Self:
        config = vars(info.config)
        options = {name: config[name] for name in _PREPROCESSING_OPTIONS if config[name]}
        options[_STRAY] = info.config.stray_projection
        return cls(
            model=info.identity(),
            inputs=f"{modality}s",
            dim=info.dim_of(modality),
            preprocessing=_describe_preprocessing(info, task) if modality == "image" else None,
            load_options=options,
            columns={field.name: str(field.type) for field in kept},
            root=None if root is None else str(root),
        )

    @classmethod
    def read(cls, store: Location) -> "Manifest | None":
        """None if the place is free for a new store."""
        status = store.status()
        if status is None:
            return None
        names = store.children() if status.is_folder else {"": status}
        if MANIFEST not in names:
            if all(name.startswith((TEMPORARY, LOCK, ".DS_Store", "lost+found")) for name in names):
                return None
            raise VitpackError(
                f"{store} is not a vitpack store: it has no {MANIFEST}, and is not an empty folder"
            )
        try:
            content = json.loads((store / MANIFEST).read())
            if content["format_version"] > FORMAT_VERSION:
                raise VitpackError(
                    f"{store} has format version {content['format_version']}, and this vitpack "
                    f"reads up to {FORMAT_VERSION}; upgrade vitpack"
                )
            return cls._parse(upgrade_manifest(content))
        except (KeyError, TypeError, ValueError) as error:
            raise VitpackError(f"{store / MANIFEST} is damaged ({error!r}); restore it") from error

    @classmethod
    def _parse(cls, content: dict[str, Any]) -> Self:
        options = content["load_options"]
        if isinstance(size := options.get("image_size"), dict):
            options["image_size"] = Size(**size)
        model = ModelIdentity(content["model"], content["subfolder"], content["revision"])
        rest = {
            name: content[name] for name in ("inputs", "dim", "preprocessing", "columns", "root")
        }
        return cls(model, load_options=options, **rest)

    def write(self, store: Location) -> None:
        own = asdict(self)
        model = own.pop("model")
        content = {"format_version": FORMAT_VERSION, "model": model.pop("name"), **model, **own}
        text = json.dumps(content, indent=2, default=int)  # a size may be a NumPy integer
        (store / MANIFEST).write(f"{text}\n".encode())

    def keywords(self) -> dict[str, Any]:
        """The keywords with which `open_engine` loads the store's model."""
        model, profiles = self.model, False if self._color_profiles is False else None
        place = {"model": model.name, "subfolder": model.subfolder, "revision": model.revision}
        return {**place, **self.load_options, "color_profiles": profiles}

    @property
    def _color_profiles(self) -> bool | None:
        """None for a store of texts."""
        return None if self.preprocessing is None else "color_profiles" in self.preprocessing

    def image_task(self, info: ModelInfo, store: Location) -> Embed:
        """The store's setting for colour profiles overrides a default, but not a user's choice."""
        stored, chosen = self._color_profiles, info.config.color_profiles
        if stored is not None and chosen is not None and chosen != stored:
            option = "--no-color-profiles (color_profiles=False)" if stored else "color_profiles="
            raise VitpackError(
                f"{store} was made {'with' if stored else 'without'} colour profiles; "
                f"leave {option} out, or use another store"
            )
        return Embed(ignore_profiles=stored is False)

    def engine_as_made(self, engine: Engine, store: Location) -> Engine:
        """Loads the model again if it treats a stray projection otherwise than the store's did."""
        info, applied = engine.info, self.load_options[_STRAY]
        if not (info.ignores_projection() if applied else info.config.stray_projection):
            return engine
        if not info.name:
            raise VitpackError(
                f"{store} was made with a projection that its model's class has no place for; "
                "save the config and the weights in a folder, and load that"
            )
        return Recipe.of(info).changed(stray_projection=applied).open()

    def require_same_model(self, model: ModelIdentity, store: Location) -> None:
        if model != self.model:
            raise VitpackError(
                f"{store} holds vectors of the model {self.model} at revision "
                f"{self.model.revision}, not of {model} at {model.revision}; use that model, or "
                "another store"
            )

    def require_match(self, other: "Manifest", kept: list[Any], store: Location) -> None:
        """`kept` has the fields that `other.columns` names."""
        self.require_same_model(other.model, store)
        cures = {"inputs": keyword("texts"), "dim": "model", "preprocessing": "settings"}
        for name, cure in (cures | {"columns": keyword("keep_columns")}).items():
            have, got = getattr(self, name), getattr(other, name)
            if name == "columns" and have != got:
                have, got = self._without_layout(kept, store)
                if (CAPTION_SCORE in have) != (CAPTION_SCORE in got):
                    cure = keyword("caption_column")
            _require_equal(name, have, got, cure, store)

    def require_same_preprocessing(self, info: ModelInfo, store: Location) -> None:
        """For a model that is to embed queries. `image_task` sees to colour profiles."""
        if self.preprocessing is not None and info.has_images:
            given = _describe_preprocessing(info, Embed(ignore_profiles=True))
            own = {key: v for key, v in self.preprocessing.items() if key != "color_profiles"}
            _require_equal("preprocessing", own, given, "settings", store)

    def _without_layout(self, kept: list[Any], store: Location) -> list[dict[str, str]]:
        """The types of the store's columns and of `kept`, in a form that can be compared."""
        for part in list_parts(store):
            with suppress(FileNotFoundError):  # a running job has merged it away
                stored = list(part.describe()[1])[len(OWN_COLUMNS) :]
                return [{f.name: str(without_layout(f.type)) for f in s} for s in (stored, kept)]
        # Until there is a part there are only the types' names, which Arrow cannot parse.
        sides = self.columns, {field.name: str(field.type) for field in kept}
        return [{name: _LAYOUT.sub("", kind) for name, kind in side.items()} for side in sides]


def _require_equal(name: str, have: Any, got: Any, cure: str, store: Location) -> None:
    if have == got:
        return
    if name == "preprocessing":
        keys = [key for key in have if have[key] != got.get(key)]
        have, got = ({key: side.get(key) for key in keys} for side in (have, got))
    cause = f"{store} was made with other {name} ({have}, not {got})"
    raise VitpackError(f"{cause}; use the same {cure}, or another store")


def _describe_preprocessing(info: ModelInfo, task: Embed) -> dict[str, Any]:
    """Spelt out, since it is part of the format and must not follow the code's own names."""
    # A key only when on: a vitpack that knows no profiles then adds to just the stores that it can.
    profiles = info.config.decoding.color_profiles and not task.ignore_profiles
    preprocessing = info.images.preprocessing
    match preprocessing.resize:
        case Stretch(size):
            resize = f"stretch to {size}"
        case ResizeShortestEdge(size):
            resize = f"cover {size}"
        case PatchBudget(patches, side):
            resize = f"fill {patches} patches of {side}"
        case LongSideCap(cap, unit):
            resize = f"cap at {cap} in units of {unit}"
        case _:
            assert preprocessing.resize is None, "towers with other rules give no vectors"
            resize = "none"
    rounding = ", margins rounded to even" if preprocessing.crop_to_even else ""
    return {
        "resize": resize if preprocessing.rounds else f"{resize}, in floats",
        "resample": preprocessing.resample,
        "crop": preprocessing.crop and f"{preprocessing.crop}{rounding}",
        "pad_to_square": preprocessing.pad_to_square,
        "rescale": round(preprocessing.rescale, 12),
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
        "fast_decode": info.config.decoding.fast,
        **({"color_profiles": True} if profiles else {}),
    }


def existing_manifest(store: str | os.PathLike[str]) -> Manifest | None:
    location = Location.parse(store)
    try:
        return Manifest.read(location)
    except OSError as error:
        raise VitpackError(f"{location} cannot be read: {cause_of(error)}") from error


def required_manifest(store: str | os.PathLike[str]) -> Manifest:
    if (manifest := existing_manifest(store)) is None:
        place = Location.parse(store)
        raise VitpackError(f"there is no store at {place}; make one with `vitpack embed`")
    return manifest
