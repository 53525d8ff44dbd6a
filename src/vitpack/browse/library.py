"""The answers to the page's questions. Each is bounded, whatever the store's size."""

import math
import threading
from concurrent.futures import wait
from typing import Any

from vitpack.browse.catalogue import Catalogue
from vitpack.browse.duplicates import Duplicates, Run
from vitpack.browse.queries import Queries
from vitpack.engine import open_image
from vitpack.errors import InputError, VitpackError
from vitpack.sources.lists import as_text
from vitpack.sources.locations import unescape
from vitpack.sources.records import File
from vitpack.spec import COPY_SCORE, SIMILAR_SCORE, DecodeSettings
from vitpack.store.consistency import read_consistently
from vitpack.store.originals import for_decoder, thumbnail
from vitpack.store.parts import Part, list_parts
from vitpack.store.query.filters import Filter
from vitpack.store.query.matches import Match, key_of
from vitpack.store.reader import Reader

PAGE_ROWS = 60
MOST_MATCHES = 600
_PAGE_GROUPS, _GROUP_ROWS = 20, 24
_MOST_FOLDERS = 200
_LEAST_SCORE = 0.8  # below it, a whole library chains into one group
_CAPTION_LENGTH, _VALUE_LENGTH = 200, 5000
_QUICK_SECONDS = 0.3  # a run this short shows no progress bar

Answer = dict[str, Any]


class NotFound(VitpackError):
    """The store has no such row or folder, or the row's file is gone."""


class Library:
    def __init__(self, reader: Reader) -> None:
        self.queries = Queries(reader)
        self._reader, self._duplicates = reader, Duplicates(reader)
        self._catalogue = Catalogue([], None)
        self._lock = threading.Lock()

    def describe(self) -> Answer:
        return {
            "name": self._reader.location.name,
            "inputs": self._reader.manifest.inputs,
            "model": self.queries.describe(),
            "usual_score": SIMILAR_SCORE,
            "least_score": _LEAST_SCORE,
        }

    def folders(self, under: str) -> Answer:
        catalogue = self._current()
        folder = self._folder(under) or catalogue.top
        names, count = catalogue.subfolders(folder, _MOST_FOLDERS)
        return {"top": catalogue.top, "folders": names, "more": count - len(names)}

    def rows(self, under: str, after: str | None) -> Answer:
        catalogue = self._current() if after is None or not self._catalogue else self._catalogue
        folder = self._folder(under)
        rows = catalogue.page(folder, after, PAGE_ROWS + 1)
        return {
            "total": catalogue.count(folder),
            "rows": list(map(_card, rows[:PAGE_ROWS])),
            "more": len(rows) > PAGE_ROWS,
        }

    def search(self, under: str, text: str, like: str, image: str) -> Answer:
        wanted = self._filter(under)
        if not like:
            query = self.queries.image(image).vector if image else self.queries.of_text(text)
        elif (stored := self._reader.vector_of(like)) is None:
            raise NotFound(f"the store has no row {like}")
        else:
            query = stored
        (found,) = self._reader.nearest(query[None], MOST_MATCHES + 1, -math.inf, wanted)
        return {"rows": [_scored(match) for match in found if match.id != like][:MOST_MATCHES]}

    def duplicates(self, under: str, min_score: float | None, start: int, afresh: bool) -> Answer:
        """Groups of copies or, with `min_score`, of similar rows."""
        if min_score is not None and not _LEAST_SCORE <= min_score <= 1:
            raise InputError(f"the least similarity is from {_LEAST_SCORE} to 1, not {min_score}")
        parts = list_parts(self._reader.location)
        asked = Run(min_score or COPY_SCORE, min_score is not None, self._folder(under), parts)
        run = self._duplicates.run(asked, self._filter(under), afresh)
        if not wait([run.groups], _QUICK_SECONDS).done:
            return {"progress": run.progress}
        groups = run.groups.result()
        return {
            "total": len(groups),
            "unchecked": run.unchecked,
            "outdated": run.parts != parts,
            "groups": [
                {"size": len(group), "rows": list(map(_scored, group[:_GROUP_ROWS]))}
                for group in groups[start : start + _PAGE_GROUPS]
            ],
        }

    def details(self, row_id: str) -> Answer:
        row = self._row(row_id)
        kept = [[name, _cut(as_text(value), _VALUE_LENGTH)] for name, value in row.columns.items()]
        answer = {
            **_card(row),
            "source": row.source,
            "folder": key_of(row).folder,
            "columns": kept,
        }
        try:
            content = self._reader.originals.find(key_of(row))
            if isinstance(content, str):
                return {**answer, "text": _cut(content, _VALUE_LENGTH)}
            with open_image(for_decoder(content), DecodeSettings()) as opened:
                answer |= {"width": opened.size.width, "height": opened.size.height}
        except InputError as error:
            return {**answer, "missing": error.reason}
        return {
            **answer,
            "bytes": content.status.size if isinstance(content, File) else len(content),
        }

    def picture(self, row_id: str, side: int) -> bytes:
        """Always a JPEG that is made here, so no file's own bytes reach the browser."""
        row = self._row(row_id)
        if self._reader.originals.are_texts:
            raise NotFound(f"{row_id} is a text")
        try:
            return thumbnail(self._reader.originals.image(key_of(row)), side)
        except InputError as error:
            raise NotFound(error.reason) from error

    def _row(self, row_id: str) -> Match:
        if row := self._catalogue.find(row_id) or self._current().find(row_id):
            return row
        raise NotFound(f"the store has no row {row_id}")

    def _folder(self, under: str) -> str:
        folder = under and under.removesuffix("/") + "/"
        if folder and not (self._catalogue.count(folder) or self._current().count(folder)):
            raise NotFound(f"the store has nothing in {under}")
        return folder

    def _filter(self, under: str) -> Filter:
        return self._reader.filter(unescape(self._folder(under)) or None)

    def _current(self) -> Catalogue:
        def read(parts: list[Part], unfinished: bool) -> Catalogue:
            if parts != self._catalogue.parts:
                self._catalogue = Catalogue(parts, self._catalogue)
            return self._catalogue

        with self._lock:
            return read_consistently(self._reader.location, read)


def _card(row: Match) -> Answer:
    caption = next((value for value in row.columns.values() if isinstance(value, str)), None)
    return {"id": row.id, "version": row.fingerprint, "caption": _cut(caption, _CAPTION_LENGTH)}


def _scored(match: Match) -> Answer:
    return {**_card(match), "score": round(match.score, 4)}


def _cut(text: str | None, length: int) -> str | None:
    return text if text is None or len(text) <= length else f"{text[:length]}…"
