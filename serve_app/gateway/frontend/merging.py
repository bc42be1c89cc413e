"""Deltas for a reader that is not always ready for them, and many deltas as one."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from serve_app.gateway.frontend.task import Delta
from serve_app.gateway.text.parsers.parts import joined

T = TypeVar("T")
Deltas = AsyncGenerator[Delta, None]

_MOST_UNMERGED = 4


async def together(works: Iterable[Coroutine[None, None, T]]) -> list[T]:
    """The results of works that run at once. The first failure cancels the rest, and is raised."""
    if len(works := list(works)) == 1:
        return [await works[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


class WholeChoices:
    """Adds up the deltas of each choice."""

    def __init__(self, indices: Iterable[int]) -> None:
        self._wholes = {index: (Delta(index, "", []), list[str]()) for index in indices}

    def add(self, delta: Delta) -> None:
        whole, texts = self._wholes[delta.index]
        texts.append(delta.text)
        whole.cached_tokens += delta.cached_tokens
        whole.token_ids += delta.token_ids
        whole.finish, whole.stop_string = delta.finish, delta.stop_string
        if delta.parts is not None:
            whole.parts = whole.parts or []
            whole.parts += delta.parts
            whole.reasoning_tokens = delta.reasoning_tokens
        if delta.logprobs is not None:
            whole.logprobs = whole.logprobs or []
            whole.logprobs += delta.logprobs
        if delta.prompt_logprobs is not None:
            whole.prompt_logprobs = delta.prompt_logprobs

    def deltas(self) -> list[Delta]:
        for whole, texts in self._wholes.values():
            whole.text, whole.parts = "".join(texts), whole.parts and joined(whole.parts)
        return [whole for whole, _ in self._wholes.values()]


class Unread:
    """Holds deltas until their reader takes them. The work that makes them never waits for it."""

    def __init__(self) -> None:
        self.caught_up = False  # the reader has dealt with every delta, and waits for the next
        self._deltas: list[Delta] = []
        self._news: asyncio.Future[None] | None = None

    def put(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._wake()

    async def during(self, work: Callable[[], Coroutine[Any, Any, None]], *, merge: bool = False) -> Deltas:
        """Run the work, and yield what it puts here. Closing the generator cancels the work.

        With `merge`, a reader that has fallen behind gets one delta for each choice.
        """
        task = asyncio.create_task(work())
        task.add_done_callback(self._wake)
        try:
            while self._deltas or not task.done():
                if not self._deltas:
                    self.caught_up, self._news = True, task.get_loop().create_future()
                    await self._news
                deltas, self._deltas = self._deltas, []
                for delta in _merged(deltas) if merge and len(deltas) > _MOST_UNMERGED else deltas:
                    yield delta
            task.result()
        finally:
            self.caught_up = False
            if task.cancel():
                await asyncio.wait([task])
            if not task.cancelled():
                task.exception()  # a reader that has left need not hear of it
            del task  # an error's traceback holds this frame, and a cycle would wait for a full collection

    def _wake(self, _: object = None) -> None:
        self.caught_up = False
        if self._news is not None and not self._news.done():
            self._news.set_result(None)


def _merged(deltas: list[Delta]) -> list[Delta]:
    wholes = WholeChoices(dict.fromkeys(delta.index for delta in deltas))
    for delta in deltas:
        wholes.add(delta)
    return wholes.deltas()
