"""What the hub client's errors mean."""

from huggingface_hub import errors as hub_errors

from vitpack.errors import first_line

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def _root(error: Exception) -> BaseException:
    """The client wraps an answer that it does not know, and a forced download's too."""
    wraps = type(error) in (hub_errors.LocalEntryNotFoundError, ValueError)
    return (error.__cause__ or error) if wraps else error


def is_not_found(error: Exception) -> bool:
    """Whether asking about a file gave a 404 that blames nothing else."""
    root = _root(error)
    return (
        isinstance(root, hub_errors.HfHubHTTPError)
        and root.response.status_code == 404
        and root.response.request.method == "HEAD"
        and root.response.headers.get("X-Error-Code", "EntryNotFound") == "EntryNotFound"
    )


def explain(repository: str, name: str, error: Exception) -> str:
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
