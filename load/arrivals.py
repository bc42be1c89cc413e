"""When requests are sent: as others finish, or on a schedule that ignores the server."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import count, takewhile
from time import perf_counter
from typing import Any, TypeVar

from load.trace import Arrival

T = TypeVar("T")


async def closed_loop(send: Callable[[T], Awaitable[object]], work: Iterable[T], clients: int) -> None:
    """Keep `clients` requests open until `work` runs out."""
    shared = iter(work)

    async def client() -> None:
        for item in shared:
            await send(item)
            # A refused connection can fail without ever yielding to the loop.
            await asyncio.sleep(0)

    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(client())


async def open_loop(send: Callable[[Arrival], Coroutine[Any, Any, object]], plan: Iterable[Arrival]) -> float:
    """Send each request at its time, and return the most that one was late, in seconds."""
    start, late_s = perf_counter(), 0.0
    async with asyncio.TaskGroup() as group:
        for arrival in plan:
            await asyncio.sleep(max(start + arrival.at_s - perf_counter(), 0))
            late_s = max(late_s, perf_counter() - start - arrival.at_s)
            group.create_task(send(arrival))
    return late_s


def poisson(rate_per_s: float, prompt_tokens: int, output_tokens: int, seed: int = 0) -> Iterator[Arrival]:
    """Yield arrivals without end."""
    chance, at_s = random.Random(seed), 0.0
    while True:
        at_s += chance.expovariate(rate_per_s)
        yield Arrival(at_s, prompt_tokens, output_tokens)


def for_seconds(duration_s: float) -> Iterator[int]:
    """Count from 0 until `duration_s` from now."""
    end = perf_counter() + duration_s
    return takewhile(lambda _: perf_counter() < end, count())


@asynccontextmanager
async def in_background(work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `work` during the block, and cancel what is left of it."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
