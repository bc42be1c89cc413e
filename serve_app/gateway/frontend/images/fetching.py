"""Fetching images from the hosts that the operator lists. No error quotes more of a URL than its host."""

import asyncio
from collections.abc import Sequence

import aiohttp
from yarl import URL

from serve_app.config.live import LiveSettings
from serve_app.core.errors import FetchInterrupted, InvalidRequest
from serve_app.core.prompt import ImagePart
from serve_app.gateway.frontend.images.limits import ByteBudget
from serve_app.gateway.frontend.merging import together

_REDIRECTS = (301, 302, 303, 307, 308)
_AT_ONCE = 8
_HEADERS = {"User-Agent": "Forebay", "Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}


async def fetch_all(parts: Sequence[ImagePart], live: LiveSettings, budget: ByteBudget) -> list[bytes]:
    urls = [_allowed(part.url.strip(), None, live.http.image_hosts, part.where) for part in parts]
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_AT_ONCE),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=_HEADERS,
        timeout=aiohttp.ClientTimeout(),
    )
    deadline_s = asyncio.get_running_loop().time() + live.limits.image_fetch_s

    async def fetch(url: URL, where: str) -> bytes:
        try:
            async with asyncio.timeout_at(deadline_s):
                return await _follow(session, url, where, live, budget)
        except TimeoutError:
            raise _failed(
                where, f"it took over {live.limits.image_fetch_s:g} s (limits.image_fetch_s)", passing=True
            ) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _failed(where, f"the connection failed with {type(error).__name__}", passing=True) from None

    async with session:
        return await together(fetch(url, part.where) for url, part in zip(urls, parts, strict=True))


async def _follow(
    session: aiohttp.ClientSession, url: URL, where: str, live: LiveSettings, budget: ByteBudget
) -> bytes:
    for _ in range(live.limits.image_redirects + 1):
        async with session.get(url, allow_redirects=False) as reply:
            if reply.status in _REDIRECTS and (location := reply.headers.get("location")):
                url = _allowed(location, url, live.http.image_hosts, where)
                continue
            if reply.status != 200:
                passing = reply.status in (408, 429) or reply.status >= 500
                raise _failed(where, f"its host answered {reply.status}", passing=passing)
            budget.check(reply.content_length or 0, where)
            chunks = []
            async for chunk in reply.content.iter_any():
                budget.take(len(chunk), where)
                chunks.append(chunk)
            return b"".join(chunks)
    raise _failed(
        where, f"it redirects more than {live.limits.image_redirects} times (limits.image_redirects)"
    )


def _allowed(text: str, base: URL | None, hosts: Sequence[str], where: str) -> URL:
    """The very object that is checked is the one fetched, so no two parsers can disagree about the host."""
    if not hosts:
        raise InvalidRequest(
            f"'{where}' is a web address, and this server fetches none. Send a data URL, "
            "or list the host in http.image_hosts.",
            where,
        )
    try:
        # A signed URL stops working if its escapes are rewritten.
        url = URL(text, encoded=text.isascii() and text.isprintable() and " " not in text)
        url = base.join(url) if base else url
        host, port = (url.host_subcomponent or "").lower(), url.port
    except ValueError:
        raise _failed(where, "its address is not valid") from None
    if url.scheme not in ("http", "https") or not host:
        raise _failed(where, "it does not lead to an http or https address")
    for entry in hosts:
        for name in (host, f"{host}:{port}"):
            if name == entry or (entry.startswith("*.") and name.endswith(entry[1:])):
                return url
    raise _failed(
        where, f"{'it redirects to' if base else 'it is on'} {host[:100]}, which http.image_hosts lacks"
    )


def _failed(where: str, reason: str, *, passing: bool = False) -> InvalidRequest:
    kind = FetchInterrupted if passing else InvalidRequest
    return kind(f"'{where}' cannot be fetched: {reason}. Send it as a data URL.", where)
