"""A batch's requests in flight: enough to fill the free slots, and no more."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from serve_app.core.backend import current_urgency
from serve_app.core.errors import ForebayError, TryLater
from serve_app.gateway.accounts.tab import current_tab
from serve_app.gateway.api.http.errors import presentable
from serve_app.gateway.api.openai.batches.lines import Line
from serve_app.gateway.api.openai.batches.results import Results
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.attempt import unattended
from serve_app.gateway.jobs.job import Job

Answer = Callable[[Service, dict[str, Any], str], Awaitable[tuple[bytes, list[str]]]]
"""From a body and a key's name to the JSON that the body's route would send, and what it ignored."""

_CHARS_IN_FLIGHT = 2**24


def default_model(service: Service, endpoint: str) -> str | None:
    task = "embed" if endpoint == "/v1/embeddings" else "generate"
    return next((model.name for model in service.settings.models if model.task == task), None)


class Feed:
    """Every line that it takes gets exactly one result, unless the run is interrupted.

    It leaves for a later run any line whose model was served when the batch was made, and is not now.
    """

    def __init__(
        self, service: Service, answer: Answer, batch: Job, results: Results, sharing: Counter[str]
    ) -> None:
        self.stopped: ForebayError | None = None
        self.due = False  # whether the batch is late, so that its requests may add replicas
        self.ran = 0  # lines that have succeeded in this run
        self._service = service
        self._answer = answer
        self._key_name = batch.key_name
        self._results = results
        self._sharing = sharing  # this gateway's running batches, by model
        self._default = batch.details.get("default_model") or default_model(service, batch.endpoint)
        self._once_served = set(batch.details.get("models", ()))
        self._models: set[str] = set()
        self._limit = self._lines = self._requests = self._chars = 0
        self._tries: set[asyncio.Timeout] = set()
        self._freed = asyncio.Event()

    async def take(self, tasks: asyncio.TaskGroup, index: int, line: Line) -> None:
        """Start the line, once there is a place for it."""
        if line.body is None:
            assert line.refusal is not None
            await self._results.fail(index, line, line.refusal)
            return
        if self._default and line.body.get("model") in (None, ""):
            line.body["model"] = self._default
        name = hint if isinstance(hint := line.body.get("model"), str) else ""
        if self._awaits(name):
            return
        model = named.model if name and (named := self._service.names.find(name)) else None
        if model and model.name not in self._models:
            self._models.add(model.name)
            self._sharing[model.name] += 1
            self.resize()
        while not self.stopped and self._full():
            self._freed.clear()
            await self._freed.wait()
        if self.stopped:
            await self._results.fail(index, line, self.stopped, tried=False)
            return
        self._count(line, 1)
        tasks.create_task(self._settle(index, line, line.body))
        # One line for each turn of the event loop, so that live requests never wait for many to be prepared.
        await asyncio.sleep(0)

    def resize(self) -> None:
        slots = sum(
            replica.slots / self._sharing[model.name]
            for model in self._service.backend.status().models
            if model.name in self._models
            for replica in model.replicas
        )
        # More than the slots, so that a freed one is taken at once. A late batch's surplus adds replicas.
        self._limit = math.ceil(slots * (2 if self.due else 1.25)) + 8
        self._freed.set()

    def hurry(self) -> None:
        """Count as demand from now on. Requests in flight start again, or they could wait for ever."""
        self.due = True
        self._interrupt()

    def stop(self, reason: ForebayError) -> None:
        """Fail what is in flight, and every later line."""
        self.stopped = reason
        self._interrupt()

    def close(self) -> None:
        self._sharing.subtract(self._models)

    def _full(self) -> bool:
        # However wide the lines are, a second one fills the slots that the first one's last requests leave.
        return self._lines >= 2 and (self._requests >= self._limit or self._chars > _CHARS_IN_FLIGHT)

    def _count(self, line: Line, sign: int) -> None:
        self._lines += sign
        self._requests += sign * line.requests
        self._chars += sign * line.chars

    def _interrupt(self) -> None:
        for scope in self._tries:
            if not scope.expired():
                scope.reschedule(0)
        self._freed.set()

    def _awaits(self, name: object) -> bool:
        was_served = isinstance(name, str) and name in self._once_served
        return was_served and not (self.stopped or name in self._service.names)

    async def _settle(self, index: int, line: Line, body: dict[str, Any]) -> None:
        current_tab.set(tab := self._results.charges.open_line())
        tab.name_user(body)
        try:
            while (reply := await self._try(body)) is None and not self.stopped:
                tab.meters.clear()
                if self._awaits(body.get("model")):  # or an alias with a `*` might answer in its place
                    return
            if isinstance(reply, ForebayError) and self._awaits(body.get("model")):
                return
            self._results.charges.answer_line(tab, failed=isinstance(reply, ForebayError))
            if isinstance(reply, tuple):
                self.ran += 1
                await self._results.succeed(index, line, *reply)
            elif error := reply or self.stopped:
                await self._results.fail(index, line, error, tried=reply is not None)
        finally:
            self._count(line, -1)
            self._freed.set()

    async def _try(self, body: dict[str, Any]) -> tuple[bytes, list[str]] | ForebayError | None:
        """None if it should be tried again. The batch's window bounds how often."""
        if self.stopped:
            return None
        current_urgency.set("due" if self.due else "preemptible")  # each line has a task of its own
        scope = asyncio.timeout(None)
        try:
            async with scope:
                self._tries.add(scope)
                try:
                    answer = partial(self._answer, self._service, body, self._key_name)
                    return await unattended(answer, self._service.keys, self._key_name)
                except TryLater as refusal:
                    if not refusal.should_retry:
                        raise
                    await asyncio.sleep(refusal.retry_after_s)
        except Exception as error:
            if not scope.expired():
                return presentable(error)
        finally:
            self._tries.discard(scope)
        return None
