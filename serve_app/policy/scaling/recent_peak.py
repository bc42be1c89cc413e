"""The maximum over a sliding window, in constant time a sample."""

from collections import deque


class RecentPeak:
    def __init__(self) -> None:
        self._falling: deque[tuple[float, float]] = deque()

    def add(self, now_s: float, value: float, window_s: float) -> float:
        """Take a sample, and return the largest of the last `window_s`."""
        while self._falling and self._falling[-1][1] <= value:
            self._falling.pop()
        self._falling.append((now_s, value))
        while self._falling[0][0] < now_s - window_s:
            self._falling.popleft()
        return self._falling[0][1]
