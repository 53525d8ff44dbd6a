"""One repository in the hub client's cache, read by its documented layout.

Importing the client would take longer than loading a cached model does.
"""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants


class CachedRepository:
    def __init__(self, name: str) -> None:
        self.root = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")

    def file(self, ref: str, name: str) -> Path | None:
        path = self.root / "snapshots" / self._commit(ref) / name
        return path if path.is_file() else None

    def lacks(self, ref: str, name: str) -> bool:
        """Whether the hub, or the mirror in use, has said that there is no such file."""
        if (self.root / ".no_exist" / self._commit(ref) / name).is_file():
            return True
        with suppress(OSError):
            mirror = self._mirrors_note(ref, name).read_text(encoding="utf-8")
            return constants.HF_HUB_OFFLINE or mirror == constants.ENDPOINT
        return False

    def note_that_mirror_lacks(self, ref: str, name: str) -> None:
        with suppress(OSError):  # without the note, the next load only asks again
            note = self._mirrors_note(ref, name)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(constants.ENDPOINT, encoding="utf-8")

    def _mirrors_note(self, ref: str, name: str) -> Path:
        """Beside the client's own notes but not one of them: a mirror may hold only some files."""
        return self.root / ".no_exist" / self._commit(ref) / f"{name}.404"

    def _commit(self, ref: str) -> str:
        pointer = self.root / "refs" / ref
        return pointer.read_text(encoding="utf-8") if pointer.is_file() else ref
