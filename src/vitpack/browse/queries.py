"""From typed words and dropped images to vectors, with a model that may be late or absent."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from vitpack.bulk.search import Store
from vitpack.bulk.thumbnails import thumbnail
from vitpack.engine import EmbedTexts, Vectors
from vitpack.errors import InputError, VitpackError
from vitpack.model.model import engine_of

_KEPT_UPLOADS = 64
_PREVIEW_SIDE = 160


class Upload(NamedTuple):
    vector: Vectors
    preview: bytes


class Queries:
    def __init__(self) -> None:
        self._loaded: Future[Store] = Future()
        self._uploads: dict[str, Upload] = {}
        self._lock = threading.Lock()

    def load(self, open_with_model: Callable[[], Store]) -> None:
        """Queries wait until this has ended. If it raises, they fail with its cause."""
        try:
            self._loaded.set_result(open_with_model())
        except VitpackError as error:
            self._loaded.set_exception(error)
            raise

    def describe(self) -> dict[str, object]:
        if not self._loaded.done():
            return {"state": "loading"}
        try:
            info = engine_of(self._store().model).info
        except VitpackError as error:
            return {"state": "failed", "error": str(error)}
        return {"state": "ready", "texts": info.has_texts, "images": info.has_images}

    def of_text(self, text: str) -> Vectors:
        engine = engine_of(self._store().model)
        if not engine.info.has_texts:
            raise InputError(
                "this store's model has no text tower, so it cannot search by words. "
                "Search by image, or open a picture and choose “More like this”"
            )
        with self._lock:
            (done,) = engine.stream(EmbedTexts(), [text])
        return done.results[0]

    def add_image(self, content: bytes) -> str:
        """Only its vector and a preview are kept, in memory, under the key that is returned."""
        key, store = hashlib.sha256(content).hexdigest()[:16], self._store()
        with self._lock:
            upload = Upload(store._embed(None, content), thumbnail(content, _PREVIEW_SIDE))
            self._uploads.pop(key, None)
            self._uploads[key] = upload
            if len(self._uploads) > _KEPT_UPLOADS:
                del self._uploads[next(iter(self._uploads))]
        return key

    def image(self, key: str) -> Upload:
        if (upload := self._uploads.get(key)) is None:
            raise InputError("the image of this search is no longer in memory; choose it again")
        return upload

    def _store(self) -> Store:
        if (error := self._loaded.exception()) is not None:
            raise VitpackError(
                f"the store's model could not be loaded: {error}. Browsing, “More like this” and "
                "duplicates work without it; if it has moved, start again with --model"
            )
        return self._loaded.result()
