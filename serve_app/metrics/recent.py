"""Figures over the last ten seconds, from counters that only rise."""

import math
from collections import deque
from typing import TypeVar

from serve_app.core.status import Recent
from serve_app.metrics.samples import Samples

_WINDOW_S = 10.0
_FIRST_TOKEN = "forebay_time_to_first_token_seconds"
_REQUESTS, _GENERATED = "forebay_requests", "forebay_generated_tokens"
_NO_ERROR = ("ok", "cancelled")

Reading = TypeVar("Reading")


def _slide(window: deque[tuple[float, Reading]], reading: Reading, now_s: float) -> tuple[float, Reading]:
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


class RecentFigures:
    """One model's tokens a second, first-token times and errors, from the cluster's counters."""

    def __init__(self) -> None:
        self._window: deque[tuple[float, Samples]] = deque()
        self.tokens, self.figures = Rate(), Recent()

    def observe(self, samples: Samples, model: str, now_s: float) -> None:
        self.tokens.observe(samples.get((_GENERATED, f"{_GENERATED}_total", (("model", model),)), 0), now_s)
        latest = {
            series: value
            for series, value in samples.items()
            if series[0] in (_FIRST_TOKEN, _REQUESTS) and ("model", model) in series[2]
        }
        _, earliest = _slide(self._window, latest, now_s)
        total_s = 0.0
        buckets: dict[float, float] = {}
        self.figures = recent = Recent()
        for series, value in latest.items():
            rise, (family, name, labels) = value - earliest.get(series, 0), series
            if name == f"{_FIRST_TOKEN}_bucket":
                buckets[float(dict(labels)["le"])] = rise
            elif name == f"{_FIRST_TOKEN}_sum":
                total_s = rise
            elif family == _REQUESTS and rise > 0 and (code := dict(labels)["outcome"]) not in _NO_ERROR:
                recent.errors[code] = recent.errors.get(code, 0) + round(rise)
        if (count := buckets.get(math.inf, 0)) > 0:
            recent.first_token_mean_s = round(total_s / count, 4)
            recent.first_token_p95_s = round(min(_quantile(buckets, 0.95 * count), total_s), 4)


def _quantile(buckets: dict[float, float], rank: float) -> float:
    """As Prometheus estimates it: on a line through the bucket that holds the rank."""
    lower_s = below = 0.0
    for upper_s, count in sorted(buckets.items())[:-1]:
        if count >= rank:
            return lower_s + (upper_s - lower_s) * (rank - below) / (count - below)
        lower_s, below = upper_s, count
    return lower_s
