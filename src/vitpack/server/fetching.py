"""Turns an image reference into bytes, fetching only from hosts that the operator allows."""

import asyncio
import io
import socket
from ipaddress import IPv6Address, ip_address, ip_network

import httpx
import pybase64

from vitpack.errors import InputError
from vitpack.server.memory import MemoryReservation
from vitpack.server.settings import Settings

_MOST_REDIRECTS = 5
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Not public, whatever this Python's own tables say.
_SPECIAL = [ip_network(text) for text in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23")]
_LONGEST_HEADER = 4096  # of a data URI, in characters


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = ip_address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        if address not in _GLOBAL_UNICAST:
            return False
    special = any(address in network for network in _SPECIAL)
    return address.is_global and not address.is_multicast and not special


def is_url(reference: str) -> bool:
    return reference[:8].lower().startswith(("http://", "https://"))


def decode_inline(reference: str) -> bytes:
    header, comma, _ = reference[:_LONGEST_HEADER].partition(",")
    is_uri = comma and header[:5].lower() == "data:" and header[-7:].lower() == ";base64"
    text = reference[len(header) + 1 if is_uri else 0 :].rstrip("= \t\r\n")
    url_safe = b"-_" if "-" in text or "_" in text else None
    try:  # unlike the standard library's decoder, it releases the GIL
        return pybase64.b64decode(text, url_safe, padded=False, ignorechars=b" \t\r\n")
    except ValueError:
        raise InputError(
            "an image is a base64 data URI, bare base64 or an http(s) URL; files cannot be named"
        ) from None


class Fetcher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._hosts = {host.lower() for host in settings.allowed_hosts}
        # A kept connection is keyed by address, and could carry a request for another name.
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))
        self._slots = asyncio.Semaphore(64)

    async def fetch(self, address: str, reservation: MemoryReservation) -> bytes:
        """What arrives is taken from `reservation`, and the caller gives it back."""
        if not self._hosts:
            raise InputError(
                "image URLs are off; send a data URI, or start the server with --allow-host"
            )
        try:
            async with self._slots, asyncio.timeout(self._settings.fetch_seconds):
                return await self._follow(httpx.URL(address), reservation)
        except TimeoutError:
            raise InputError(
                f"the URL took over {self._settings.fetch_seconds:g} seconds"
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
            raise InputError(f"the URL could not be fetched ({type(error).__name__})") from error

    async def _follow(self, url: httpx.URL, reservation: MemoryReservation) -> bytes:
        for _ in range(_MOST_REDIRECTS + 1):
            response = await self._request(url)
            try:
                if not response.has_redirect_location:
                    return await self._read(response, reservation)
                url = url.join(response.headers["location"])
            finally:
                await response.aclose()
        raise InputError(f"the URL redirects more than {_MOST_REDIRECTS} times")

    async def _request(self, url: httpx.URL) -> httpx.Response:
        """Connects to an address that was judged, so a second lookup cannot give another."""
        host = url.raw_host.decode()
        port = url.port or (443 if url.scheme == "https" else 80)
        listed = bool({host, f"{host}:{port}", f"[{host}]:{port}"} & self._hosts) and host != "*"
        if url.scheme not in ("http", "https") or not (listed or "*" in self._hosts):
            raise InputError(f"{url.scheme}://{host} is not allowed; see --allow-host")
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in found]
        failure: Exception = InputError(f"{host} is not a public address; see --allow-host")
        for address in addresses if listed else filter(is_public, addresses):
            headers = {
                "Host": url.netloc.decode(),
                "Accept-Encoding": "identity",
                "User-Agent": "vitpack",
            }
            request = httpx.Request(
                "GET",
                url.copy_with(host=address),
                headers=headers,
                extensions={"sni_hostname": host},
            )
            try:
                return await self._transport.handle_async_request(request)
            except httpx.ConnectError as error:
                failure = error
        raise failure

    async def _read(self, response: httpx.Response, reservation: MemoryReservation) -> bytes:
        if response.status_code != 200:
            raise InputError(f"the URL answered with status {response.status_code}")
        content = io.BytesIO()
        async for chunk in response.aiter_raw():
            reservation.take(content.write(chunk))
            if content.tell() > self._settings.max_fetch_mb * 1e6:
                raise InputError(f"the URL holds over {self._settings.max_fetch_mb:g} MB")
        return content.getvalue()
