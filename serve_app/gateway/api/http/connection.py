"""Ending a request's work as soon as its client is gone."""

import asyncio
from types import TracebackType
from typing import Self

from starlette.types import Receive

from serve_app.core.errors import ForebayError
from serve_app.gateway.api.http.errors import ClientLeft


class WhileConnected:
    """A block that is cancelled, and raises `ClientLeft`, when the client disconnects.

    The body must have been read before it is entered.
    """

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._open = False
        self._reason: ForebayError | None = None
        # A timeout with no deadline is asyncio's cancel scope: it tells our cancelling from the server's.
        self._scope = asyncio.timeout(None)

    def interrupt(self, reason: ForebayError) -> None:
        """Cancel the block and make it raise `reason`. After the block, this does nothing."""
        if self._open and self._reason is None:
            self._reason = reason
            self._scope.reschedule(0)

    async def __aenter__(self) -> Self:
        await self._scope.__aenter__()
        self._open = True
        # Most blocks end without a wait, and then need no task.
        self._watcher: asyncio.Handle | asyncio.Task[None] = asyncio.get_running_loop().call_soon(self._begin)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._open = False
        self._watcher.cancel()
        try:
            await self._scope.__aexit__(kind, error, traceback)
        except TimeoutError:
            assert self._reason is not None
            raise self._reason from None
        finally:
            # Each of these leads back to this object, the last two through a traceback. Such a cycle
            # would keep the whole request in memory until a full collection.
            del self._watcher, self._scope, self._reason

    def _begin(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.interrupt(ClientLeft("The client left before its reply was complete."))
