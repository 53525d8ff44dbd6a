"""Which endpoint each bucket of a store's inputs was read from.

A store keeps only a digest of the host. That cannot send a request anywhere, but it shows whether
the endpoint that the user gives now is the right one to ask.
"""

from dataclasses import replace

import xxhash

from vitpack.errors import InputError
from vitpack.sources.locations import Location, RemoteLocation, unescape
from vitpack.store.parts import read_object

ENDPOINTS = "_endpoints.json"


def digest_of(place: RemoteLocation) -> str:
    """Empty for the provider's own endpoint."""
    return place.endpoint and xxhash.xxh3_64_hexdigest(place.endpoint.encode())


def locate(store: Location, source: str) -> Location:
    """The file that a row names. Raises InputError rather than ask the wrong host for it."""
    place = store.resolve(unescape(source))
    if not isinstance(place, RemoteLocation):
        return place
    noted = read_object(store / ENDPOINTS).get(place.bucket)
    for candidate in (place, replace(place, options="")):
        if digest_of(candidate) == noted:
            return candidate
    if place.bucket == getattr(store, "bucket", None) or (noted is None and place.endpoint):
        return place
    cause = {
        None: "the store does not say which endpoint it came from",
        "": "it came from the provider's own endpoint, and another one is set",
    }.get(noted, "it came from an endpoint that has not been given")
    raise InputError(
        f"{place.bucket} was not asked, as {cause}; set AWS_ENDPOINT_URL to match, or run the "
        "store's embed command again"
    )
