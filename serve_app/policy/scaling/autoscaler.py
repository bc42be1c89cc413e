"""The decision: room for the forecast and its headroom, more while a backlog lasts, within the bounds."""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter
from statistics import median_low

from msgspec import Struct, field

from serve_app.core.status import Demand, MissCause
from serve_app.policy.scaling import Bounds, Decision, Observation
from serve_app.policy.scaling.budget import ErrorBudget, allowed_share
from serve_app.policy.scaling.forecast import MEMORY_S, Bursts, Forecast, RecentPeak
from serve_app.policy.scaling.workload import ASSUMED_SERVICE_S, SUSTAINED_S, Throughput, Workload, Worth

ASSUMED_STARTUP_S = 60.0
RATE_USE = 0.8  # of the requests that a replica can start. Near all of them, prompts wait for each other.
DRAIN_WEIGHT = 0.1  # over `miss_share`: how many seconds of the bill a second of nothing but misses is worth

_OTHER_LIMITS = "prefill, adapter slots or cache room"
_Needs = Iterator[tuple[int, str]]  # each a number of replicas, and why


class Learnt(Struct):
    """What outlives a restart. It is stored, so a new field needs a default."""

    budget: ErrorBudget = field(default_factory=ErrorBudget)
    bursts: Bursts = field(default_factory=Bursts)
    arrival_bursts: Bursts = field(default_factory=Bursts)
    throughputs: dict[str, Throughput] = field(default_factory=dict)  # by type of replica
    startups_s: list[float] = field(default_factory=list)  # the last few


class Autoscaler:
    """Sizes one model's fleet. Call `decide` about twice a second, or less often while it is idle."""

    def __init__(self, learnt: Learnt | None = None) -> None:
        self.learnt = learnt = learnt or Learnt()
        self._work, self._held, self._ordered = Workload(learnt.throughputs), RecentPeak(), RecentPeak()
        self._forecasts: tuple[Forecast, Forecast] | None = None  # of the load and arrivals, in traffic
        self._last: Observation | None = None
        self._typical_s = self._startup_s = median_low(learnt.startups_s or [ASSUMED_STARTUP_S])
        self._preemptible_s = self._busy_s = self._queued_s = self._found_s = -math.inf
        self._found = self._wanted = 0
        self._short_s = 0.0  # for how long the fleet has been smaller than wanted, without growing
        self._head_start_s = 0.0  # that the starting replicas have, together, on one ordered now
        self._cause: MissCause | None = None  # of the present queue, if no headroom would have prevented it
        self._pressure = 1.0

    def replica_started(self, startup_s: float) -> None:
        """Report how long a replica took from its order until it was ready."""
        self.learnt.startups_s = [*self.learnt.startups_s[-4:], max(1.0, startup_s)]
        # The first start often includes a download, which a mean would carry for long.
        self._typical_s = median_low(self.learnt.startups_s)

    def inherit(self, replicas: int, now_s: float) -> None:
        """Keep a fleet that an earlier controller chose, while this one measures the load."""
        self._found, self._found_s, self._busy_s = replicas, now_s, now_s

    def decide(self, observation: Observation, bounds: Bounds) -> Decision:
        last, now_s = self._last, observation.now_s
        if last is None and observation.ready:
            fleet = observation.ready + observation.starting
            self.inherit(fleet if fleet > bounds.min_replicas else 0, now_s)
        if last and now_s - last.now_s > 1 and not last.demand.queued + last.demand.running:
            self._learn(last._replace(now_s=now_s - 0.5), bounds)  # it was idle until just now
        self._learn(observation, bounds)
        replicas, why = max(self._needs(observation, bounds), key=itemgetter(0))
        if replicas > bounds.max_replicas:
            why += f" But max_replicas is {bounds.max_replicas}."
        elif bounds.min_replicas and replicas <= bounds.min_replicas:
            why = f"Traffic needs no more than min_replicas, which is {bounds.min_replicas}."
        self._wanted = max(min(replicas, bounds.max_replicas), bounds.min_replicas)
        return Decision(self._wanted, why)

    def _learn(self, seen: Observation, bounds: Bounds) -> None:
        last, self._last, learnt, work = self._last or seen, seen, self.learnt, self._work
        now_s, demand, elapsed_s = seen.now_s, seen.demand, max(seen.now_s - last.now_s, 0)
        startup_s = self._startup_s = self._typical_s if seen.startup_s is None else max(seen.startup_s, 1)
        came = max(seen.ready - last.ready, 0)
        self._short_s = 0 if came or seen.ready >= self._wanted else self._short_s + elapsed_s
        head_start_s = self._head_start_s + seen.starting * elapsed_s - came * startup_s
        self._head_start_s = min(max(head_start_s, 0), seen.starting * startup_s)
        if learnt.budget.first_token_s != bounds.first_token_s:
            learnt.budget = ErrorBudget(bounds.first_token_s)
        learnt.budget.pass_time(elapsed_s)
        if demand.preemptible:
            self._preemptible_s = now_s
        if demand.queued or demand.running or demand.arrived > last.demand.arrived:
            self._busy_s, self._pressure = now_s, learnt.budget.pressure(bounds)
            self._forecasts = self._forecasts or (Forecast(learnt.bursts), Forecast(learnt.arrival_bursts))
        if self._forecasts:
            work.observe(seen, last.demand, elapsed_s, startup_s)
            self._count_misses(seen, last.demand, bounds, self._forecasts[0])
            peak_s = self._memory_s(bounds, self._pressure)
            for forecast, load in zip(self._forecasts, (work.load, work.arrivals), strict=True):
                forecast.observe(now_s, load, elapsed_s, bounds.first_token_s, peak_s)
                if work.measured:
                    forecast.learn_bursts(elapsed_s)

    def _count_misses(self, seen: Observation, before: Demand, bounds: Bounds, forecast: Forecast) -> None:
        demand, budget, missed = seen.demand, self.learnt.budget, max(seen.demand.missed - before.missed, 0)
        # A miss is counted at its first token, so the cause of a queue outlives it.
        if is_new := seen.now_s - self._queued_s > bounds.first_token_s + 1:
            self._cause = None
        if demand.queued or (missed and is_new):
            self._queued_s = seen.now_s
            if self._short_s > 2 * self._startup_s + SUSTAINED_S:
                self._cause = "no_gpu"
            elif seen.ready >= bounds.max_replicas and (is_new or forecast.average > self._room()):
                self._cause = "max_replicas"
            elif not seen.ready or budget.age_s < self._startup_s:
                self._cause = self._cause or "cold_start"
        budget.count("timed", demand.timed - before.timed)
        if missed:
            budget.count("missed", missed)
            budget.count("slow_prompts", slow := min(max(demand.slow - before.slow, 0), missed))
            if self._cause:
                budget.count(self._cause, missed - slow)

    def _needs(self, seen: Observation, bounds: Bounds) -> _Needs:
        """Each reason to keep replicas. The largest wins, and of equal ones the first."""
        idle_s = seen.now_s - self._busy_s
        if seen.now_s - self._preemptible_s <= bounds.idle_s:
            yield 1, "One replica stays for low-priority work, such as a batch."
        rests = idle_s > bounds.idle_s and not bounds.min_replicas
        forgotten_s = self._memory_s(bounds, self._pressure) + self._memory_s(bounds)
        if rests or idle_s > (forgotten_s if bounds.reserve else SUSTAINED_S):
            self._forecasts, self._held, self._found = None, RecentPeak(), 0
        if rests:
            why = f"No request has come for {bounds.idle_s:g} s (idle_s)."
            yield 0, why if seen.ready or seen.starting else "No request is waiting, and min_replicas is 0."
            return
        if self._forecasts:
            yield from self._for_traffic(seen, bounds, *self._forecasts)
        if seen.now_s - self._found_s < (kept_s := 2 * (MEMORY_S + self._startup_s)):
            yield self._found, f"The fleet from before the restart is kept for {kept_s:.0f} s."
        yield 1, f"One replica stays until no request has come for {bounds.idle_s:g} s (idle_s)."

    def _for_traffic(self, seen: Observation, bounds: Bounds, load: Forecast, arrivals: Forecast) -> _Needs:
        demand, work, fleet, budget = seen.demand, self._work, seen.ready + seen.starting, self.learnt.budget
        depth, first, fill = demand.queued + demand.running, work.worths[0], 1.0
        holds = f"Each replica holds {first.fits:.0f}{', limited by KV cache' * first.by_cache}."
        if bounds.target_queue_depth is not None:
            fill = bounds.target_queue_depth / seen.capacity.slots
            holds += f" The aim is {first.fits * fill:.3g} (target_queue_depth)."
        starts = f"Each replica can start {first.most_per_s:.2g} a second, limited by {_OTHER_LIMITS}."
        limit = starts if first.most_per_s * work.service_s < first.fits else holds
        # An operator who accepts a queue gets a replica only for the depth itself.
        fill, most = min(fill, 1), depth / fill if fill > 1 else math.inf
        waiting = (
            "1 request is waiting" if demand.queued == 1 else f"{demand.queued or 'No'} requests are waiting"
        )
        if demand.queued:
            needed = self._replicas_for(min(self._for_backlog(seen, bounds), most) / fill, work.holds)
            # Noise must not cancel a start, only to order it again.
            needed = max(needed, min(int(self._ordered.add(seen.now_s, needed, SUSTAINED_S / 3)), fleet))
            start = f"the queue would outlast a replica's {self._startup_s:.0f} s start"
            yield needed, f"{waiting}, and {start if seen.ready else 'no replica is ready'}. {limit}"
            depth += math.ceil(work.sustained_load * self._startup_s / work.service_s)
        room, why = load.room(budget, bounds, self._pressure)
        yield (needed := self._replicas_for(min(room, most) / fill, lambda each: each.fits)), f"{why} {holds}"
        if any(each.most_per_s < math.inf for each in work.worths):
            # Requests that wait for prefill run long because replicas are few, so only their rate counts.
            per_s = arrivals.room(budget, bounds, self._pressure)[0] / ASSUMED_SERVICE_S
            needed = max(needed, self._replicas_for(per_s / fill / RATE_USE, lambda each: each.most_per_s))
            yield needed, f"With bursts, {per_s:.1f} requests a second are expected. {starts}"
        usable = self._replicas_for(
            min(depth, most) / fill, work.holds if demand.queued else lambda each: each.fits
        )
        why = f"{waiting}, with {demand.running} running. {limit}"
        yield min(max(usable, seen.ready), fleet) if demand.queued else min(usable, seen.ready), why
        held = int(self._held.add(seen.now_s, needed, memory_s := self._memory_s(bounds)))
        yield min(held, fleet), f"Traffic has needed no more than {held} in the last {memory_s:.0f} s."

    def _for_backlog(self, seen: Observation, bounds: Bounds) -> float:
        """Room for the load, and for those that will be late when a replica that is ordered now is ready."""
        demand, work, startup_s = seen.demand, self._work, self._startup_s
        load, depth = work.sustained_load, demand.queued + demand.running
        in_time_s = 0 if bounds.target_queue_depth else bounds.first_token_s
        served_s = self._room() * (startup_s + in_time_s) + work.holds(work.worths[0]) * self._head_start_s
        due = (demand.queued + load * startup_s / work.service_s) * (1 - bounds.miss_share)
        backlog, room = due - served_s / work.service_s, 0.0
        if backlog > 0:
            # Each further replica shortens the wait by less than the last, so the best number is a root.
            weight = DRAIN_WEIGHT / allowed_share(bounds) * max(load, demand.running)
            extra = math.sqrt(weight * backlog * work.service_s / startup_s)
            room = min(load + extra, max(load + backlog, depth))
        # There is no telling yet how long these take, and too few replicas would mean a second cold start.
        return room if work.measured else min(max(room, 0 if seen.ready else work.load), depth)

    def _room(self) -> float:
        return sum([each.type.ready * self._work.holds(each) for each in self._work.worths])

    def _replicas_for(self, amount: float, worth_of: Callable[[Worth], float]) -> int:
        replicas = 0
        for each in self._work.worths:
            needed, most = math.ceil(amount / worth_of(each) - 1e-6), each.type.most
            if most is None or needed <= most or each is self._work.worths[-1]:
                break
            replicas, amount = replicas + most, amount - most * worth_of(each)
        return replicas + needed

    def _memory_s(self, bounds: Bounds, pressure: float = 1) -> float:
        """Misses may come from bursts that are further apart than the memory, so pressure lengthens it."""
        if not bounds.reserve:
            return 2 * SUSTAINED_S + self._startup_s
        return (MEMORY_S + self._startup_s) * max(pressure, 1)
