"""The replicas that the traffic needs: its forecast, under the plan that did best in the replay."""

import math
from typing import NamedTuple

from serve_app.policy.scaling.budget import MissBudget
from serve_app.policy.scaling.lull import Lull
from serve_app.policy.scaling.queueing import slots_for_load
from serve_app.policy.scaling.recent_peak import RecentPeak
from serve_app.policy.scaling.replay import Plan, Replay, memory_for
from serve_app.policy.scaling.snapshot import Bounds, Observation
from serve_app.policy.scaling.trend import Burstiness, Trend
from serve_app.policy.scaling.workload import Workload

PEAK_S, PEAK_STARTUPS = 60.0, 3.0
REGULAR_SIGMAS = 0.7  # random arrivals would have gone further above their load than this
SLACK_SIGMAS = 0.5  # how far the need must fall before the fleet follows, so that noise moves nothing
LEARNING_S = 60.0
PREFILL_USE = 0.8
BURSTY = 4.0


class Need(NamedTuple):
    replicas: int
    why: str


class Sizing:
    def __init__(self, now_s: float) -> None:
        self.load = self.expected = 0.0  # now, and a start-up from now
        self.reserve = 0
        self.need = Need(1, "Traffic has just begun")
        self._began_s = now_s
        self._trend, self._burstiness, self._replay = Trend(), Burstiness(), Replay()
        self._peak_depth, self._least_slots = RecentPeak(), RecentPeak()
        self._budget, self._lull = MissBudget(), Lull(now_s)
        self._slots = 0.0

    def observe(
        self, observation: Observation, bounds: Bounds, work: Workload, elapsed_s: float, startup_s: float
    ) -> None:
        now_s, demand, trend, replay = observation.now_s, observation.demand, self._trend, self._replay
        memory_s = memory_for(startup_s)
        self._burstiness.observe(work.stayed, elapsed_s, memory_s)
        bursty = self._burstiness.ratio > BURSTY
        self._budget.observe(observation, bounds, work, elapsed_s)
        peak = self._peak_depth.add(
            now_s, demand.queued + demand.running, max(PEAK_S, PEAK_STARTUPS * startup_s)
        )
        # With no replica the running time is a guess, and so would be the misses.
        if observation.ready:
            replay.play(work, elapsed_s, bounds.first_token_s)
        if not trend.observe(demand.running, work, elapsed_s):
            return
        trend.fit(work, startup_s, self._burstiness.ratio, memory_s)
        self.load = trend.load if work.measured else min(trend.load, peak)
        expected = self.expected = max(0.0, self.load + trend.change)
        most = self._most_slots(expected, peak, work)
        slots, miss_share = expected, self._budget.miss_share(bounds)
        if bounds.target_queue_depth is None:
            slots = slots_for_load(expected, work.service_s, bounds.first_token_s, miss_share)
            slots = max(slots, expected / PREFILL_USE) if work.limit == "prefill" else slots
        self._slots = min(max(slots, min(self._slots, slots + SLACK_SIGMAS * math.sqrt(slots))), most)

        ready = -self._least_slots.add(now_s, -self._slots, startup_s)
        # No plan could have served the first traffic, so that wait is held against none.
        if now_s - self._began_s < startup_s + LEARNING_S:
            ready = self._slots
        holds = work.holds * min(fill_of(observation, bounds) or 1, 1)
        replay.settle(now_s, miss_share, startup_s, bursty=bursty)
        replay.resize(ready, holds, bounds.min_replicas)
        # The operator's own target takes the place of all headroom but that for bursts.
        own = bounds.target_queue_depth is not None
        reserves = bounds.reserve and (not own or bursty)
        plan = replay.cheapest(miss_share, margins=not own, reserves=reserves)
        replicas = math.ceil(min(plan.slots(self._slots), most) / holds - 1e-6)
        self.reserve = plan.reserve
        why = self._explain(plan, replicas, expected, bounds)
        self.need = Need(max(replicas, plan.reserve, 1), f"{why}; {capacity_of(observation, bounds, work)}")
        if (kept := self._lull.replicas(now_s, trend, self.need.replicas, memory_s)) > self.need.replicas:
            self.need = Need(kept, f"The load has suddenly fallen to {self.load:.0f}, perhaps only briefly")

    def _most_slots(self, expected: float, peak: float, work: Workload) -> float:
        """Headroom that regular traffic has never used is waste: a fixed set of clients needs none."""
        if work.limit == "prefill" or peak >= self.load + REGULAR_SIGMAS * math.sqrt(self.load):
            return math.inf
        return peak + 3 * max(0.0, expected - self.load)

    def _explain(self, plan: Plan, replicas: int, expected: float, bounds: Bounds) -> str:
        target = f"the target is {bounds.miss_share:.1%} later than {bounds.first_token_s:g} s"
        aim = self._budget.miss_share(bounds)
        if aim > bounds.miss_share + 0.001:
            target += f", or {aim:.1%} for now since fewer have missed"
        if plan.reserve > max(replicas, 1):
            return (
                f"Recent traffic, replayed, misses {plan.miss_share:.1%} with a reserve of {plan.reserve} "
                f"replicas and {plan.smaller_miss_share:.1%} with fewer, and {target}"
            )
        why = f"The load is {self.load:.0f} requests at once"
        if round(expected) != round(self.load):
            why += f" and {expected:.0f} are expected"
        if bounds.target_queue_depth is not None:
            return why
        why += f", which needs capacity for {math.ceil(plan.slots(self._slots))} when {target}"
        if plan.margin:
            why += f" (with less, recent traffic misses {plan.smaller_miss_share:.1%} when replayed)"
        return why


def fill_of(observation: Observation, bounds: Bounds) -> float | None:
    """The operator's target depth, as a share of a replica's slots."""
    target = bounds.target_queue_depth
    return None if target is None else target / observation.capacity.slots


def capacity_of(observation: Observation, bounds: Bounds, work: Workload) -> str:
    if (fill := fill_of(observation, bounds)) is None:
        return f"a replica holds {work.holds:.0f}, limited by {work.limit}"
    return f"the target is {work.holds * fill:.3g} a replica, which is limited by {work.limit}"
