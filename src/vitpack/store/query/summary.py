"""What `vitpack info` tells of a store."""

import json
import re
from collections import Counter
from contextlib import suppress

from vitpack.sources.locations import Location
from vitpack.store.consistency import read_consistently
from vitpack.store.index import Index
from vitpack.store.manifest import Manifest
from vitpack.store.notes import ERRORS, KILLS
from vitpack.store.parts import Part

_CAUSES = {  # by the words of an error, which are all that a store keeps of it
    "ends the process": f"^{re.escape(KILLS)}",
    "cut off or damaged": "cut off or damaged",
    "not an image": "is not an image",
    "empty": "is empty|has no pixels",
    "too large": "over the limit|own limit|more memory",
    "missing": "does not exist|No such file",
    "unsupported": "not supported|pip install|convert",
    "unreadable": "cannot be read",
    "repeated id": "already that of another",
    "bad row": r"\b(line|row) \d",
}


def summarise(store: Location, manifest: Manifest) -> dict[str, str]:
    rows, size, parts = read_consistently(store, _measure)
    failures = _failures(store)
    lines = {
        "store": f"{store}, of {manifest.inputs}",
        "model": str(manifest.model),
        "revision": manifest.model.revision,
        "rows": f"{rows.total():,} of width {manifest.dim}",
        "size": f"{size / 1e6:,.1f} MB in {parts} part{'s' * (parts != 1)}",
        "precisions": _listed(rows),
        "columns": ", ".join(manifest.columns),
        "root": manifest.root or "",
        "failures": f"{failures.total():,}: {_listed(failures)}" if failures else "0",
    }
    return {name: value for name, value in lines.items() if value}


def _measure(parts: list[Part], unfinished: bool) -> tuple[Counter[str], int, int]:
    outdated, rows = Index(parts).outdated if unfinished else {}, Counter[str]()
    for part in parts:
        replaced = int(outdated[part].sum()) if outdated else 0
        rows[part.precision()] += part.describe()[0] - replaced
    return +rows, sum(part.size for part in parts), len(parts)


def _failures(store: Location) -> Counter[str]:
    causes = Counter[str]()
    with suppress(FileNotFoundError):
        for line in (store / ERRORS).read().splitlines():
            try:
                entry = json.loads(line)
                causes[_cause(entry["error"].replace(entry["id"], ""))] += 1
            except (ValueError, KeyError, TypeError, AttributeError):
                causes[f"damaged lines of {ERRORS}"] += 1
    return causes


def _cause(error: str) -> str:
    return next((name for name, words in _CAUSES.items() if re.search(words, error)), "other")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.most_common())
