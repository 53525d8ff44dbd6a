"""A list's web addresses, and the rules for fetching them. The HTTP client is imported on use."""

from typing import NamedTuple


class FetchRules(NamedTuple):
    hosts: tuple[str, ...] = ()  # "*" stands for every public one
    max_mb: float = 32
    seconds: float = 10


class Address(NamedTuple):
    """An image that has yet to be fetched."""

    url: str
    rules: FetchRules


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))
