"""A client for any OpenAI-style server."""

import asyncio
import ssl
from collections.abc import Mapping
from time import perf_counter
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec

from load.connection import Connection
from load.reply import Reply

# Servers close idle connections, uvicorn after 5 s. Staying under that avoids a race, and so a retry,
# which would hide a lost request.
_REUSE_WITHIN_S = 2


class LoadError(Exception):
    """The run cannot go on. The message says why."""


class Client:
    """Streams requests over kept-alive connections, and lists every reply in `replies`."""

    def __init__(
        self, url: str, *, api_key: str | None = None, keep_text: bool = True, patience_s: float = 120
    ) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.replies: list[Reply] = []
        try:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
            self._address = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            raise LoadError(f"'{url}' is not a URL such as http://127.0.0.1:8000.") from None
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._prefix = parts.path
        self._auth = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        headers = {"Host": parts.netloc, "Content-Type": "application/json", **self._auth}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._keep_text = keep_text
        self._patience_s = patience_s
        self._idle: list[tuple[Connection, float]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    async def get(self, path: str) -> Any:
        """Return the JSON at `path`, or raise `LoadError`."""
        try:
            async with (
                aiohttp.ClientSession(headers=self._auth, timeout=aiohttp.ClientTimeout(30)) as session,
                session.get(self.url + path, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    detail = (await response.text(errors="replace"))[:300]
                    raise LoadError(f"{self.url}{path} answered {response.status}: {detail}")
                return await response.json(content_type=None)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise LoadError(f"Cannot read {self.url}{path}: {str(error) or 'no answer in 30 s'}") from None

    async def stream(self, body: Mapping[str, Any], *, leave_after_s: float | None = None) -> Reply:
        """Send a completion, or a chat if `body` has messages. A fault is the reply's outcome."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        payload = msgspec.json.encode({**body, "stream": True, "stream_options": {"include_usage": True}})
        head = f"POST {self._prefix}{path} HTTP/1.1\r\n{self._headers}Content-Length: {len(payload)}\r\n\r\n"
        reply = Reply(perf_counter())
        self.replies.append(reply)
        try:
            connection = await self._connect()
            await self._follow(connection, head.encode() + payload, reply, leave_after_s)
        except OSError as error:
            reply.outcome, reply.ended_at, reply.error = "failed", perf_counter(), f"No connection: {error!r}"
        finally:
            if reply.outcome == "open":
                reply.outcome, reply.ended_at = "left", perf_counter()
        return reply

    async def _connect(self) -> Connection:
        while self._idle:
            connection, since = self._idle.pop()
            if connection.reusable and perf_counter() - since < _REUSE_WITHIN_S:
                return connection
            connection.close()
        async with asyncio.timeout(self._patience_s):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(keep_text=self._keep_text), *self._address, ssl=self._tls
            )
        return connection

    async def _follow(
        self, connection: Connection, message: bytes, reply: Reply, leave_after_s: float | None
    ) -> None:
        leave_at = float("inf") if leave_after_s is None else reply.sent_at + leave_after_s
        ended = connection.request(message, reply)
        try:
            while not ended.done():
                hung_at = (reply.frame_times[-1] if reply.frame_times else reply.sent_at) + self._patience_s
                if (wait_s := min(hung_at, leave_at) - perf_counter()) > 0:
                    await asyncio.wait([ended], timeout=wait_s)
                else:
                    connection.close("hung" if hung_at < leave_at else "left")
        finally:
            if ended.done() and connection.reusable:
                self._idle.append((connection, perf_counter()))
            else:
                connection.close()
