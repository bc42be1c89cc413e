"""The replicas that the traffic needs: its forecast, with the margin and reserve that the replay chose."""

import math
from collections import deque

import numpy as np

from serve_app.policy.scaling import Bounds, Decision, Observation
from serve_app.policy.scaling.replay import (
    MARGINS,
    RESERVES,
    Margin,
    Replay,
    Reserve,
    memory_for,
    with_margins,
)
from serve_app.policy.scaling.trend import Burstiness, Trend
from serve_app.policy.scaling.workload import Workload

PEAK_S, PEAK_STARTUPS = 60.0, 3.0
REGULAR_SIGMAS = 0.7  # random arrivals would have gone further above their load than this
SLACK_SIGMAS = 0.4  # how far the need must fall before the fleet follows, so that noise moves nothing
PREFILL_USE = 0.8
BURSTY = 4.0
IDLE_PERIOD_S = 45.0
BREAK_S = 90.0  # if no longer line fits the load, it has just changed
FORECAST_ERROR = 0.005  # in a large fleet it outweighs chance


def slots_for_load(load: float, service_s: float, wait_s: float, miss_share: float) -> float:
    """The fewest requests at once with which only `miss_share` of random arrivals wait longer than `wait_s`.

    This is Erlang's delay formula, in the form of Halfin and Whitt.
    """
    root, low, high = math.sqrt(load), 0.0, 5.0
    for _ in range(8):
        sigmas = (low + high) / 2
        odds = sigmas * math.sqrt(math.pi / 2) * math.erfc(-sigmas / math.sqrt(2)) * math.exp(sigmas**2 / 2)
        missed = math.exp(-sigmas * root * wait_s / service_s) / (1 + odds)
        low, high = (sigmas, high) if missed > miss_share else (low, sigmas)
    return load * (1 + FORECAST_ERROR) + high * root


class RecentPeak:
    """The maximum over a sliding window, in constant time a sample."""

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


class IdlePeriod:
    """Keeps the fleet through a sudden fall of steady traffic, which may be only a short idle period."""

    def __init__(self, now_s: float) -> None:
        self._replicas = 0
        self._began_s, self._broke_s = -math.inf, now_s

    def replicas(self, now_s: float, trend: Trend, needed: int, memory_s: float) -> int:
        """How many to keep. Traffic that changes every few minutes has bursts, which the replay sizes."""
        if trend.span_s <= BREAK_S:
            if now_s - self._broke_s > memory_s:
                self._began_s = now_s
            self._broke_s = now_s
        if now_s - self._began_s >= IDLE_PERIOD_S:
            self._replicas = needed
        return self._replicas


class Sizing:
    def __init__(self, now_s: float) -> None:
        self.load = self.expected = 0.0  # now, and a start-up from now
        self.reserve = 0
        self.need = Decision(1, "Traffic has just begun")
        self._began_s = self._chosen_s = now_s
        self._trend, self._burstiness, self._idle_period = Trend(), Burstiness(), IdlePeriod(now_s)
        self._replay, self._margin, self._reserve = Replay(len(MARGINS) + len(RESERVES)), Margin(), Reserve()
        self._peak_depth, self._least_slots, self._least_reserve = RecentPeak(), RecentPeak(), RecentPeak()
        self._slots = 0.0  # that the forecast needs

    def observe(
        self, observation: Observation, bounds: Bounds, work: Workload, elapsed_s: float, startup_s: float
    ) -> None:
        now_s, demand, memory_s = observation.now_s, observation.demand, memory_for(startup_s)
        self._burstiness.observe(work.stayed, elapsed_s, memory_s)
        peak = self._peak_depth.add(
            now_s, demand.queued + demand.running, max(PEAK_S, PEAK_STARTUPS * startup_s)
        )
        # With no replica the running time is a guess, and so would be the misses.
        if observation.ready:
            self._replay.play(work, elapsed_s, bounds.first_token_s)
        if not self._trend.observe(demand.running, work, elapsed_s):
            return
        most = self._forecast(bounds, work, peak, startup_s)
        holds = planned_holds(observation, bounds, work)
        self._choose(bounds, now_s, startup_s)
        self._imagine(bounds, holds, now_s, startup_s)
        margin = self._margin.chosen if bounds.target_queue_depth is None else 0
        slots = min(with_margins(self._slots).item(margin), most)
        replicas = max(math.ceil(slots / holds - 1e-6), 1)
        why = self._why_reserve(bounds) if self.reserve > replicas else self._why_forecast(bounds, slots)
        self.need = Decision(max(replicas, self.reserve), f"{why}; {capacity_of(observation, bounds, work)}")
        kept = self._idle_period.replicas(now_s, self._trend, self.need.replicas, memory_s)
        if kept > self.need.replicas:
            why = f"The load has suddenly fallen to {self.load:.0f}, perhaps only briefly"
            self.need = Decision(kept, why)

    def _forecast(self, bounds: Bounds, work: Workload, peak: float, startup_s: float) -> float:
        """Find the slots that the expected load needs. Return the most that it can use."""
        trend = self._trend
        trend.fit(work, startup_s, self._burstiness.ratio)
        self.load = trend.load if work.measured else min(trend.load, peak)
        slots = expected = self.expected = max(0.0, self.load + trend.change)
        if bounds.target_queue_depth is None:
            slots = slots_for_load(expected, work.service_s, bounds.first_token_s, bounds.miss_share)
            slots = max(slots, expected / PREFILL_USE) if work.limit == "prefill" else slots
        most = self._most_slots(expected, peak, work)
        self._slots = min(max(slots, min(self._slots, slots + SLACK_SIGMAS * math.sqrt(slots))), most)
        return most

    def _choose(self, bounds: Bounds, now_s: float, startup_s: float) -> None:
        elapsed_s, self._chosen_s = max(0.0, now_s - self._chosen_s), now_s
        requests, misses = self._replay.take_counts()
        self._margin.choose(requests, misses[: len(MARGINS)], bounds.miss_share, elapsed_s)
        self._reserve.choose(requests, misses[len(MARGINS) :], bounds.miss_share, now_s, elapsed_s, startup_s)
        # The operator's own target takes the place of all headroom but that for bursts.
        wanted = bounds.target_queue_depth is None or self._burstiness.ratio > BURSTY
        self.reserve = self._reserve.replicas if bounds.reserve and wanted else 0

    def _imagine(self, bounds: Bounds, holds: float, now_s: float, startup_s: float) -> None:
        """Size the replay's fleets. Each has only what was asked for long enough ago to be ready now."""
        slots = -self._least_slots.add(now_s, -self._slots, startup_s)
        reserve = -self._least_reserve.add(now_s, -self.reserve, startup_s)
        # No fleet could have served the first traffic, so that wait is held against none.
        if now_s - self._began_s < startup_s:
            slots = self._slots
        following = np.maximum(np.ceil(with_margins(slots) / holds - 1e-6), bounds.min_replicas)
        fleets = np.maximum(following, max(reserve, 1)), np.maximum(RESERVES, following[0])
        self._replay.slots = np.concatenate(fleets) * holds

    def _most_slots(self, expected: float, peak: float, work: Workload) -> float:
        """Headroom that regular traffic has never used is waste: a fixed set of clients needs none."""
        if work.limit == "prefill" or peak >= self.load + REGULAR_SIGMAS * math.sqrt(self.load):
            return math.inf
        return peak + 3 * max(0.0, expected - self.load)

    def _why_reserve(self, bounds: Bounds) -> str:
        with_it, with_fewer = self._reserve.miss_shares
        return (
            f"Recent traffic, replayed, misses {with_it:.1%} with a reserve of {self.reserve} replicas "
            f"and {with_fewer:.1%} with fewer, and {_target_of(bounds)}"
        )

    def _why_forecast(self, bounds: Bounds, slots: float) -> str:
        why = f"The load is {self.load:.0f} requests at once"
        if round(self.expected) != round(self.load):
            why += f" and {self.expected:.0f} are expected"
        if bounds.target_queue_depth is not None:
            return why
        why += f", which needs capacity for {math.ceil(slots)} when {_target_of(bounds)}"
        if slots > self._slots:
            why += f" (with a margin of {math.ceil(slots - self._slots)} that the last hours needed)"
        return why


def _target_of(bounds: Bounds) -> str:
    return f"the target is {bounds.miss_share:.1%} later than {bounds.first_token_s:g} s"


def fill_of(observation: Observation, bounds: Bounds) -> float | None:
    """The operator's target depth, as a share of a replica's slots."""
    target = bounds.target_queue_depth
    return None if target is None else target / observation.capacity.slots


def planned_holds(observation: Observation, bounds: Bounds, work: Workload) -> float:
    """The requests to plan for on one replica: what it holds, or less if the operator's target is lower."""
    return work.holds * min(fill_of(observation, bounds) or 1, 1)


def capacity_of(observation: Observation, bounds: Bounds, work: Workload) -> str:
    if (fill := fill_of(observation, bounds)) is None:
        return f"a replica holds {work.holds:.0f}, limited by {work.limit}"
    return f"the target is {work.holds * fill:.3g} a replica, which is limited by {work.limit}"
