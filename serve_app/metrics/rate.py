"""A counter's rise a second, over the last ten seconds."""

from collections import deque

WINDOW_S = 10.0


class Rate:
    def __init__(self) -> None:
        self._points: deque[tuple[float, float]] = deque()

    def observe(self, total: float, now_s: float) -> None:
        self._points.append((now_s, total))
        while len(self._points) > 1 and self._points[1][0] <= now_s - WINDOW_S:
            self._points.popleft()

    @property
    def per_second(self) -> float:
        if not self._points:
            return 0.0
        (first_s, first), (last_s, last) = self._points[0], self._points[-1]
        return max(last - first, 0) / max(last_s - first_s, WINDOW_S)
