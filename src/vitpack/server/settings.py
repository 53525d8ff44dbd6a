"""The server's limits and switches, with their defaults."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Settings:
    api_key: str | None = None
    host_names: tuple[str, ...] | None = None  # for Host, besides its addresses; None takes any
    accept_token_ids: bool = False
    allowed_hosts: tuple[str, ...] = ()
    max_body_mb: float = 64
    max_answer_mb: float = 1024  # features can be thousands of times larger than their images
    max_items: int = 2048
    max_queue: int = 128  # requests in progress
    cache_mb: float = 256
    max_fetch_mb: float = 32
    fetch_seconds: float = 10
    max_memory_mb: float | None = None  # of all requests in progress
    stall_seconds: float = 30
    cors_origins: tuple[str, ...] = ()
    upstream: str | None = None  # a vLLM server, for chat completions
    upstream_key: str | None = None
    upstream_seconds: float = 300
    encoder_cache: Path | None = None
    encoder_cache_mb: float = 4096
    log_format: LogFormat = LogFormat.TEXT
    log_level: LogLevel = LogLevel.INFO

    @property
    def memory_mb(self) -> float:
        """By default it grows with the limits of one request, so that raising those is enough."""
        return self.max_memory_mb or max(2048, 1.5 * self.max_answer_mb + 8 * self.max_body_mb)
