"""Figures over the last ten seconds, from counters that only rise."""

from collections import deque
from operator import sub
from typing import NamedTuple, TypeVar

from serve_app.core.status import Recent
from serve_app.metrics.recorder import WAIT_BUCKETS_S, Reading, Series

_WINDOW_S = 10.0
_FIRST_TOKEN = "forebay_time_to_first_token_seconds"
_REQUESTS, _GENERATED = "forebay_requests_total", "forebay_generated_tokens_total"
WATCHED = frozenset({_FIRST_TOKEN, _REQUESTS, _GENERATED})
_NO_ERROR = ("ok", "cancelled")

T = TypeVar("T")


def _slide(window: deque[tuple[float, T]], reading: T, now_s: float) -> tuple[float, T]:
    """Add a reading, and return the one at the window's start with its time."""
    window.append((now_s, reading))
    while len(window) > 1 and window[1][0] <= now_s - _WINDOW_S:
        window.popleft()
    return window[0]


class Rate:
    """A counter's rise a second."""

    def __init__(self) -> None:
        self._window: deque[tuple[float, float]] = deque()
        self.per_second = 0.0

    def observe(self, total: float, now_s: float) -> None:
        first_s, first = _slide(self._window, total, now_s)
        self.per_second = round(max(total - first, 0) / max(now_s - first_s, _WINDOW_S), 1)


class _Counts(NamedTuple):
    tokens: float = 0
    first_tokens: Reading = (0,) * (len(WAIT_BUCKETS_S) + 1)
    errors: dict[str, float] = {}


class RecentFigures:
    """One model's tokens a second, first-token times and errors, from the rises of the cluster's counters."""

    def __init__(self, now_s: float) -> None:
        self._counts = _Counts()
        self._window = deque([(now_s, self._counts)])
        self._slowest_s = 0.0  # of the first tokens since the last `observe`
        self._slowest = deque([(now_s, 0.0)])
        self.tokens_per_second, self.figures = 0.0, Recent()

    def add(self, series: Series, rise: Reading, peak: float) -> None:
        """Take the rise of a series whose metric is `WATCHED`, and the largest value in that rise."""
        tokens, first_tokens, errors = self._counts
        if series[0] == _GENERATED:
            tokens += rise[0]
        elif series[0] == _FIRST_TOKEN:
            first_tokens = tuple(map(sum, zip(first_tokens, rise, strict=True)))
            self._slowest_s = max(self._slowest_s, peak)
        elif (code := series[-1]) not in _NO_ERROR:
            errors = errors | {code: errors.get(code, 0) + rise[0]}
        self._counts = _Counts(tokens, first_tokens, errors)

    def observe(self, now_s: float) -> bool:
        """Bring the figures up to date, and return whether anything has happened in the window."""
        last = self._counts
        first_s, first = _slide(self._window, last, now_s)
        _slide(self._slowest, self._slowest_s, now_s)
        self._slowest_s = 0.0
        self.tokens_per_second = round((last.tokens - first.tokens) / max(now_s - first_s, _WINDOW_S), 1)
        errors = ((code, round(count - first.errors.get(code, 0))) for code, count in last.errors.items())
        self.figures = recent = Recent(errors={code: count for code, count in errors if count})
        *counts, total_s = map(sub, last.first_tokens, first.first_tokens)
        if count := sum(counts):
            recent.first_token_mean_s = round(total_s / count, 4)
            slowest_s = max([total_s / count, *(each for at_s, each in self._slowest if at_s > first_s)])
            recent.first_token_p95_s = round(_quantile(counts, 0.95 * count, slowest_s), 4)
        return first is not last


def _quantile(counts: list[float], rank: float, slowest_s: float) -> float:
    """On a line through the bucket that holds the rank, as in Prometheus, but never above the slowest."""
    lower_s = 0.0
    for upper_s, count in zip(WAIT_BUCKETS_S[:-1], counts, strict=False):
        if count >= rank:
            return min(lower_s + (upper_s - lower_s) * rank / count, max(slowest_s, lower_s))
        lower_s, rank = upper_s, rank - count
    return max(slowest_s, lower_s)
