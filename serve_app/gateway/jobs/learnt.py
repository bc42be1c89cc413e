"""Keeps what the autoscalers have learnt in the store, which the controller cannot reach itself."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from serve_app.core.backend import Backend
from serve_app.core.background import every
from serve_app.core.errors import Unavailable
from serve_app.gateway.accounts.tables import Guard, Tables

_TABLE, _SAVE_EVERY_S = "scaling", 10
_ALWAYS = Guard("scaling-guard", "none", b"", b"")  # every gateway writes what the one controller said


@asynccontextmanager
async def keeping_learnt(backend: Backend, tables: Tables) -> AsyncIterator[None]:
    stored: dict[str, bytes] | None = None

    async def keep() -> None:
        nonlocal stored
        with suppress(Unavailable):  # the store's other users say so, and scaling goes on without it
            if stored is None:
                backend.recall(stored := await tables.read(_TABLE))
            learnt = dict(backend.learnt)
            news = {
                name: learnt.get(name) for name in stored | learnt if stored.get(name) != learnt.get(name)
            }
            if news and await tables.write(_ALWAYS, {(_TABLE, name): new for name, new in news.items()}):
                stored = learnt

    task = asyncio.create_task(every(_SAVE_EVERY_S, keep))
    try:
        yield
    finally:
        task.cancel()
        await keep()
