"""Which web pages may call the API.

Bodies are read as JSON under any Content-Type, so a browser would send a foreign page's POST
without asking first. The Origin header, which a page cannot forge, is the guard instead.
A page can also point its own name at 127.0.0.1 (DNS rebinding), which only the Host header shows.
"""

import re
import socket
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from starlette.responses import Response

from serve_app.config.keys import is_loopback
from serve_app.core.errors import Forbidden

RawHeaders = list[tuple[bytes, bytes]]


def check_host(header: bytes, own_address: str, allowed_hosts: Sequence[str]) -> None:
    """For a server with no keys. A browser always sends the header, so a request without one passes."""
    if not header or _is_this_machine(header, own_address):
        return
    host = header.decode("latin-1").lower()
    name = _name_in(host)
    if not any(
        each in (host, name, f"[{name}]") or (each.startswith("*") and fnmatchcase(name, each))
        for each in allowed_hosts
    ):
        raise Forbidden(
            f"With no API keys, this server answers only to this machine's own names, and not to "
            f"'{name[:200]}'. Set a key, or add the name to http.allowed_hosts."
        )


@lru_cache(maxsize=16)
def _is_this_machine(header: bytes, own_address: str) -> bool:
    name = _name_in(header.decode("latin-1").lower())
    # No site can have one of these names, because no public name server answers for them.
    own = (own_address, socket.gethostname().lower(), "0.0.0.0", "host.docker.internal")
    return is_loopback(name) or name.endswith(".localhost") or name in own


def _name_in(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]").removesuffix(".")


def cors_headers(headers: Mapping[bytes, bytes], allowed_origins: Sequence[str]) -> RawHeaders:
    """What the reply needs for the calling page to read it. Raises for a page that is not allowed."""
    if (origin := headers.get(b"origin")) is None:
        return []
    site = origin.decode("latin-1").lower()
    if any(allowed.strip().rstrip("/").lower() in ("*", site) for allowed in allowed_origins):
        return [
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", b"*"),
            (b"vary", b"origin"),
        ]
    if _is_own_page(origin, headers):
        return []
    raise Forbidden(f"Pages from {site[:200]} may not call this server. Add it to http.allowed_origins.")


def _is_own_page(origin: bytes, headers: Mapping[bytes, bytes]) -> bool:
    # The browser's own verdict survives a proxy that rewrites Host, but plain HTTP does not carry it.
    if (verdict := headers.get(b"sec-fetch-site")) is not None:
        return verdict == b"same-origin"
    hosts = (headers.get(b"host", b""), headers.get(b"x-forwarded-host", b"").partition(b",")[0])
    return origin.partition(b"://")[2].lower() in (host.strip().lower() for host in hosts if host)


def preflight_response(headers: Mapping[bytes, bytes]) -> Response:
    asked = headers.get(b"access-control-request-headers", b"authorization, content-type")
    allowed = {
        "access-control-allow-methods": "GET, POST, PATCH, DELETE",
        "access-control-allow-headers": asked.decode("latin-1"),
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=allowed)
