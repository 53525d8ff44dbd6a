"""The address that the server binds to, and the names by which it may be called."""

import re
import socket
from collections.abc import Collection
from ipaddress import ip_address

from vitpack.errors import VitpackError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::\d*)?")


def resolve(host: str) -> str:
    """The address to bind to. As for `bind`, an empty host means every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return str(socket.getaddrinfo(host or "0.0.0.0", None, family)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise VitpackError(f"--host {host} is neither an address nor a known name") from error


def is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return False


def name_in(header: str) -> str | None:
    """The name or address in a Host header, without its port. None if it is malformed."""
    found = _HOST.fullmatch(header.lower())
    return (found[1] or found[2].removesuffix(".")) if found else None


def is_own(header: str, names: Collection[str]) -> bool:
    """A web page can point its own name at this machine, but Host then holds that name."""
    name = name_in(header)
    return name is not None and (name == "localhost" or name in names or is_loopback(name))
