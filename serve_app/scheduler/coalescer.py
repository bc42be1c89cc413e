"""A limit on how often a gateway wakes its streams. A frame costs ten times what a token in it does."""

import asyncio
from collections.abc import Callable
from contextvars import Context

_BURST_S = 0.05
_FRAMES_OF_A_REQUEST = 40  # what taking one in costs
_LONGEST_YIELD_S = 0.1


class Coalescer:
    """Below the limit nothing waits. Above it, a stream's tokens gather and share a frame."""

    def __init__(self, per_second: Callable[[], int | None]) -> None:
        self._per_second = per_second
        self._due: list[Callable[[], None]] = []
        self._free_at_s = 0.0

    def count_request(self) -> None:
        """In a burst of requests the streams make way, so that first tokens come sooner."""
        if limit := self._per_second():
            now_s = asyncio.get_running_loop().time()
            free_at_s = max(self._free_at_s, now_s - _BURST_S) + _FRAMES_OF_A_REQUEST / limit
            self._free_at_s = max(self._free_at_s, min(free_at_s, now_s + _LONGEST_YIELD_S))

    def wake_in_turn(self, wake: Callable[[], None]) -> None:
        if not self._due:
            loop = asyncio.get_running_loop()
            loop.call_later(max(self._free_at_s - loop.time(), 0), self._wake_all, loop, context=Context())
        self._due.append(wake)

    def _wake_all(self, loop: asyncio.AbstractEventLoop) -> None:
        due, self._due = self._due, []
        if limit := self._per_second():
            self._free_at_s = max(self._free_at_s, loop.time() - _BURST_S) + len(due) / limit
        for wake in due:
            wake()
