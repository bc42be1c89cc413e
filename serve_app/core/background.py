"""Work that runs in the background of a process."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

logger = logging.getLogger("forebay")

_tasks: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that runs to its end though nobody keeps it."""
    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(_tasks.discard)
    return task


async def every(period_s: float, step: Callable[[], Awaitable[None] | None]) -> None:
    """A step that fails is logged and tried again: a watchdog that died in silence would be worse."""
    while True:
        try:
            if (pending := step()) is not None:
                await pending
        except Exception:
            logger.exception("A background step failed.")
        await asyncio.sleep(period_s)
