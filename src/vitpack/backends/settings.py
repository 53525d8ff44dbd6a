"""The environment variables that steer the choice of a back end."""

import os

from vitpack.errors import VitpackError


def setting(name: str, choices: tuple[str, ...]) -> str:
    value = os.environ.get(name, "")
    if value and value not in choices:
        raise VitpackError(f"{name}={value} is unknown; unset it, or use {' or '.join(choices)}")
    return value
