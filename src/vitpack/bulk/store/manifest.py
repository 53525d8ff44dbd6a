"""`_vitpack.json`: what made a store's vectors, and so what may be added to it."""

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from vitpack.bulk.locations import TEMPORARY, Location, cause_of
from vitpack.bulk.sources.arrow_values import without_layout
from vitpack.bulk.sources.item import CAPTION_SCORE
from vitpack.bulk.store.parts import OWN_COLUMNS, list_parts
from vitpack.engine import EmbedImages, EmbedTexts, Engine, ModelInfo, open_engine
from vitpack.errors import Keyword, Message, VitpackError
from vitpack.spec import Cover, LongSideCap, PatchBudget, Size, Stretch

FORMAT_VERSION = 1
MANIFEST = "_vitpack.json"
LOCK = "_lock"
_STRAY = "stray_projection"
Embedding = EmbedImages | EmbedTexts
_LAYOUT = re.compile(  # in a type's name, what `without_layout` takes from the type
    r"large_(?=string|binary|list)|(?<=string|binary)_view|, indices=\w+, ordered=\d"
    r"|(?<=list<)\w+: | \('[^']*'\)"
)


@dataclass(frozen=True)
class Manifest:
    model: str
    subfolder: str | None
    revision: str
    inputs: str  # "images" or "texts"
    dim: int
    preprocessing: dict[str, Any] | None  # of images
    load_options: dict[str, Any]  # those of `load` that the preprocessing came from
    columns: dict[str, str]  # the kept ones, with their types
    root: str | None = None

    @classmethod
    def of(cls, info: ModelInfo, task: Embedding, kept: list[Any], root: Location | None) -> Self:
        texts = isinstance(task, EmbedTexts)
        options = {name: info.options.get(name) for name in _PREPROCESSING_OPTIONS}
        if isinstance(size := options["image_size"], Size):
            options["image_size"] = asdict(size)
        options = {name: value for name, value in options.items() if value}
        if info.options.get(_STRAY) or info.ignores_projection():
            options[_STRAY] = not info.ignores_projection()
        return cls(
            model=info.name,
            subfolder=info.subfolder,
            revision=info.revision(),
            inputs="texts" if texts else "images",
            dim=info.dim_of(task),
            preprocessing=_describe_preprocessing(info, task),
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
            return cls(**{field.name: content[field.name] for field in fields(cls)})
        except (KeyError, TypeError, ValueError) as error:
            raise VitpackError(f"{store / MANIFEST} is damaged ({error!r}); restore it") from error

    def write(self, store: Location) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        text = json.dumps(content, indent=2, default=int)  # a size may be a NumPy integer
        (store / MANIFEST).write(f"{text}\n".encode())

    def keywords(self) -> dict[str, Any]:
        """Those with which `load` gives the store's model."""
        options = dict(self.load_options)
        if isinstance(size := options.get("image_size"), dict):
            options["image_size"] = Size(**size)
        if self._color_profiles is False:
            options["color_profiles"] = False
        return {
            "model": self.model,
            "subfolder": self.subfolder,
            "revision": self.revision,
            **options,
        }

    @property
    def _color_profiles(self) -> bool | None:
        """None for a store of texts."""
        return None if self.preprocessing is None else "color_profiles" in self.preprocessing

    def image_task(self, info: ModelInfo, store: Location) -> EmbedImages:
        """The store's setting for colour profiles overrides a model's default, but no choice."""
        stored, chosen = self._color_profiles, info.options.get("color_profiles")
        if stored is not None and chosen is not None and bool(chosen) != stored:
            option = "--no-color-profiles (color_profiles=False)" if stored else "color_profiles="
            raise VitpackError(
                f"{store} was made {'with' if stored else 'without'} colour profiles; "
                f"leave {option} out, or use another store"
            )
        return EmbedImages(ignore_profiles=stored is False)

    def engine_as_made(self, engine: Engine, store: Location) -> Engine:
        """The first release applied a stray projection, and its stores do not say so."""
        info, applied = engine.info, self.load_options.get(_STRAY, True)
        if not (info.ignores_projection() if applied else info.options.get(_STRAY)):
            return engine
        if not info.name:
            raise VitpackError(
                f"{store} was made {'with' if applied else 'without'} the projection that its "
                f"model's class has no place for; pass {_STRAY}={applied} to from_weights"
            )
        return open_engine(**info.recipe() | {_STRAY: applied})

    def require_same_model(self, other: "Manifest", store: Location) -> None:
        # The revision names the weights wherever they lie, so a model's folder may move.
        if (other.revision, other.subfolder, other.dim) != (
            self.revision,
            self.subfolder,
            self.dim,
        ):
            raise VitpackError(
                f"{store} holds vectors of the model {self.model} at revision {self.revision}, not "
                f"of {other.model} at {other.revision}; use that model, or another store"
            )

    def require_match(self, other: "Manifest", kept: list[Any], store: Location) -> None:
        """`kept` has the fields that `other.columns` names."""
        self.require_same_model(other, store)
        cures: dict[str, str | Keyword] = {
            "inputs": Keyword("texts"),
            "preprocessing": "settings",
            "columns": Keyword("keep_columns"),
        }
        for name, cure in cures.items():
            have, got = getattr(self, name), getattr(other, name)
            if name == "columns" and have != got:
                have, got = self._without_layout(kept, store)
                if (CAPTION_SCORE in have) != (CAPTION_SCORE in got):
                    cure = Keyword("caption_column")
            _require_equal(name, have, got, cure, store)

    def require_same_preprocessing(self, info: ModelInfo, store: Location) -> None:
        """For a model that is to embed queries. `image_task` sees to colour profiles."""
        if self.preprocessing is not None and info.has_images:
            given = _describe_preprocessing(info, EmbedImages(ignore_profiles=True))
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


def _require_equal(name: str, have: Any, got: Any, cure: str | Keyword, store: Location) -> None:
    if have == got:
        return
    if name == "preprocessing":
        keys = [key for key in have if have[key] != got.get(key)]
        have, got = ({key: side.get(key) for key in keys} for side in (have, got))
    cause = f"{store} was made with other {name} ({have}, not {got})"
    raise VitpackError(Message(cause, "; use the same ", cure, ", or another store"))


_PREPROCESSING_OPTIONS = ("image_size", "max_patches", "fast_decode")


def _describe_preprocessing(info: ModelInfo, task: Embedding) -> dict[str, Any] | None:
    """Spelt out, since it is part of the format and must not follow the code's own names."""
    if isinstance(task, EmbedTexts):
        return None
    # A key only when on: a vitpack that knows no profiles then adds to just the stores that it can.
    profiles = info.images.decoding.color_profiles and not task.ignore_profiles
    preprocessing = info.images.preprocessing
    match preprocessing.resize:
        case Stretch(size):
            resize = f"stretch to {size}"
        case Cover(size):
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
        "fast_decode": info.images.decoding.fast,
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
