"""Running the work on a long prompt in a thread, so that streams go on meanwhile.

A thread that runs Python keeps the event loop from the GIL, and several do so for several times as long while
finishing no sooner. So the threads take turns.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

_TURN_S = 0.2  # then the next thread starts anyway, so that one slow request delays others no longer
# The loop gives up the GIL several times on a token's way, and by default waits 5 ms for it each time.
sys.setswitchinterval(0.001)


class _Turn:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: int | None = None
        self._ends_s = 0.0

    def run(self, work: Callable[[], T]) -> T:
        with self._changed:
            while self._holder is not None and (left_s := self._ends_s - monotonic()) > 0:
                self._changed.wait(left_s)
            self._holder, self._ends_s = threading.get_ident(), monotonic() + _TURN_S
        try:
            return work()
        finally:
            self.end()

    def end(self) -> None:
        """Call it before long work that releases the GIL. It does nothing if this thread has no turn."""
        if self._holder == threading.get_ident():
            with self._changed:
                if self._holder == threading.get_ident():
                    self._holder = None
                    self._changed.notify()


_TURN = _Turn()
end_turn = _TURN.end


async def off_loop(work: Callable[[], T]) -> T:
    return await asyncio.to_thread(_TURN.run, work)
