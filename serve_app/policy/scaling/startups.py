"""How long a replica takes to start, and how far along the starting ones are."""

from collections import deque
from statistics import median_low

ASSUMED_STARTUP_S = 60.0


class Startups:
    def __init__(self) -> None:
        self.typical_s = ASSUMED_STARTUP_S
        self._measured_s: deque[float] = deque(maxlen=5)
        self._ordered_s: deque[float] = deque()  # oldest first
        self._ready = 0

    def record(self, startup_s: float) -> None:
        self._measured_s.append(max(1.0, startup_s))
        # The first start often includes a download, which a mean would carry for long.
        self.typical_s = median_low(self._measured_s)

    def observe(self, now_s: float, ready: int, starting: int) -> None:
        for _ in range(min(ready - self._ready, len(self._ordered_s))):
            self._ordered_s.popleft()
        self._ready = ready
        while len(self._ordered_s) > starting:
            self._ordered_s.pop()
        while len(self._ordered_s) < starting:
            self._ordered_s.append(now_s)

    def head_start_s(self, now_s: float) -> float:
        """The replica-seconds that those starting will serve before one ordered now is ready."""
        return sum(min(now_s - ordered_s, self.typical_s) for ordered_s in self._ordered_s)
