"""`embed_to_store`: checks a caller's arguments, and runs the job."""

import re
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

from vitpack.arguments import as_list, strings
from vitpack.errors import InputError, keyword
from vitpack.jobs.report import JobReport
from vitpack.jobs.running import RunSettings, run_job
from vitpack.model.arguments import flag
from vitpack.model.model import Model, engine_of
from vitpack.sources import PathLike, places_of
from vitpack.sources.addresses import FetchRules
from vitpack.sources.exclusions import Exclusions
from vitpack.sources.locations import Location
from vitpack.sources.options import MEDIA, SourceOptions

_MOST_FPS = 1000  # a moment's id has its time in milliseconds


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
    exclude: PathLike | Iterable[PathLike] | None = None,
    caption_column: str | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    include: str | Iterable[str] = (),
    fps: float | None = None,
    shard: str | tuple[int, int] | None = None,
    allow_hosts: str | Iterable[str] = (),
) -> JobReport:
    """Embeds the inputs that are new, changed or failed before, as `vitpack embed` does.

    An option that is left out keeps the value that the store remembers for it.
    """
    engine, given = engine_of(model), source_options(locals())
    if not (isinstance(commit_seconds, int | float) and commit_seconds > 0):
        raise InputError(f"commit_seconds must be above 0, not {commit_seconds!r}")
    if on_progress is not None and not callable(on_progress):
        raise InputError(f"on_progress must be a function, not {on_progress!r}")
    settings = RunSettings(
        flag(prune, "prune"),
        _name(ray, "ray"),
        strings(devices, "devices", repeats=True),
        commit_seconds,
        on_progress or RunSettings.on_progress,
        FetchRules(strings(allow_hosts, "allow_hosts")),
    )
    top = None if root is None else Location.parse(root)
    return run_job(engine, places_of(inputs), Location.parse(store), top, given, settings)


def source_options(given: dict[str, Any]) -> SourceOptions:
    """From the arguments of `embed_to_store`, by name."""
    exclude, fps = given["exclude"], given["fps"]
    include = [
        name.strip().lower()
        for each in strings(given["include"], "include")
        for name in each.split(",")
    ]
    if unknown := set(include) - set(MEDIA):
        raise InputError(f"{keyword('include')} takes {' or '.join(MEDIA)}, not {min(unknown)!r}")
    if fps is not None and not (
        isinstance(fps, Real) and 1 / _MOST_FPS**2 < float(fps) <= _MOST_FPS
    ):
        raise InputError(f"{keyword('fps')} must be above 0, and at most {_MOST_FPS}, not {fps!r}")
    return SourceOptions(
        column=_name(given["column"], "column"),
        id_column=_name(given["id_column"], "id_column"),
        caption_column=_name(given["caption_column"], "caption_column"),
        text_column=_name(given["text_column"], "text_column"),
        keep_columns=strings(given["keep_columns"], "keep_columns"),
        texts=flag(given["texts"], "texts"),
        encoding=_encoding(_name(given["encoding"], "encoding")),
        exclude=None if exclude is None else Exclusions(as_list(exclude)).globs,
        include=tuple(include),
        fps=None if fps is None else float(fps),
        shard=_shard(given["shard"]),
    )


def _name(value: object, name: str) -> str | None:
    if not isinstance(value, str | None):
        raise InputError(f"{name} must be a string, not {value!r}")
    return value or None


def _encoding(name: str | None) -> str | None:
    try:
        b"a".decode(name or "utf-8", "ignore")
    except (LookupError, ValueError):
        cure = "use one such as windows-1252, shift_jis or utf-16-le"
        raise InputError(f"{keyword('encoding')} does not know {name!r}; {cure}") from None
    return name


def _shard(value: object) -> tuple[int, int] | None:
    if value is None:
        return None
    text = "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found or int(found[1]) >= int(found[2]):
        raise InputError(f"{keyword('shard')} takes I/N, where I is from 0 to N - 1, not {value!r}")
    return int(found[1]), int(found[2])
