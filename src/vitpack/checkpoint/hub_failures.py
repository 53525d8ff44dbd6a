"""What the hub client's errors mean. Its modules are slow to import, so each function does."""

from vitpack.errors import CheckpointError, first_line

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def check_name(name: str) -> None:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        raise CheckpointError(
            f"there is no folder {name}, and that is not a hub name like 'owner/model'"
        ) from None


def _root(error: Exception) -> BaseException:
    """The client wraps an answer that it does not know, and a forced download's too."""
    from huggingface_hub import errors as hub_errors

    wraps = type(error) in (hub_errors.LocalEntryNotFoundError, ValueError)
    return (error.__cause__ or error) if wraps else error


def code_of(error: Exception) -> str | None:
    """The hub's own word for what is wrong, which a mirror leaves out."""
    response = getattr(_root(error), "response", None)
    return None if response is None else response.headers.get("X-Error-Code")


def is_not_found(error: Exception) -> bool:
    """Whether asking about a file gave a 404 that blames nothing else."""
    response = getattr(_root(error), "response", None)
    return (
        response is not None
        and (response.status_code, response.request.method) == (404, "HEAD")
        and code_of(error) in (None, "EntryNotFound")
    )


def explain(repository: str, name: str, error: Exception) -> str:
    from huggingface_hub import errors as hub_errors

    root = _root(error)
    if isinstance(root, hub_errors.GatedRepoError):
        return f"{repository} is gated: accept its terms on its hub page, then {_LOG_IN}"
    if isinstance(root, hub_errors.DisabledRepoError):
        return f"the hub has disabled {repository}; use another model, or a folder"
    if isinstance(root, hub_errors.RepositoryNotFoundError):
        return (
            f"{repository} is neither a folder nor a model on the hub; check the name, "
            f"or if it is private, {_LOG_IN}"
        )
    cause = first_line(root)
    if isinstance(root, hub_errors.HfHubHTTPError) and root.response.status_code in (401, 403):
        return (
            f"the hub refused access to {repository} ({root.server_message or cause}); "
            f"if it is private or the token has expired, {_LOG_IN}"
        )
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        return (
            f"{repository} is not a folder, its {name} is not cached, and the hub did not "
            f"provide it ({cause}); check the name, the network, HF_ENDPOINT and HF_HUB_OFFLINE"
        )
    return (
        f"downloading {name} of {repository} failed ({cause}); check the network, and that "
        "HF_HUB_CACHE is writable and has room, then try again"
    )
