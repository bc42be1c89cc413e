"""The link between a gateway and a worker: one TCP connection, which the worker opens.

Each end first shows the protocol's version and a secret. Assignments and cancellations then go one way, and
reports the other, each as its length and its msgpack. Nothing is lost or reordered while the link lasts.
When it ends, so do its attempts: the gateway migrates them, and the worker frees their slots.
"""

import asyncio
import hmac
import logging
import secrets
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from functools import cache, partial
from typing import Any, Protocol

from msgspec.msgpack import Decoder, Encoder

from serve_app.protocol.heartbeats import Contact
from serve_app.protocol.messages import Assignment, Cancellation, Report
from serve_app.protocol.version import VERSION

logger = logging.getLogger("forebay")

_SECRET_BYTES, _LENGTH_BYTES = 32, 4
_MAX_MESSAGE_BYTES = 2**30
_MAX_UNSENT_BYTES = 64 * 2**20  # of reports; assignments are bounded by what the worker says it can hold
_PATIENCE_S = 30  # for the other end's greeting, or its goodbye
_GATEWAY_GONE_POSTS = 20  # a gateway that the controller leaves out so many times in a row is gone

_encode = Encoder().encode
_decode_report = Decoder(Report).decode
_decode_for_worker = Decoder(Assignment | Cancellation).decode


class _Link(asyncio.Protocol):
    """One end. Its owner sets `on_greeting` and `on_message`."""

    on_greeting: Callable[[], None]
    on_message: Callable[[Any], None]

    def __init__(self, secret: bytes, decode: Callable[[bytearray], Any]) -> None:
        self._secret, self._decode = secret, decode
        self._unread, self._greeted, self._finished = bytearray(), False, False
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # Otherwise uvloop buffers a report until the loop's turn ends, and a crash would lose it.
        transport.set_write_buffer_limits(0)
        self._timer = asyncio.get_running_loop().call_later(_PATIENCE_S, transport.abort)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        if not self.ended.done():
            self.ended.set_result(None)

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        if not self._greeted and not self._take_greeting():
            return
        while len(unread) - start >= _LENGTH_BYTES and not self.transport.is_closing():
            first = start + _LENGTH_BYTES
            if (size := int.from_bytes(unread[start:first])) > _MAX_MESSAGE_BYTES:
                self.transport.abort()
            if first + size > len(unread):
                break
            start = first + size
            self.on_message(self._decode(unread[first:start]))
        del unread[:start]

    def greet(self, secret: bytes) -> None:
        self.write(secret + VERSION.encode())

    def write(self, data: bytes) -> None:
        if not (self._finished or self.transport.is_closing()):
            self.transport.write(data)

    def finish(self) -> None:
        """Closing with input unread would reset the connection, and could lose what is still on its way."""
        self._finished, self.on_message = True, lambda _: None
        with suppress(OSError, RuntimeError):  # it is ending already
            self.transport.write_eof()

    def _take_greeting(self) -> bool:
        if len(self._unread) < (size := _SECRET_BYTES + len(VERSION)):
            return False
        secret, version = self._unread[:_SECRET_BYTES], bytes(self._unread[_SECRET_BYTES:size])
        del self._unread[:size]
        if hmac.compare_digest(secret, self._secret):
            if version == VERSION.encode():
                self._greeted = True
                self._timer.cancel()
                self.on_greeting()
                return True
            _log_other_version(version)
        self.transport.abort()
        return False


@cache  # the worker tries again twice a second
def _log_other_version(version: bytes) -> None:
    logger.error("A link was refused: its other end speaks protocol %r, and this one %s.", version, VERSION)


def _frame(message: Assignment | Cancellation | Report) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


class GatewayLinks:
    """A gateway's links to the workers of all its models."""

    def __init__(self) -> None:
        self._links: dict[str, _Link] = {}  # by replica, from its first report on
        self._all: set[_Link] = set()
        self._unsent: dict[_Link, list[bytes]] = {}

    async def open(self, gateway_id: str, host: str) -> Contact:
        self._server = await asyncio.get_running_loop().create_server(self._accept, host, 0, backlog=4096)
        port = self._server.sockets[0].getsockname()[1]
        worker_secret, gateway_secret = secrets.token_bytes(_SECRET_BYTES), secrets.token_bytes(_SECRET_BYTES)
        self._contact = Contact(gateway_id, host, port, worker_secret, gateway_secret)
        return self._contact

    def listen(self, hear: Callable[[Report], None], lose: Callable[[str], None]) -> None:
        """Call before any worker has the contact. `lose` is told of a replica after its last report."""
        self._hear, self._lose = hear, lose

    def send(self, replica_id: str, message: Assignment | Cancellation) -> None:
        """All that one turn of the event loop has for a worker goes in one write."""
        if link := self._links.get(replica_id):
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self._flush, context=Context())
            self._unsent.setdefault(link, []).append(_frame(message))

    def close(self) -> None:
        self._server.close()
        self._links.clear()
        for link in self._all:
            link.transport.abort()

    def _accept(self) -> _Link:
        def admit() -> None:
            self._all.add(link)
            link.ended.add_done_callback(lambda _: self._all.discard(link))
            link.greet(self._contact.gateway_secret)

        link = _Link(self._contact.worker_secret, _decode_report)
        link.on_greeting, link.on_message = admit, partial(self._hear_first, link)
        return link

    def _hear_first(self, link: _Link, report: Report) -> None:
        replica_id = report.replica_id
        if earlier := self._links.get(replica_id):  # the worker has seen that one end, and this end has not
            self._drop(replica_id, earlier)
        self._links[replica_id], link.on_message = link, self._hear
        link.ended.add_done_callback(lambda _: self._drop(replica_id, link))
        self._hear(report)

    def _drop(self, replica_id: str, link: _Link) -> None:
        if self._links.get(replica_id) is link:
            self._links.pop(replica_id).transport.abort()
            self._lose(replica_id)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for link, frames in unsent.items():
            link.write(b"".join(frames))


class Runner(Protocol):
    """What a worker's links serve."""

    def connect(self, gateway_id: str, send: Callable[[Report], None]) -> None: ...

    def receive(self, gateway_id: str, message: Assignment | Cancellation) -> None: ...

    def disconnect(self, gateway_id: str) -> None: ...


class WorkerLinks:
    """A worker's links to the gateways."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by gateway
        self._missed_posts: dict[str, int] = {}
        self._links: set[_Link] = set()

    def follow(self, contacts: Iterable[Contact]) -> None:
        """Take the controller's list of gateways. A link that has ended is made again."""
        for contact in contacts:
            if contact.gateway_id not in self._tasks:
                self._tasks[contact.gateway_id] = asyncio.create_task(self._keep(contact))
            self._missed_posts[contact.gateway_id] = 0
        for gateway_id, task in self._tasks.items():
            self._missed_posts[gateway_id] += 1
            if self._missed_posts[gateway_id] > _GATEWAY_GONE_POSTS:  # a lost node closes no connection
                task.cancel()

    async def close(self) -> None:
        """Return once the gateways have read every report. They take back what they have sent since."""
        for link in self._links:
            link.finish()
        if self._links:
            await asyncio.wait([link.ended for link in self._links], timeout=_PATIENCE_S)
        for task in self._tasks.values():
            task.cancel()

    async def _keep(self, contact: Contact) -> None:
        def start() -> None:
            self._links.add(link)
            self._runner.connect(gateway_id, partial(_report, link))

        gateway_id, link = contact.gateway_id, _Link(contact.gateway_secret, _decode_for_worker)
        link.on_greeting, link.on_message = start, partial(self._runner.receive, gateway_id)
        try:
            with suppress(OSError):
                async with asyncio.timeout(_PATIENCE_S):
                    await asyncio.get_running_loop().create_connection(
                        lambda: link, contact.host, contact.port
                    )
                try:
                    link.greet(contact.worker_secret)
                    await link.ended
                finally:
                    link.transport.abort()
        finally:
            del self._tasks[gateway_id], self._missed_posts[gateway_id]
            if link in self._links:
                self._links.remove(link)
                self._runner.disconnect(gateway_id)


def _report(link: _Link, report: Report) -> None:
    if link.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
        link.transport.abort()  # the gateway has stopped reading, and will resume from the tokens that it has
    link.write(_frame(report))
