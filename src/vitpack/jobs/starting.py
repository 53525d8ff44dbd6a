"""`embed_to_store`: brings a store up to date with its inputs."""

from collections.abc import Callable, Iterable, Sequence

from vitpack.arguments import as_list
from vitpack.engine import Embed, Engine, Modality
from vitpack.errors import InputError, VitpackError, keyword
from vitpack.jobs.acting import Job
from vitpack.jobs.report import JobReport
from vitpack.jobs.workers import Workers
from vitpack.model.arguments import flag
from vitpack.model.model import Model, engine_of
from vitpack.sources import CAPTION_SCORE, PathLike, Sources
from vitpack.sources.lists import ListOptions
from vitpack.sources.locations import Location, cause_of, literal_location, unescape
from vitpack.store.lock import write_lock
from vitpack.store.manifest import Manifest, existing_manifest
from vitpack.store.parts import OWN_COLUMNS
from vitpack.store.roots import follow_root
from vitpack.store.upgrades import upgrade_files
from vitpack.store.writer import Writer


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
        captions, texts_option = keyword("caption_column"), keyword("texts")
        raise InputError(f"{captions} scores images against texts; leave it out, or {texts_option}")
    place, stored = Location.parse(store), existing_manifest(store)
    if stored is not None:
        engine = stored.engine_as_made(engine, place)
    if caption_column:
        _require_text_tower(engine)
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
    modality: Modality = "text" if texts else "image"
    task = Embed() if stored is None or texts else stored.image_task(engine.info, place)
    manifest = Manifest.of(engine.info, modality, task, fields, sources.root)
    towers: tuple[Modality, ...] = (modality, "text") if caption_column else (modality,)
    workers = Workers(engine, task, towers, ray, _strings(devices, "devices"))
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
                upgrade_files(place, sources.locate)
            writer = Writer(place, manifest.dim, fields)
            job = Job(sources, writer, workers, prune, on_progress or (lambda report: None))
            return job.run(commit_seconds)
    except OSError as error:
        raise VitpackError(
            f"the job stopped, as {place} or an input could not be written or read: "
            f"{cause_of(error)}. What was committed is safe; mend that and run the job again"
        ) from error


def _require_text_tower(engine: Engine) -> None:
    try:
        engine.info.dim_of("text")
    except VitpackError as error:
        need = f"{keyword('caption_column')} needs a model that embeds texts"
        raise VitpackError(f"{need}, and {error}") from error


def _strings(values: object, name: str) -> list[str]:
    listed = [] if values is None else as_list(values)
    if not all(isinstance(value, str) for value in listed):
        raise InputError(f"{name} must be strings, not {values!r}")
    return listed
