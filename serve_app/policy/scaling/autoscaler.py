"""The decision: room for the forecast and its headroom, more while a backlog lasts, within the bounds."""

import math
from collections.abc import Iterator
from operator import itemgetter
from statistics import median_low

from msgspec import Struct, field

from serve_app.core.status import Demand, MissCause
from serve_app.policy.scaling import Bounds, Decision, Observation
from serve_app.policy.scaling.budget import GAIN, ErrorBudget, allowed_share
from serve_app.policy.scaling.forecast import RECENT_S, Forecast, RecentPeak, Spread
from serve_app.policy.scaling.workload import ASSUMED_SERVICE_S, SUSTAINED_S, Throughput, Workload

ASSUMED_STARTUP_S = 60.0
MEMORY_S = 420.0  # plus a start-up: for how long a peak counts
STRETCH = 3.0  # the power of the budget's pressure by which bursts are remembered for longer
HASTE = 0.05  # over `miss_share`: how much room is ordered to clear a backlog sooner, while the target is met

_Needs = Iterator[tuple[int, str]]  # each a number of replicas, and why


class Learnt(Struct):
    """What outlives a restart. It is stored, so a new field needs a default."""

    budget: ErrorBudget = field(default_factory=ErrorBudget)
    spread: Spread = field(default_factory=Spread)
    throughputs: dict[str, Throughput] = field(default_factory=dict)  # by type of replica
    startups_s: list[float] = field(default_factory=list)  # the last few


class Autoscaler:
    """Sizes one model's fleet. Call `decide` about twice a second, or less often while it is idle."""

    def __init__(self, learnt: Learnt | None = None) -> None:
        self.learnt = learnt = learnt or Learnt()
        self._work, self._held = Workload(learnt.throughputs), RecentPeak()
        self._forecast: Forecast | None = None  # while there is traffic
        self._last: Observation | None = None
        self._preemptible_s = self._busy_s = self._queued_s = self._found_s = self._guessed_s = -math.inf
        self._found, self._wanted, self._pressure, self._startup_s = 0, 0, 1.0, ASSUMED_STARTUP_S
        self._short_s = 0.0  # for how long the fleet has been smaller than wanted, without growing
        self._head_start_s = 0.0  # that the starting replicas have, together, on one ordered now
        self._cause: MissCause | None = None  # of the present queue, if no headroom would have prevented it

    def replica_started(self, startup_s: float) -> None:
        """Report how long a replica took from its order until it was ready."""
        self.learnt.startups_s = [*self.learnt.startups_s[-4:], startup_s]

    def inherit(self, replicas: int, now_s: float) -> None:
        """Keep a fleet that an earlier controller chose, while this one measures the load."""
        self._found, self._found_s, self._busy_s = replicas, now_s, now_s

    def decide(self, observation: Observation, bounds: Bounds) -> Decision:
        last, now_s, fleet = self._last, observation.now_s, observation.ready + observation.starting
        if last is None and observation.ready:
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
        # The first start often includes a download, which a mean would carry for long.
        typical_s = median_low(learnt.startups_s or [ASSUMED_STARTUP_S])
        startup_s = self._startup_s = max(typical_s if seen.startup_s is None else seen.startup_s, 1)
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
            self._forecast = self._forecast or Forecast(learnt.spread)
        if self._forecast:
            work.observe(seen, last.demand, elapsed_s, startup_s)
            self._count_misses(seen, last.demand, bounds, self._forecast)
            if self._was_misled(seen):
                self._forecast, self._held, self._guessed_s = Forecast(learnt.spread), RecentPeak(), -math.inf
            # Most misses come from the first burst after a calm, when the last one has been forgotten.
            stretch = math.pow(max(self._pressure, 1), STRETCH)
            peak_s = self._memory_s(bounds, stretch)
            self._forecast.observe(now_s, work.load, elapsed_s, _patience_s(bounds), peak_s, stretch)

    def _was_misled(self, seen: Observation) -> bool:
        """With no replica, the load rests on a guess at the requests' length. Embeddings are far shorter."""
        if not seen.ready:
            self._guessed_s = seen.now_s
        is_settled = seen.now_s - self._guessed_s < RECENT_S and seen.now_s - self._queued_s > SUSTAINED_S
        return is_settled and self._work.service_s < min(ASSUMED_SERVICE_S, self._startup_s) / 10

    def _count_misses(self, seen: Observation, before: Demand, bounds: Bounds, forecast: Forecast) -> None:
        demand, budget, missed = seen.demand, self.learnt.budget, max(seen.demand.missed - before.missed, 0)
        # A miss is counted at its first token, so the cause of a queue outlives it.
        if is_new := seen.now_s - self._queued_s > bounds.first_token_s + 1:
            self._cause = None
        if demand.queued or (missed and is_new):
            self._queued_s = seen.now_s
            # A first start may have to download the model.
            if self._short_s > (2 if self.learnt.startups_s else 10) * self._startup_s + 3 * SUSTAINED_S:
                self._cause = "no_gpu"
            elif seen.ready >= bounds.max_replicas and (is_new or forecast.average > self._work.room):
                self._cause = "max_replicas"
            elif not seen.ready or budget.age_s < self._startup_s:
                self._cause = self._cause or "cold_start"
        budget.count("timed", demand.timed - before.timed)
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
        if rests or idle_s > self._memory_s(bounds, self._pressure):  # a silence is not sat out for hours
            self._forecast, self._held, self._found = None, RecentPeak(), 0
        if rests:
            why = f"No request has come for {bounds.idle_s:g} s (idle_s)."
            yield 0, why if seen.ready or seen.starting else "No request is waiting, and min_replicas is 0."
            return
        if self._forecast:
            yield from self._for_traffic(seen, bounds, self._forecast)
        if seen.now_s - self._found_s < (kept_s := MEMORY_S + 2 * self._startup_s):
            yield self._found, f"The fleet from before the restart is kept for {kept_s:.0f} s."
        yield 1, f"One replica stays until no request has come for {bounds.idle_s:g} s (idle_s)."

    def _for_traffic(self, seen: Observation, bounds: Bounds, forecast: Forecast) -> _Needs:
        demand, work, fleet = seen.demand, self._work, seen.ready + seen.starting
        depth, fill, limit = demand.queued + demand.running, 1.0, f"Each replica {work.limit}."
        if bounds.target_queue_depth is not None:
            fill = bounds.target_queue_depth / seen.capacity.slots
            limit += f" The aim is {fill:.0%} of that (target_queue_depth)."
        # Only requests that have come get room, if a queue is accepted or their length is still unknown.
        most = depth / max(fill, 1) if fill > 1 or not work.measured else math.inf

        def replicas_for(room: float) -> int:
            return work.replicas_for(min(room, most) / min(fill, 1))

        if demand.queued:
            why = f"would outlast a {self._startup_s:.0f} s start-up" if seen.ready else "has no replica"
            yield (
                replicas_for(self._for_backlog(seen, bounds)),
                f"The queue of {demand.queued} {why}. {limit}",
            )
            depth += math.ceil(work.sustained_load * self._startup_s / work.service_s)
        room, why = self._for_forecast(forecast, bounds)
        yield (needed := replicas_for(room)), f"{why} {limit}"
        usable = min(max(replicas_for(depth), seen.ready), fleet) if demand.queued else replicas_for(depth)
        why = f"There are {demand.queued} waiting, with {demand.running} running. {limit}"
        yield usable if demand.queued else min(usable, seen.ready), why
        kept_s = (RECENT_S if bounds.reserve else 3 * SUSTAINED_S) + self._startup_s
        held = int(self._held.add(seen.now_s, needed, kept_s))
        yield min(held, fleet), f"Traffic has needed no more than {held} in the last {kept_s:.0f} s."

    def _for_forecast(self, forecast: Forecast, bounds: Bounds) -> tuple[float, str]:
        rise, late = forecast.rise(self._startup_s), self.learnt.budget.miss_share
        # In the unit of a replica's limit, which follows, so that a reader can divide one by the other.
        per, unit = (self._work.service_s, " a second") if self._work.is_limited else (1, "")
        room, why = forecast.average + rise, f"The load averages {forecast.average / per:.1f} requests{unit}"
        why += f", and {room / per:.1f} are expected soon." if rise else "."
        headroom = forecast.headroom(allowed_share(bounds), self._pressure, reserve=bounds.reserve)
        if bounds.target_queue_depth is not None or not headroom:
            return room, why
        why += f" Room for {max(headroom / per, 0.1):.1f} more is kept for bursts"
        if late > bounds.miss_share and self._pressure > 1:
            why += f", as {late:.1%} of first tokens were late and the target is {bounds.miss_share:.1%}"
        return room + headroom, f"{why}."

    def _for_backlog(self, seen: Observation, bounds: Bounds) -> float:
        """Room for the load, and for those that will be late when a replica that is ordered now is ready."""
        demand, work, startup_s, load = seen.demand, self._work, self._startup_s, self._work.sustained_load
        in_time_s = 0 if bounds.target_queue_depth else _patience_s(bounds)
        served_s = work.room * (startup_s + in_time_s) + work.holds[0][1] * self._head_start_s
        due = (demand.queued + load * startup_s / work.service_s) * (1 - bounds.miss_share)
        backlog, room = due - served_s / work.service_s, 0.0
        if backlog > 0:
            # Each further replica shortens the wait by less than the last, so the best number is a root.
            root = math.sqrt(max(load, demand.running) * backlog * work.service_s / startup_s)
            most = max(load + backlog, demand.queued + demand.running)
            haste = HASTE * GAIN if self.learnt.budget.miss_share > bounds.miss_share else HASTE
            room = min(load + haste / allowed_share(bounds) * root, most)
        return room if seen.ready else max(room, work.load)  # too few would mean a second cold start

    def _memory_s(self, bounds: Bounds, stretch: float) -> float:
        return (MEMORY_S + self._startup_s) * max(stretch, 1) if bounds.reserve else 3 * SUSTAINED_S


def _patience_s(bounds: Bounds) -> float:
    """For how long a queue may stand. However long the target is, the queue has limits of its own."""
    return min(bounds.first_token_s, RECENT_S)
