"""`on_error="skip"`, which leaves fewer rows than inputs."""

import traceback
import warnings
from collections.abc import Sequence

from vitpack.errors import InputError

_MOST_NAMED = 100


def skips_errors(on_error: str) -> bool:
    if not isinstance(on_error, str) or on_error not in ("raise", "skip"):
        raise InputError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
    return on_error == "skip"


def warn_of_skipped(errors: Sequence[InputError]) -> None:
    if not errors:
        return
    indices = [error.index for error in errors[:_MOST_NAMED]]
    more = f" and {len(errors) - _MOST_NAMED} more" if len(errors) > _MOST_NAMED else ""
    message = f"the inputs at {indices}{more} were skipped and have no rows ({errors[0]})"
    # `warnings.warn` would keep quiet when a later call loses the same indices.
    caller = traceback.extract_stack(limit=3)[0]
    warnings.warn_explicit(message, UserWarning, caller.filename, caller.lineno or 0)
