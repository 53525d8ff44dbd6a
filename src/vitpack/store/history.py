"""`_jobs.json`: the inputs that a store was filled from, each with its options."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import NamedTuple

from vitpack.errors import VitpackError
from vitpack.sources.locations import Location, stands_alone
from vitpack.sources.options import SourceOptions

JOBS = "_jobs.json"


class PastInput(NamedTuple):
    name: str  # in full, as a row's source is
    job: int  # equal for inputs that were given together
    options: SourceOptions


def read_history(store: Location, root: Location | str | None) -> list[PastInput]:
    """The oldest first. The file has names under the root without it, since the root may move."""

    def in_full(name: str) -> str:
        return name if stands_alone(name) else f"{_prefix(root)}{name}".rstrip("/")

    try:
        return [
            PastInput(in_full(name), number, _options(job["options"]))
            for number, job in enumerate(json.loads((store / JOBS).read()))
            for name in job["inputs"]
        ]
    except FileNotFoundError:
        return []
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise VitpackError(
            f"{store / JOBS} is damaged ({error!r}); restore it, or delete it and give every "
            "option again"
        ) from error


def write_history(
    store: Location, root: Location | str | None, history: Sequence[PastInput]
) -> None:
    def names(inputs: Iterable[PastInput]) -> list[str]:
        return [f"{each.name}/".removeprefix(_prefix(root))[:-1] for each in inputs]

    jobs = [
        {"inputs": names(inputs), "options": {k: v for k, v in asdict(options).items() if v}}
        for (_, options), inputs in groupby(history, lambda each: each[1:])
    ]
    text = f"{json.dumps(jobs, indent=2)}\n".encode()
    if (store / JOBS).status() is None or (store / JOBS).read() != text:
        (store / JOBS).write(text)


def _prefix(root: Location | str | None) -> str:
    return "" if root is None else f"{str(root).rstrip('/')}/"


def _options(stored: dict[str, object]) -> SourceOptions:
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    return SourceOptions(**values)  # type: ignore[arg-type]
