"""Applies the limits on connections inside Ray Serve's Python proxy, which TLS and a stock Ray use.

An event loop tells of a TLS connection only after its handshake, so the server accepts them itself.
"""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import uvicorn

from serve_app.cluster.hooks.fit import misfit
from serve_app.cluster.launch.connections import ConnectionLimits, connection_limits
from serve_app.core.errors import StartFailed

_ACCEPTS_PER_TURN = 32
_OUT_OF_FILES_S = 0.1
NEEDS = (
    "uvicorn:Config.http_protocol_class",
    "uvicorn:Server.server_state",
    "uvicorn:Server.startup",
    "uvicorn.protocols.http.auto:AutoHTTPProtocol.cycle",
    "uvicorn.protocols.http.auto:AutoHTTPProtocol.on_response_complete",
)


def limit_connections() -> None:
    """Ray calls this before its proxy listens, if `RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH` names it."""
    if why := misfit(*NEEDS):
        raise StartFailed(f"The limits on connections cannot hold: {why} Install Forebay's own uvicorn.")
    vars(uvicorn)["Server"] = limited_server(connection_limits())


def limited_server(limits: ConnectionLimits) -> type[uvicorn.Server]:
    class LimitedServer(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup([])
            self._protocol_class = _limited(self.config.http_protocol_class, limits)
            self._tasks: set[asyncio.Task[None]] = set()
            for listener in sockets or ():
                listener.setblocking(False)
                listener.listen(self.config.backlog)
                self._keep(self._accept(listener))

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await super().shutdown(sockets)

        def _keep(self, work: Any) -> None:
            self._tasks.add(task := asyncio.create_task(work))
            task.add_done_callback(self._tasks.discard)

        async def _accept(self, listener: socket.socket) -> None:
            loop = asyncio.get_running_loop()
            while True:
                try:
                    for _ in range(_ACCEPTS_PER_TURN):
                        client, _ = await loop.sock_accept(listener)
                        protocol = self._protocol_class(self.config, self.server_state, self.lifespan.state)
                        self._keep(protocol.open(client))
                    await asyncio.sleep(0)
                except OSError:
                    await asyncio.sleep(_OUT_OF_FILES_S)

    return LimitedServer


def _limited(http_protocol: Any, limits: ConnectionLimits) -> Any:
    counted: set[Any] = set()
    # The connections with no request in hand, oldest first. Between requests, uvicorn's own timer runs.
    idle: dict[Any, asyncio.TimerHandle | None] = {}

    class LimitedProtocol(http_protocol):  # type: ignore[misc]
        async def open(self, client: socket.socket) -> None:
            self._socket = client
            counted.add(self)
            self._await_headers()  # the time for a handshake is part of it
            if len(counted) > limits.max_connections:
                next(iter(idle))._drop()  # the newcomer itself, if all others are at work
            try:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self.loop.connect_accepted_socket(lambda: self, client, ssl=self.config.ssl)
            except OSError:  # the handshake failed
                self._forget()
                client.close()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self.transport.get_protocol() is not self:  # it has become a WebSocket
                self._forget()
            elif self._at_work():
                self._leave_idle()
            elif not idle.get(self):
                self._await_headers()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if not self._at_work() and not self.transport.is_closing():
                idle.setdefault(self, None)

        def connection_lost(self, error: Exception | None) -> None:
            self._forget()
            super().connection_lost(error)

        def _at_work(self) -> bool:
            return self.cycle is not None and not self.cycle.response_complete

        def _await_headers(self) -> None:
            idle[self] = self.loop.call_later(limits.header_timeout_s, self._drop)

        def _leave_idle(self) -> None:
            if timer := idle.pop(self, None):
                timer.cancel()

        def _forget(self) -> None:
            self._leave_idle()
            counted.discard(self)

        def _drop(self) -> None:
            self._forget()
            if self.transport is None:
                with suppress(OSError):  # the client has gone already
                    self._socket.shutdown(socket.SHUT_RDWR)
            # Closing TLS in good order would wait for the silent client, but a reply must not be cut.
            elif self.transport.get_write_buffer_size():
                self.transport.close()
            else:
                self.transport.abort()

    return LimitedProtocol
