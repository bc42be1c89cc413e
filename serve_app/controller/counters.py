"""The cluster's counters as the controller keeps them, and each model's last ten seconds."""

from collections.abc import Callable, Mapping
from operator import sub

from cachetools import FIFOCache

from serve_app.metrics.recent import WATCHED, RecentFigures
from serve_app.metrics.recorder import Reading, Series
from serve_app.metrics.totals import Parts, Totals, merged, without
from serve_app.protocol.heartbeats import POST_EVERY_S, SERIES_AT_ONCE

GONE_S = 600  # a process that has not posted for this long is forgotten, except for what it has counted


class Counters:
    def __init__(self, tell: Callable[[Series], None]) -> None:
        """`tell` is called with each series that changes."""
        self.totals: Totals = {}
        self.recent: dict[str, RecentFigures] = {}  # only of the models that have had traffic lately
        self.departed: FIFOCache[str, None] = FIFOCache(10_000)  # origins
        self._tell = tell
        self._ages_s: dict[str, float] = {}  # by origin
        self._alive: set[str] = set()  # the origins that have posted here, and were not only inherited
        self._departing: tuple[str, list[Series]] = ("", [])  # an origin, and the series left to look at
        self._now_s = 0.0

    def count(
        self, origin: str, readings: Mapping[Series, Reading | None], peaks: Mapping[Series, float]
    ) -> None:
        """Take a process's own running totals."""
        if origin in self.departed:
            return
        self._ages_s[origin] = 0
        self._alive.add(origin)
        for series, reading in readings.items():
            parts = self.totals.get(series, {})
            if reading is None:
                self.totals.pop(series, None)
            elif reading > (before := parts.get(origin, ())):
                self.totals[series] = parts | {origin: reading}
                if series[0] in WATCHED and any(reading):
                    self._rose(series, tuple(map(sub, reading, before)) or reading, peaks.get(series, 0))
            else:
                continue
            self._tell(series)

    def inherit(self, heard: Mapping[Series, Parts | None]) -> None:
        """Take a gateway's copy of an earlier controller's totals."""
        for series, parts in heard.items():
            if parts and parts != (known := self.totals.get(series)):
                self.totals[series] = merged(known, parts, self._alive) if known else parts
                self._tell(series)
                for origin in filter(None, parts):
                    self._ages_s.setdefault(origin, 0)

    def tick(self, now_s: float) -> list[str]:
        """Returns the models whose recent figures may have changed."""
        self._now_s, models = now_s, list(self.recent)
        self.recent = {model: each for model, each in self.recent.items() if each.observe(now_s)}
        for origin in list(self._ages_s):
            self._ages_s[origin] += POST_EVERY_S
            if self._ages_s[origin] > GONE_S and not self._departing[1]:
                del self._ages_s[origin]
                self._alive.discard(origin)
                self.departed[origin], self._departing = None, (origin, list(self.totals))
        origin, left = self._departing
        for series in left[-SERIES_AT_ONCE:]:
            if origin in (parts := self.totals.get(series, {})):
                self.totals[series] = without(parts, origin)
                self._tell(series)
        del left[-SERIES_AT_ONCE:]
        return models

    def _rose(self, series: Series, rise: Reading, peak: float) -> None:
        if (model := series[1]) not in self.recent:
            self.recent[model] = RecentFigures(self._now_s)
        self.recent[model].add(series, rise, peak)
