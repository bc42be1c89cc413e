"""The decision: what the traffic needs, more while a backlog lasts, and within the operator's bounds."""

import math
from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from statistics import median_low

from serve_app.policy.scaling import Bounds, Decision, Observation
from serve_app.policy.scaling.replay import memory_for
from serve_app.policy.scaling.sizing import RecentPeak, Sizing, capacity_of, fill_of, planned_holds
from serve_app.policy.scaling.workload import Workload

HOLD_S, HOLD_STARTUPS = 30.0, 0.2  # for how long a replica must have been unneeded before it goes
BACKLOG_HOLD_S = 6.0  # or noise in the load would cancel a start and order it again
FOUND_S, FOUND_STARTUPS = 400.0, 2.0  # for how long a new controller keeps the fleet that it finds
QUIET_S = 15.0  # without a reserve, this much silence ends the traffic
ASSUMED_STARTUP_S = 60.0
DRAIN_WEIGHT = 2.5  # the worth of a second in which every request misses, in seconds of the fleet's bill


def slots_for_backlog(
    backlog: float, load: float, depth: int, running: int, service_s: float, startup_s: float
) -> float:
    """For the load, and for `backlog` requests that will be waiting when the new replicas are up.

    Each further replica costs a start-up and shortens the wait by less than the one before, so the best
    number grows with the root of the backlog.
    """
    if backlog <= 0:
        return 0.0
    extra = math.sqrt(DRAIN_WEIGHT * max(load, running) * backlog * service_s / startup_s)
    # Clients that wait for each reply hide their demand: their queue neither grows nor drains.
    standing = min(depth, 2 * running, running + backlog)
    return min(max(load + extra, standing), load + backlog)


class Startups:
    """How long a replica takes to start, and how far along the starting ones are."""

    def __init__(self) -> None:
        self.typical_s = ASSUMED_STARTUP_S
        self._measured_s: deque[float] = deque(maxlen=5)
        self._ordered_s: deque[float] = deque()  # oldest first
        self._ready = 0

    def record(self, startup_s: float) -> None:
        self._measured_s.append(max(1.0, startup_s))
        # The first start often includes a download, which a mean would carry for long.
        self.typical_s = median_low(self._measured_s)

    def observe(self, now_s: float, ready: int, starting: int) -> None:
        for _ in range(min(ready - self._ready, len(self._ordered_s))):
            self._ordered_s.popleft()
        self._ready = ready
        while len(self._ordered_s) > starting:
            self._ordered_s.pop()
        while len(self._ordered_s) < starting:
            self._ordered_s.append(now_s)

    def head_start_s(self, now_s: float) -> float:
        """The replica-seconds that those starting will serve before one ordered now is ready."""
        return sum(min(now_s - ordered_s, self.typical_s) for ordered_s in self._ordered_s)


class Autoscaler:
    """Sizes one model's fleet. Call `decide` about twice a second, and apply its answer as it is."""

    def __init__(self) -> None:
        self._work = Workload()
        self._startups = Startups()
        self._sizing: Sizing | None = None  # None while the model rests
        self._peak_need, self._peak_backlog = RecentPeak(), RecentPeak()
        self._now_s: float | None = None
        self._preemptible_s = self._busy_s = self._found_s = -math.inf
        self._found = 0

    def replica_started(self, startup_s: float) -> None:
        """Report how long a replica took from its order until it was ready."""
        self._startups.record(startup_s)

    def inherit(self, replicas: int, now_s: float) -> None:
        """Keep a fleet that an earlier controller chose, while this one learns the traffic."""
        self._found, self._found_s = replicas, now_s
        self._busy_s = now_s

    def decide(self, observation: Observation, bounds: Bounds) -> Decision:
        self._learn(observation, bounds)
        replicas, why = max(self._needs(observation, bounds), key=attrgetter("replicas"))
        if replicas > bounds.max_replicas:
            return Decision(bounds.max_replicas, f"{why}, but max_replicas is {bounds.max_replicas}.")
        if replicas < bounds.min_replicas:
            return Decision(bounds.min_replicas, f"{why}, and min_replicas is {bounds.min_replicas}.")
        return Decision(replicas, f"{why}.")

    def _learn(self, observation: Observation, bounds: Bounds) -> None:
        now_s, demand, work = observation.now_s, observation.demand, self._work
        elapsed_s = 0.0 if self._now_s is None else max(0.0, now_s - self._now_s)
        work.observe(observation, elapsed_s)
        if self._now_s is None and observation.ready:
            self._busy_s = now_s  # a model that is found running may have been busy a moment ago
            if (fleet := observation.ready + observation.starting) > bounds.min_replicas:
                self.inherit(fleet, now_s)
        self._now_s = now_s
        self._startups.observe(now_s, observation.ready, observation.starting)
        if demand.preemptible:
            self._preemptible_s = now_s
        if demand.queued or demand.running or work.arrived:
            self._busy_s = now_s
            self._sizing = self._sizing or Sizing(now_s)
        if self._sizing:
            self._sizing.observe(observation, bounds, work, elapsed_s, self._startups.typical_s)

    def _needs(self, observation: Observation, bounds: Bounds) -> Iterator[Decision]:
        """Each reason to keep replicas. The largest wins, and of equal ones the first."""
        now_s, demand = observation.now_s, observation.demand
        fleet, idle_s = observation.ready + observation.starting, now_s - self._busy_s
        if now_s - self._preemptible_s <= bounds.idle_s:
            yield Decision(1, "One replica stays for low-priority work, such as a batch")
        if idle_s > bounds.idle_s and not bounds.min_replicas:
            self._sizing, self._found = None, 0
            why = f"No request has come for {bounds.idle_s:g} s (idle_s)"
            yield Decision(0, why if fleet else "No request is waiting")
            return
        if idle_s > QUIET_S and not bounds.reserve:
            self._sizing, self._found = None, 0
            yield Decision(min(fleet, 1), f"No request has come for {QUIET_S:g} s, and reserve is off")
            return

        startup_s = self._startups.typical_s
        if self._sizing and idle_s <= max(bounds.idle_s, memory_for(startup_s)):
            yield from self._for_traffic(observation, bounds, self._sizing)
        if now_s - self._found_s < (kept_s := FOUND_S + FOUND_STARTUPS * startup_s):
            why = f"A new controller found {self._found} replicas, and keeps them for {kept_s:.0f} s"
            yield Decision(self._found, why)
        if demand.queued:
            yield Decision(observation.ready, f"No replica goes while requests wait ({demand.queued})")
        in_cache = demand.kv_tokens / (observation.capacity.kv_tokens or math.inf)
        occupied = min(observation.ready, math.ceil(max(demand.running / self._work.holds, in_cache)))
        yield Decision(occupied, f"What is still running ({demand.running}) fits on {occupied}")
        if bounds.min_replicas:
            yield Decision(1, "Traffic needs no replica beyond the minimum")
        else:
            yield Decision(1, f"One replica stays until no request has come for {bounds.idle_s:g} s (idle_s)")

    def _for_traffic(self, observation: Observation, bounds: Bounds, sizing: Sizing) -> list[Decision]:
        demand, need = observation.demand, sizing.need
        backlog = Decision(0, "")
        if demand.queued:
            backlog = self._for_backlog(observation, bounds, sizing.expected)
        if (fill := fill_of(observation, bounds)) is not None and fill > 1:
            # The operator accepts a queue, so only the depth itself can call for a replica.
            most = math.ceil((demand.queued + demand.running) / (fill * self._work.holds))
            backlog = backlog._replace(replicas=min(backlog.replicas, most))
            need = need._replace(replicas=min(need.replicas, max(most, sizing.reserve)))
        hold_s = HOLD_S + HOLD_STARTUPS * self._startups.typical_s
        peak = int(self._peak_need.add(observation.now_s, need.replicas, hold_s))
        # A start is cancelled at once only when the need has collapsed, as at the end of a burst.
        kept = max(observation.ready, min(observation.ready + observation.starting, 2 * need.replicas))
        held = Decision(min(peak, kept), f"Traffic needed {peak} replicas within the last {hold_s:.0f} s")
        return [need, backlog, held]

    def _for_backlog(self, observation: Observation, bounds: Bounds, load: float) -> Decision:
        demand, work, startup_s = observation.demand, self._work, self._startups.typical_s
        ready, starting, depth = observation.ready, observation.starting, demand.queued + demand.running
        head_start_s = self._startups.head_start_s(observation.now_s)

        def replicas_for(after_s: float, served_s: float) -> int:
            """For what will be waiting `after_s` from now, once replicas have served for `served_s`."""
            backlog = demand.queued + (load * after_s - work.holds * served_s) / work.service_s
            slots = slots_for_backlog(backlog, load, depth, demand.running, work.service_s, startup_s)
            if not work.measured:
                # There is no telling how long these take, and too few would mean a second cold start.
                slots = min(max(slots, work.unhindered, starting and (ready + starting) * work.holds), depth)
            return math.ceil(slots / planned_holds(observation, bounds, work) - 1e-6)

        replicas = replicas_for(startup_s, ready * startup_s + head_start_s)
        # Those on their way stay if the backlog will still be there for them.
        if starting and (kept := replicas_for(left_s := startup_s - head_start_s / starting, ready * left_s)):
            replicas = max(replicas, min(ready + starting, kept + 1))
        lately = int(self._peak_backlog.add(observation.now_s, replicas, BACKLOG_HOLD_S))
        replicas = max(replicas, min(lately, ready + starting))
        outlook = f"will outlast a {startup_s:.0f} s start-up" if work.measured else "may outlast a start-up"
        why = f"The queue holds {demand.queued} and {outlook if ready else 'no replica is ready'}"
        return Decision(replicas, f"{why}; {capacity_of(observation, bounds, work)}")
