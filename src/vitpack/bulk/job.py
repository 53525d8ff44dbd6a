"""`embed_to_store`: brings a store up to date with its inputs."""

from collections.abc import Callable, Iterable, Sequence

from vitpack.arguments import as_list
from vitpack.bulk.captions import require_text_tower
from vitpack.bulk.locations import Location, cause_of, literal_location, unescape
from vitpack.bulk.report import JobReport
from vitpack.bulk.roots import follow_root
from vitpack.bulk.sources import PathLike, Sources
from vitpack.bulk.sources.item import CAPTION_SCORE
from vitpack.bulk.sources.lists import ListOptions
from vitpack.bulk.store.lock import write_lock
from vitpack.bulk.store.manifest import Embedding, Manifest, existing_manifest
from vitpack.bulk.store.parts import OWN_COLUMNS
from vitpack.bulk.updating import Update
from vitpack.bulk.workers import Workers
from vitpack.engine import EmbedImages, EmbedTexts
from vitpack.errors import InputError, Keyword, Message, VitpackError
from vitpack.model.arguments import flag
from vitpack.model.model import Model, engine_of


def embed_to_store(
    model: Model,
    inputs: PathLike | Iterable[PathLike],
    store: PathLike,
    *,
    root: PathLike | None = None,
    column: str | None = None,
    id_column: str | None = None,
    keep_columns: Sequence[str] = (),
    texts: bool = False,
    prune: bool = False,
    ray: str | None = None,
    devices: Sequence[str] = (),
    commit_seconds: float = 20.0,
    on_progress: Callable[[JobReport], None] | None = None,
    exclude: PathLike | Iterable[PathLike] = (),
    caption_column: str | None = None,
) -> JobReport:
    """Embeds the inputs that are new, changed or failed before, as `vitpack embed` does."""
    engine = engine_of(model)
    texts, prune = flag(texts, "texts"), flag(prune, "prune")
    kept = list(dict.fromkeys(_strings(keep_columns, "keep_columns")))
    scores = [CAPTION_SCORE] if caption_column else []
    if taken := [name for name in kept if name.lower() in (*OWN_COLUMNS, *scores)]:
        raise InputError(f"the store has its own column {taken[0]!r}; rename the list's to keep it")
    if not (isinstance(commit_seconds, int | float) and commit_seconds > 0):
        raise InputError(f"commit_seconds must be above 0, not {commit_seconds!r}")
    names = {"column": column, "id_column": id_column, "caption_column": caption_column, "ray": ray}
    for name, value in names.items():
        if not isinstance(value, str | None):
            raise InputError(f"{name} must be a string, not {value!r}")
    if on_progress is not None and not callable(on_progress):
        raise InputError(f"on_progress must be a function, not {on_progress!r}")
    if caption_column and texts:
        cause = " scores images against texts; leave it out, or "
        raise InputError(Message(Keyword("caption_column"), cause, Keyword("texts")))
    place, stored = Location.parse(store), existing_manifest(store)
    if stored is not None:
        engine = stored.engine_as_made(engine, place)
    if caption_column:
        require_text_tower(engine)
    top = None if root is None else Location.parse(root)
    if top is None and stored is not None and stored.root is not None:
        top = literal_location(unescape(stored.root))
    if stored is not None and {*kept, *scores} == set(stored.columns):
        # Fingerprints and parts depend on the order.
        kept = [name for name in stored.columns if name in kept]
    globs = [] if exclude is None else as_list(exclude)
    sources = Sources(
        inputs, top, ListOptions(column, id_column, kept, texts, caption_column), globs
    )
    fields = sources.kept_fields()
    task: Embedding = EmbedTexts() if texts else EmbedImages()
    if stored is not None and not texts:
        task = stored.image_task(engine.info, place)
    manifest = Manifest.of(engine.info, task, fields, sources.root)
    workers = Workers(engine, task, ray, _strings(devices, "devices"))
    try:
        if stored is not None:
            stored.require_match(manifest, fields, place)
        else:
            sources.require_members()
        sources.require_some(each=prune)
        place.make_folder()
        with write_lock(place):
            existing = Manifest.read(place)  # it may have appeared or changed meanwhile
            if existing is None:
                manifest.write(place)
            else:
                existing.require_match(manifest, fields, place)
                follow_root(place, existing, sources.root)
            update = Update(sources, place, manifest.dim, workers, prune, on_progress)
            return update.run(commit_seconds)
    except OSError as error:
        raise VitpackError(
            f"the job stopped, as {place} or an input could not be written or read: "
            f"{cause_of(error)}. What was committed is safe; mend that and run the job again"
        ) from error


def _strings(values: object, name: str) -> list[str]:
    listed = [] if values is None else as_list(values)
    if not all(isinstance(value, str) for value in listed):
        raise InputError(f"{name} must be strings, not {values!r}")
    return listed
