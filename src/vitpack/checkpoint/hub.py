"""A checkpoint on the Hugging Face hub, read through the client's cache."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from vitpack.checkpoint.files import Files
from vitpack.errors import CheckpointError

_PATIENCE = 3  # seconds for the hub to answer about a file that is not needed


class HubRepository(Files):
    def __init__(self, name: str, revision: str | None) -> None:
        try:
            validate_repo_id(name)
        except hub_errors.HFValidationError:
            raise CheckpointError(
                f"there is no folder {name}, and that is not a hub name like 'owner/model'"
            ) from None
        if not isinstance(revision, str | None):
            raise CheckpointError(f"revision must be a string, not {revision!r}")
        self.name = name
        self._requested = revision or "main"

    def at_hand(self, name: str) -> Path | None:
        cached = self._cached(name)
        return self._pin(name, cached) if isinstance(cached, str) else None

    def fetch(self, name: str) -> Path | None:
        return self.at_hand(name) if self._is_settled(name) else self._download(name)

    def fetch_if_reachable(self, name: str) -> Path | None:
        if self.reachable and not self._is_settled(name):
            try:
                # Unless forced, the client retries an unreachable hub for many seconds.
                return self._download(name, force_download=True, etag_timeout=_PATIENCE)
            except CheckpointError:
                self.reachable = False
        return self.at_hand(name)

    def _download(self, name: str, **options: Any) -> Path | None:
        revision = self.revision or self._requested
        try:
            path = huggingface_hub.hf_hub_download(self.name, name, revision=revision, **options)
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the HTTP library's errors share no base with the hub's
            raise CheckpointError(self._explain(name, error)) from error
        return self._pin(name, path)

    def _cached(self, name: str) -> object:
        """The file's path, a note that there is no such file, or None."""
        revision = self.revision or self._requested
        try:
            return huggingface_hub.try_to_load_from_cache(self.name, name, revision=revision)
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"looking for {name} of {self.name} in HF_HUB_CACHE failed ({error})"
            ) from error

    def _is_settled(self, name: str) -> bool:
        """Whether the cache has the file, or knows that the commit lacks it."""
        if self._cached(name) is not None:
            return True
        # `hf download` leaves no notes of absent files, but in newer clients it leaves a listing.
        if self.revision and hasattr(huggingface_hub, "get_cached_repo_tree"):
            with suppress(hub_errors.CachedRepoTreeNotFoundError):
                listing = huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
                return all(file.path != name for file in listing)
        return False

    def _pin(self, name: str, path: str) -> Path:
        """Towers are read when first used, and must all come from the first file's commit."""
        self.revision = self.revision or Path(path).parents[name.count("/")].name
        return Path(path)

    def _explain(self, name: str, error: Exception) -> str:
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(error, hub_errors.GatedRepoError):
            return f"{self.name} is gated: accept its terms on its hub page, then {log_in}"
        if isinstance(error, hub_errors.RevisionNotFoundError):
            if self.revision in (None, self._requested):
                return (
                    f"{self.name} has no revision {self._requested!r}; check its branches and tags"
                )
            return (
                f"the hub no longer has the cached commit {self.revision} of {self.name}; run "
                f"`hf download {self.name} config.json --revision {self._requested}` and load again"
            )
        if isinstance(error, hub_errors.RepositoryNotFoundError):
            return (
                f"{self.name} is neither a folder nor a model on the hub; check the name, "
                f"or if it is private, {log_in}"
            )
        uncached = isinstance(error, hub_errors.LocalEntryNotFoundError)
        root = (error.__cause__ or error) if uncached else error
        cause = str(root).strip().split("\n")[0] or type(root).__name__
        if isinstance(root, hub_errors.HfHubHTTPError) and root.response.status_code in (401, 403):
            return (
                f"the hub refused access to {self.name} ({root.server_message or cause}); "
                f"if it is private or the token has expired, {log_in}"
            )
        if uncached:
            return (
                f"{self.name} is not a folder, its {name} is not cached, and the hub did not "
                f"provide it ({cause}); check the name, the network, HF_ENDPOINT and HF_HUB_OFFLINE"
            )
        return (
            f"downloading {name} of {self.name} failed ({cause}); check the network, and that "
            "HF_HUB_CACHE is writable and has room, then try again"
        )
