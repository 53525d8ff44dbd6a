"""A checkpoint on the Hugging Face hub or a mirror of it, read through the client's cache.

The cache is read by its documented layout, since importing the client would take longer than
loading a cached model does.
"""

import filecmp
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub  # which imports its parts when they are first used
from huggingface_hub import constants

from vitpack.checkpoint import hub_failures
from vitpack.checkpoint.files import Files, is_inner_path
from vitpack.errors import CheckpointError

_PATIENCE = 3  # seconds for the hub to answer about a file that is not needed


class HubRepository(Files):
    def __init__(self, name: str, revision: str | None) -> None:
        self._cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        if "--" in name or not os.path.isdir(self._cache):  # noqa: PTH112 (it never raises)
            hub_failures.check_name(name)
        if not (revision is None or is_inner_path(revision)):
            raise CheckpointError(f"revision must be a branch, a tag or a commit, not {revision!r}")
        self.name = name
        self._requested = revision or "main"
        self.follows_hub = self._requested == "main"
        self._used: dict[str, Path] = {}
        self._commit_is_served = False
        self._silence = ""  # the error with which `fetch_if_reachable` failed
        self._silent_mirror = False  # whether a bare 404 came before any file did

    def at_hand(self, name: str) -> Path | None:
        cached = self._cached(name)
        return cached and self._pin(name, cached)

    def fetch(self, name: str) -> Path | None:
        return self.at_hand(name) if self._is_settled(name) else self._download(name)

    def fetch_if_reachable(self, name: str) -> Path | None:
        if not self._silence and not self._is_settled(name):
            try:
                # Unless forced, the client retries an unreachable hub for many seconds.
                return self._download(name, force_download=True, etag_timeout=_PATIENCE)
            except CheckpointError as error:
                self._silence = str(error)
        return self.at_hand(name)

    def may_have(self, name: str) -> bool:
        if self._is_settled(name):
            return super().may_have(name)
        try:
            answer = self._ask(name, dry_run=True, force_download=True, etag_timeout=_PATIENCE)
        except CheckpointError:
            return True
        return answer is not None

    def is_in_doubt(self, name: str) -> bool:
        """Offline mode is the user's word that the cache is whole."""
        return not (constants.HF_HUB_OFFLINE or self._is_settled(name))

    def require_known(self, names: Sequence[str]) -> None:
        if self._silence == self._dropped_commit() and any(map(self.is_in_doubt, names)):
            raise CheckpointError(self._silence)
        super().require_known(names)

    def lacks(self, name: str) -> str:
        if self.revision or not self._silent_mirror:
            return super().lacks(name)
        return (
            f"{self.name} is not a folder, and {constants.ENDPOINT} has no {name} for it at "
            f"revision {self._requested!r}; check the name, the revision and HF_ENDPOINT"
        )

    @property
    def _ref(self) -> str:
        return self.revision or self._requested

    def _download(self, name: str, **options: Any) -> Path | None:
        path = self._ask(name, **options)
        return path and self._pin(name, path)

    def _ask(self, name: str, **options: Any) -> Any:
        try:
            return huggingface_hub.hf_hub_download(self.name, name, revision=self._ref, **options)
        except Exception as error:  # the HTTP library's errors share no base with the hub's
            if not hub_failures.is_not_found(error):
                raise self._failure(name, error) from error
            if not hub_failures.code_of(error):
                self._accept_bare_404(name)
            return None

    def _accept_bare_404(self, name: str) -> None:
        """A mirror says the same of a missing commit, so it must show that it has this one."""
        if self.revision is None:
            self._silent_mirror = True
            return
        if not self._commit_is_served:
            known = next(iter(self._used))
            url = huggingface_hub.hf_hub_url(self.name, known, revision=self.revision)
            try:
                huggingface_hub.get_hf_file_metadata(url)
            except Exception as error:
                if hub_failures.is_not_found(error):
                    raise CheckpointError(self._dropped_commit()) from error
                raise self._failure(name, error) from error
            self._commit_is_served = True
        with suppress(OSError):  # without the note, the next load only asks again
            note = self._mirrors_note(name)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(constants.ENDPOINT, encoding="utf-8")

    def _mirrors_note(self, name: str) -> Path:
        """Beside the client's own notes but not one of them: a mirror may hold only some files."""
        return self._in_cache(".no_exist", f"{name}.404")

    def _in_cache(self, section: str, name: str) -> Path:
        pointer = self._cache / "refs" / self._ref
        commit = pointer.read_text(encoding="utf-8") if pointer.is_file() else self._ref
        return self._cache / section / commit / name

    def _cached(self, name: str) -> Path | None:
        try:
            path = self._in_cache("snapshots", name)
            return path if path.is_file() else None
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"looking for {name} of {self.name} in HF_HUB_CACHE failed ({error})"
            ) from error

    def _is_settled(self, name: str) -> bool:
        """Whether the cache has the file, or the hub or the mirror in use has said it is absent."""
        if self._cached(name) or self._in_cache(".no_exist", name).is_file():
            return True
        with suppress(OSError):
            mirror = self._mirrors_note(name).read_text(encoding="utf-8")
            if constants.HF_HUB_OFFLINE or mirror == constants.ENDPOINT:
                return True
        if self.revision is None:
            return False
        # `hf download` leaves no notes of absent files, but in newer clients it leaves a listing.
        if hasattr(huggingface_hub, "get_cached_repo_tree"):
            with suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
                listing = huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
                return all(file.path != name for file in listing)
        return False

    def _pin(self, name: str, found: str | Path) -> Path:
        """Towers are read when first used, and must all come from the first file's commit."""
        path = Path(found)
        snapshot = path.parents[name.count("/")]
        self.revision = self.revision or snapshot.name
        if snapshot.name != self.revision:
            self._require_same_files(snapshot)
        self._used.setdefault(name, path)
        return path

    def _require_same_files(self, snapshot: Path) -> None:
        """A mirror may answer from another commit, which will do if it agrees with ours so far."""
        for name, ours in list(self._used.items()):
            try:
                found = huggingface_hub.hf_hub_download(self.name, name, revision=snapshot.name)
            except Exception as error:
                raise self._failure(name, error) from error
            theirs = Path(found)
            if not (theirs.samefile(ours) or filecmp.cmp(theirs, ours, shallow=False)):
                raise CheckpointError(self._dropped_commit())

    def _dropped_commit(self) -> str:
        if self.revision in (None, self._requested):
            return f"{self.name} has no revision {self._requested!r}; check its branches and tags"
        return (
            f"the hub no longer has the cached commit {self.revision} of {self.name}; run "
            f"`hf download {self.name} config.json --revision {self._requested}` and load again"
        )

    def _failure(self, name: str, error: Exception) -> CheckpointError:
        if hub_failures.code_of(error) == "RevisionNotFound":
            return CheckpointError(self._dropped_commit())
        return CheckpointError(hub_failures.explain(self.name, name, error))
