"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from vitpack.errors import CheckpointError


class Files(ABC):
    name: str
    revision: str | None = None  # the commit, on the hub

    @abstractmethod
    def at_hand(self, name: str) -> Path | None:
        """The file, if it can be had without the network."""

    def fetch(self, name: str) -> Path | None:
        """The file, or None if the checkpoint has no such file."""
        return self.at_hand(name)

    def first(
        self, names: Sequence[str], companions: Sequence[str] = ()
    ) -> tuple[str, Path] | None:
        """The first of `names` that exists; one at hand wins, so a cached model needs no network.

        `companions` are optional files that belong with it. They are fetched before it, so that
        afterwards `at_hand` tells whether they exist, even if a download was interrupted.
        """
        for name in names:
            if path := self.at_hand(name):
                return name, path
        for name in companions:
            self.fetch(name)
        for name in names:
            if path := self.fetch(name):
                return name, path
        return None

    def require(self, *names: str) -> Path:
        if found := self.first(names):
            return found[1]
        raise CheckpointError(f"{self.name} is incomplete: it has no {' or '.join(names)}")


class Folder(Files):
    def __init__(self, path: Path) -> None:
        self.root = path.resolve()
        self.name = str(self.root)

    def at_hand(self, name: str) -> Path | None:
        return self.root / name if (self.root / name).is_file() else None


class HubRepository(Files):
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self._requested = revision

    def at_hand(self, name: str) -> Path | None:
        cached = self._cached(name)
        return self._pin(name, cached) if isinstance(cached, str) else None

    def fetch(self, name: str) -> Path | None:
        if self._cached(name) is not None:  # either the file, or a note that it does not exist
            return self.at_hand(name)
        revision = self.revision or self._requested
        try:
            path = huggingface_hub.hf_hub_download(self.name, name, revision=revision)
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the HTTP library's errors share no base with the hub's
            raise CheckpointError(self._explain(name, error)) from error
        return self._pin(name, path)

    def _cached(self, name: str) -> object:
        revision = self.revision or self._requested
        return huggingface_hub.try_to_load_from_cache(self.name, name, revision=revision)

    def _pin(self, name: str, path: str) -> Path:
        """Towers are read when first used, and must all come from the first file's commit."""
        self.revision = self.revision or Path(path).parents[name.count("/")].name
        return Path(path)

    def _explain(self, name: str, error: Exception) -> str:
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(error, hub_errors.GatedRepoError):
            return f"{self.name} is gated: accept its terms on its hub page, then {log_in}"
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self._requested!r}; check its branches and tags"
        if isinstance(error, hub_errors.RepositoryNotFoundError):
            return (
                f"{self.name} is neither a folder nor a model on the hub; check the name, "
                f"or if it is private, {log_in}"
            )
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        if isinstance(error, hub_errors.LocalEntryNotFoundError):
            return (
                f"{self.name} is not a folder, its {name} is not cached, and the hub did not "
                f"provide it ({cause}); check the name, the network and HF_HUB_OFFLINE"
            )
        return f"downloading {name} of {self.name} failed ({cause}); try again to resume"


def open_files(model: str | os.PathLike[str], revision: str | None) -> Files:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise CheckpointError(f"a model is a hub name or a folder, not {model!r}")
    path = Path(model).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a name that is too long)
        return Folder(path)
    if os.path.exists(path):  # noqa: PTH110
        raise CheckpointError(f"{model} is a file; give the folder that holds its config.json")
    try:
        validate_repo_id(model)  # type: ignore[arg-type]
    except hub_errors.HFValidationError:
        raise CheckpointError(
            f"there is no folder {model}, and that is not a hub name like 'owner/model'"
        ) from None
    return HubRepository(str(model), revision)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} is not readable JSON ({error}); fetch it again") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object; fetch it again")
    return content
