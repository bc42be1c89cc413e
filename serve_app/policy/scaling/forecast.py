"""The room that traffic needs, in requests at once: its average load, its rise, and headroom for bursts."""

import math
from collections import deque

from msgspec import Struct

RECENT_S = 120.0  # over which the load is averaged
LEARNING_S = 1200.0  # over which its spread, and the limits of a replica, are learnt
HEADROOM = 0.52  # in standard deviations, over the cube root of `miss_share`: 1.4 at 5%, and 2.4 at 1%


class RecentPeak(deque[tuple[float, float]]):
    """The maximum over a sliding window, in constant time a sample."""

    def add(self, now_s: float, value: float, window_s: float) -> float:
        while self and self[-1][1] <= value:
            self.pop()
        self.append((now_s, value))
        while self[0][0] < now_s - window_s:
            self.popleft()
        return self[0][1]


class Spread(Struct):
    """The load's variance as the average request sees it, so that silences do not dilute a spike."""

    squares: float = 0.0
    request_s: float = 0.0


class Forecast:
    def __init__(self, spread: Spread) -> None:
        self.average = self._load = self._earlier = self._averaged_s = self._peak = 0.0
        self._spread, self._peaks = spread, RecentPeak()

    def observe(
        self, now_s: float, load: float, elapsed_s: float, in_time_s: float, peak_s: float, stretch: float
    ) -> None:
        if self._peaks:  # a queue clears the briefest peaks in time
            load += (self._load - load) * math.exp(-elapsed_s / in_time_s)
        self._load, self._peak = load, self._peaks.add(now_s, load, peak_s)
        self._averaged_s = min(self._averaged_s + elapsed_s, RECENT_S)
        weight = min(elapsed_s / self._averaged_s, 1) if self._averaged_s else 1
        self.average += (load - self.average) * weight
        self._earlier += (self.average - self._earlier) * (weight if self._averaged_s == RECENT_S else 1)
        spread, kept = self._spread, math.exp(-elapsed_s / (LEARNING_S * stretch))
        spread.squares = spread.squares * kept + load * elapsed_s * (load - self.average) ** 2
        spread.request_s = spread.request_s * kept + load * elapsed_s

    def rise(self, startup_s: float) -> float:
        """On a ramp the average lags the load, and a new replica comes later still. Noise is no ramp."""
        lag = min(self.average - self._earlier, self._load - self.average) - math.sqrt(self.average)
        return max(lag, 0) * (1 + startup_s / RECENT_S)

    def headroom(self, miss_share: float, pressure: float, *, reserve: bool) -> float:
        """With no reserve, arrivals are taken to be random, whatever bursts there were."""
        variance = self._spread.squares / (self._spread.request_s or 1) if reserve else self.average
        wanted = HEADROOM / miss_share ** (1 / 3) * math.sqrt(variance) * pressure
        return min(wanted, self.most_headroom() * max(pressure, 1))

    def most_headroom(self) -> float:
        """Up to the recent peak. A fixed set of clients strays far less than random ones, and needs none."""
        excess = max(self._peak - self.average, 0)
        return excess * min(excess / math.sqrt(self.average + 1), 1)
