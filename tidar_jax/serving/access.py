"""Decides who may call the server, and which caller a request comes from.

A browser lets any web page send requests to any address, including this machine's, and identifies
the page in the `Origin` header. A page can also point its host name at this machine (DNS
rebinding), in which case the `Host` header shows that name.
"""

import hashlib
import ipaddress
import json
import secrets

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from tidar_jax.serving.server_options import ServerOptions, host_name


class Access:
    def __init__(self, options: ServerOptions, address: str) -> None:
        """`address` is the IP address that the server listens on."""
        self._keys = [key.encode() for key in options.api_key]
        self._origins = options.cors
        self._names = {"localhost", options.host.lower(), *options.allowed_host}
        self._on_loopback = ipaddress.ip_address(address).is_loopback
        self._checks_host = self._on_loopback or bool(options.allowed_host)

    def check_key(self, request: HTTPConnection) -> None:
        presented = [key.encode("latin-1") for key in _presented_keys(request)]
        matches = [secrets.compare_digest(key, known) for key in presented for known in self._keys]
        if self._keys and not any(matches):
            raise HTTPException(401, "the API key is missing or wrong")

    def check_site(self, request: HTTPConnection) -> None:
        """Rejects a request whose `Host` or `Origin` is not allowed."""
        host, origin = (request.headers.get(name) for name in ("host", "origin"))
        known_host = host is None or self._is_known(host_name(host))
        if self._checks_host and not known_host:
            raise HTTPException(
                403, f"the host {host!r} is not allowed; add it with --allowed-host"
            )
        if origin is None or origin in self._origins or "*" in self._origins:
            return
        if not (known_host and origin in (f"http://{host}", f"https://{host}")):
            raise HTTPException(403, f"the origin {origin!r} is not allowed; add it with --cors")

    def _is_known(self, name: str) -> bool:
        if name in self._names or "*" in self._names:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self._on_loopback
        except ValueError:
            return False


def caller_of(request: HTTPConnection) -> str:
    """Identifies the caller by a digest of its address and its credentials, valid or not."""
    credentials = _presented_keys(request)
    if (authorization := request.headers.get("authorization")) and not _bearer(request):
        credentials.add(authorization)  # another scheme, such as a proxy's Basic
    address = request.client.host if request.client else None
    return hashlib.sha256(json.dumps([address, *sorted(credentials)]).encode()).hexdigest()


def _presented_keys(request: HTTPConnection) -> set[str]:
    return {_bearer(request), request.headers.get("x-api-key", "")} - {""}


def _bearer(request: HTTPConnection) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else ""
