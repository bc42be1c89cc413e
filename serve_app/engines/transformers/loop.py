"""The thread that runs a model, and the way in and out of it."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol

from serve_app.core.errors import EngineDied
from serve_app.core.request import EmbedRequest, Request

if TYPE_CHECKING:
    from serve_app.engines.transformers.adapters import LoraWeights
    from serve_app.engines.transformers.vision import ImageInputs

logger = logging.getLogger("forebay")


@dataclass(eq=False)
class EngineSubmission:
    """One request inside the engine."""

    request: Request | EmbedRequest
    matcher: Any = None
    images: "ImageInputs | None" = None
    adapter: "LoraWeights | None" = None
    results: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)  # bounded by `max_tokens`
    cancelled: bool = False

    async def next_result(self) -> Any:
        result = await self.results.get()
        if isinstance(result, Exception):
            raise result
        return result


Results = list[tuple[EngineSubmission, object]]
"""For each request that a step advanced: an event, a vector or an error."""


class Batcher(Protocol):
    """Only the loop's thread calls these methods."""

    kv_used_tokens: int

    @property
    def idle(self) -> bool: ...

    def add(self, submission: EngineSubmission) -> None: ...

    def step(self) -> Results: ...


class StepLoop:
    """Steps a batch for as long as it holds work. Requests join and leave between steps."""

    def __init__(self, batch: Batcher) -> None:
        self.batch = batch
        self.steps = 0
        self.alive = True
        self._inbox: SimpleQueue[EngineSubmission | None] = SimpleQueue()
        self._open: set[EngineSubmission] = set()
        self._event_loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="forebay-engine", daemon=True)
        self._thread.start()

    @property
    def holds_work(self) -> bool:
        return bool(self._open)

    @contextmanager
    def running(self, submission: EngineSubmission) -> Iterator[EngineSubmission]:
        if not self.alive:
            raise EngineDied("The engine has stopped.")
        self._open.add(submission)
        self._inbox.put(submission)
        try:
            yield submission
        finally:
            submission.cancelled = True
            self._open.discard(submission)

    async def close(self) -> None:
        self._die()
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join)

    def _run(self) -> None:
        try:
            while self._take_arrivals():
                results = self.batch.step()
                self.steps += 1
                self._event_loop.call_soon_threadsafe(self._deliver, results)
        except Exception:
            if not self._event_loop.is_closed():
                logger.exception("A step failed, so the engine stops.")
                self._event_loop.call_soon_threadsafe(self._die)

    def _take_arrivals(self) -> bool:
        while self.batch.idle or not self._inbox.empty():
            if (submission := self._inbox.get()) is None:
                return False
            self.batch.add(submission)
        return True

    def _deliver(self, results: Results) -> None:
        for submission, result in results:
            submission.results.put_nowait(result)

    def _die(self) -> None:
        self.alive = False
        for submission in self._open:
            submission.results.put_nowait(EngineDied("The engine has stopped."))
