"""The server's limits and switches, with their defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    api_key: str | None = None
    accept_token_ids: bool = False
    allowed_hosts: tuple[str, ...] = ()
    max_body_mb: float = 64
    max_answer_mb: float = 1024  # features can be thousands of times larger than their images
    max_items: int = 2048
    max_queue: int = 128  # requests in progress
    cache_mb: float = 256
    max_fetch_mb: float = 32
    fetch_seconds: float = 10
