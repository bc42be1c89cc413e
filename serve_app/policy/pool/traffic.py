"""What the pool knows of one model's requests: who waits, how soon more will come, and what was cut short."""

import math
from collections import deque

from serve_app.core.status import Demand

_BURST_S, _USUAL_S = 30.0, 1800.0  # the spans of the two rates
_LEAST_RATE = 1 / 7200  # any model in the config may be asked for
_MOST_AT_ONCE = 4  # many requests in one moment say little more about the next moment than a few do


class Traffic:
    """Call `observe` whenever the model's demand has changed. An idle model costs nothing."""

    def __init__(self) -> None:
        self.demand = Demand()
        self.seen_s = -math.inf
        self._burst = self._usual = 0.0  # requests a second, as of `seen_s`
        self._stalled_since_s = self._preemptible_since_s = math.inf
        self._ran_s = 0.0  # a clock that goes only while a request runs
        self._interrupted_s: deque[float] = deque(maxlen=16)  # on that clock

    def observe(self, now_s: float, demand: Demand) -> None:
        before, elapsed_s = self.demand, now_s - self.seen_s
        arrived = min(max(demand.arrived - before.arrived, 0), _MOST_AT_ONCE)
        self._burst = self._burst * math.exp(-elapsed_s / _BURST_S) + arrived / _BURST_S
        self._usual = self._usual * math.exp(-elapsed_s / _USUAL_S) + arrived / _USUAL_S
        if before.running:
            self._ran_s += elapsed_s
            if demand.paused and not demand.running:
                self._interrupted_s.append(self._ran_s)
        if demand.running or not demand.queued:
            self._stalled_since_s = math.inf
        elif self._stalled_since_s == math.inf or demand.finished > before.finished:
            self._stalled_since_s = now_s
        since_s = min(self._preemptible_since_s, now_s)
        self._preemptible_since_s = since_s if demand.preemptible else math.inf
        self.demand, self.seen_s = demand, now_s

    @property
    def waits(self) -> bool:
        """Whether it has work that is queued, or may be."""
        return bool(self.demand.queued or self.demand.preemptible)

    def rate(self, now_s: float) -> float:
        """The requests a second to expect next."""
        return (self._burst * math.exp((self.seen_s - now_s) / _BURST_S) + self.usual_rate(now_s)) / 2

    def usual_rate(self, now_s: float) -> float:
        return self._usual * math.exp((self.seen_s - now_s) / _USUAL_S) + _LEAST_RATE

    def oldest_wait_s(self, now_s: float) -> float:
        """Of the requests that have had no token yet."""
        waiting = self.demand.queued > self.demand.paused
        return self.demand.oldest_wait_s + now_s - self.seen_s if waiting else 0.0

    def stalled_s(self, now_s: float, asleep_since_s: float) -> float:
        """For how long the model has had work, and none of it has run."""
        return max(now_s - min(self._stalled_since_s, max(self._preemptible_since_s, asleep_since_s)), 0.0)

    def interruptions(self, now_s: float, turn_s: float) -> float:
        """How often its replies were paused lately. Each `turn_s` that they have run makes up for one."""
        ran_s = self._ran_s + (now_s - self.seen_s if self.demand.running else 0)
        marks = enumerate(reversed(self._interrupted_s), 1)
        return max((count - (ran_s - mark_s) / turn_s for count, mark_s in marks), default=0.0)
