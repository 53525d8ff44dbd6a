"""What a job tells its caller."""

from dataclasses import dataclass, field


@dataclass
class JobReport:
    """Counts of inputs. `last_error` is the message of the latest that failed."""

    embedded: int = 0
    unchanged: int = 0
    failed: int = 0
    pruned: int = 0
    last_error: str | None = None
    passed_over: int = 0
    passed_over_by_kind: dict[str, int] = field(default_factory=dict)  # a suffix, or a reason
    moved: int = 0  # the unchanged inputs that have a new name or place
