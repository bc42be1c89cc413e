"""Writing a reply's chunks straight to uvicorn's socket, without an `await`."""

import asyncio
from functools import lru_cache
from typing import Any

from serve_app.cluster.hooks.fit import misfit
from serve_app.core.hooks import use_speed_hook

_MODULE = "uvicorn.protocols.http.httptools_impl"
NEEDS = (
    *(f"{_MODULE}:RequestResponseCycle.{name}" for name in ("chunked_encoding", "flow", "send", "transport")),
    f"{_MODULE}:FlowControl.write_paused",
)


class _Batch:
    """The writes of one turn of the loop go out together. System calls between the streams' Python
    would push it out of the processor's caches."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.due: list[tuple[asyncio.WriteTransport, bytes]] = []

    def flush(self) -> None:
        due, self.due = self.due, []
        for transport, chunk in due:
            if not transport.is_closing():
                transport.write(chunk)


_batch_of = lru_cache(maxsize=1)(_Batch)


class ChunkWriter:
    """A task that wakes after `write` sends after it, since the loop runs its callbacks in order."""

    __slots__ = ("_batch", "_exchange", "_flow", "_transport")

    def __init__(self, exchange: Any) -> None:
        self._exchange, self._flow, self._transport = exchange, exchange.flow, exchange.transport
        self._batch = _batch_of(asyncio.get_running_loop())

    def is_free(self) -> bool:
        """The headers have gone, and the client keeps up."""
        return bool(self._exchange.chunked_encoding) and not self._flow.write_paused

    def write(self, body: bytes) -> None:
        batch = self._batch
        if not batch.due:
            batch.loop.call_soon(batch.flush)
        batch.due.append((self._transport, b"%x\r\n%b\r\n" % (len(body), body)))


def writes_chunks(*, has_uvicorns_send: bool) -> bool:
    why = misfit(*NEEDS) if has_uvicorns_send else "It needs the hook direct_ingress."
    return use_speed_hook("chunk_writer", "Each token wakes its request's task.", why)


def chunk_writer(send: Any) -> ChunkWriter | None:
    """None unless `send` is uvicorn's own, on httptools."""
    exchange = getattr(send, "__self__", None)
    return ChunkWriter(exchange) if type(exchange).__module__ == _MODULE else None
