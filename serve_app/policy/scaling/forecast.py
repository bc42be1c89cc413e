"""The room that traffic will need a start-up from now, in requests at once."""

import math
from collections import deque
from itertools import pairwise

from msgspec import Struct

from serve_app.policy.scaling import Bounds
from serve_app.policy.scaling.budget import ErrorBudget, allowed_share

MEMORY_S = 210.0  # plus a start-up: for how long a peak counts, and then for how long its replicas stay
RECENT_S = 60.0  # over which the load, and the length and size of requests, are averaged
LEARNING_S = 1200.0  # over which the size of bursts and the limits of a replica are learnt
HEADROOM = 0.5  # in typical bursts, over the root of `miss_share`: 2.2 of them at 5%, and 5 at 1%
BEYOND_PEAK = 1.2  # the most headroom, in times that the recent peak exceeded the average
RISES = 3  # in a row make a ramp, which is expected to go on for as long again


def _random_burst(load: float) -> float:
    """By how much random arrivals exceed their load, on average."""
    return math.sqrt(load / math.tau)


class RecentPeak:
    """The maximum over a sliding window, in constant time a sample."""

    def __init__(self) -> None:
        self._falling: deque[tuple[float, float]] = deque()

    def add(self, now_s: float, value: float, window_s: float) -> float:
        falling = self._falling
        while falling and falling[-1][1] <= value:
            falling.pop()
        falling.append((now_s, value))
        while falling[0][0] < now_s - window_s:
            falling.popleft()
        return falling[0][1]


class Bursts(Struct):
    """By how much the load exceeds its forecast, as the average request sees it."""

    excess: float = 0.0
    request_s: float = 0.0

    def observe(self, load: float, expected: float, elapsed_s: float) -> None:
        kept = math.exp(-elapsed_s / LEARNING_S)
        self.excess = self.excess * kept + load * elapsed_s * max(load - expected, 0)
        self.request_s = self.request_s * kept + load * elapsed_s

    def typical(self, average: float) -> float:
        """Arrivals are taken to be random until there has been enough traffic to tell."""
        assumed_s = (average + 1) * RECENT_S
        return (self.excess + assumed_s * _random_burst(average)) / (self.request_s + assumed_s)


class Forecast:
    def __init__(self, bursts: Bursts) -> None:
        self.average = self.rise = self.most_headroom = 0.0
        self._bursts, self._peaks = bursts, RecentPeak()
        self._load = self._peak = self._averaged_s = self._span_s = self._span_load_s = 0.0
        self._spans = deque[float](maxlen=RISES + 1)  # the mean load of each

    def observe(self, now_s: float, load: float, elapsed_s: float, in_time_s: float, peak_s: float) -> None:
        # A queue clears the briefest peaks in time.
        self._load -= (load - self._load) * math.expm1(-elapsed_s / in_time_s)
        self._averaged_s = min(self._averaged_s + elapsed_s, RECENT_S)
        if elapsed_s:
            self.average += (self._load - self.average) * min(elapsed_s / self._averaged_s, 1)
        self._span_load_s += load * elapsed_s
        self._span_s += elapsed_s
        if self._span_s >= RECENT_S:
            self._spans.append(self._span_load_s / self._span_s)
            self._span_load_s = self._span_s = 0.0
            rises = [later - earlier for earlier, later in pairwise(self._spans)]
            is_ramp = len(rises) == RISES and min(rises) > 1.5 * _random_burst(self.average)
            self.rise = sum(rises) if is_ramp else 0.0
        self._peak = self._peaks.add(now_s, self._load, peak_s)
        # A fixed set of clients strays far less than random arrivals do, and needs no headroom.
        strayed = max(self._peak - self.average, 0)
        self.most_headroom = strayed * min(strayed / math.sqrt(self.average + 1), BEYOND_PEAK)

    def learn_bursts(self, elapsed_s: float) -> None:
        self._bursts.observe(self._load, self.average + self.rise, elapsed_s)

    def room(self, budget: ErrorBudget, bounds: Bounds, pressure: float) -> tuple[float, str]:
        """The room to keep, and why."""
        room, why = self.average + self.rise, f"On average {self.average:.1f} requests are running"
        why += f", and {room:.0f} are expected soon." if self.rise else "."
        if bounds.target_queue_depth is not None:
            return room, why
        typical = (self._bursts if bounds.reserve else Bursts()).typical(self.average)
        most = self.most_headroom * max(pressure - 1, 1)
        for_bursts = min(HEADROOM / math.sqrt(allowed_share(bounds)) * typical, most)
        for_budget = int((pressure - 1) * math.sqrt(self._peak))  # below 0 while the budget is saved
        if for_bursts := max(for_bursts + min(for_budget, 0), 0):
            why += f" Room for {math.ceil(for_bursts)} more is kept for bursts."
        if for_budget > 0:
            why += f" Room for another {for_budget} is added, because {budget.miss_share:.1%}"
            why += f" of first tokens were late and the target is {bounds.miss_share:.1%}."
        return room + for_bursts + max(for_budget, 0), why
