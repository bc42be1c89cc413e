"""What the autoscaler measures: the load, how long a request runs, and how many a replica holds."""

import math
from collections import deque
from statistics import median_low

from msgspec import Struct

from serve_app.core.status import Demand
from serve_app.policy.scaling import Observation, ReplicaType
from serve_app.policy.scaling.forecast import LEARNING_S, RECENT_S

ASSUMED_SERVICE_S = 10.0  # counts as one finished request
SUSTAINED_S = 15.0  # a queue or a silence must last about so long to be believed
RATE_SAMPLES = 7  # of arrivals, whose median is the rate that a backlog is expected to grow at

_SAMPLE_S = 3


class Throughput(Struct):
    """What one replica of a type gets done."""

    running_s: float = 0.0
    finished: float = 0.0
    quiet_s: float = 0.0  # since a request last finished
    blocked_s: float = 0.0  # for how long requests have waited beside vacant slots
    admitted_per_s: float = 0.0  # meanwhile
    most_per_s: float | None = None  # what that showed: the limit of prefill, adapter slots or cache room

    @property
    def service_s(self) -> float:
        return (self.running_s + ASSUMED_SERVICE_S) / (self.finished + 1)

    def observe(self, now: ReplicaType, last: ReplicaType, blocked: bool, elapsed_s: float) -> None:
        finished = max(now.finished - last.finished, 0)
        kept = math.exp(-elapsed_s / RECENT_S) if now.running or finished else 1
        self.running_s = self.running_s * kept + now.running * elapsed_s
        self.finished = self.finished * kept + finished
        self.quiet_s = self.quiet_s + elapsed_s if now.running and not finished else 0.0
        if self.quiet_s > 2 * self.service_s:  # these requests are longer than the ones remembered
            self.running_s, self.finished = now.running * self.quiet_s, 0.0
        self.blocked_s = self.blocked_s + elapsed_s if blocked else 0.0
        if blocked and elapsed_s:
            per_s = (finished + now.running - last.running) / now.ready / elapsed_s
            weight = min(elapsed_s / min(self.blocked_s, SUSTAINED_S), 1)
            self.admitted_per_s += (per_s - self.admitted_per_s) * weight
            if self.blocked_s >= SUSTAINED_S:
                self.most_per_s = max(self.admitted_per_s, now.running / now.ready / self.service_s)
        elif self.most_per_s is not None:
            # Such a limit shows only while it binds, so it is eased until it binds again or is gone.
            self.most_per_s *= 1 + elapsed_s / LEARNING_S
            if self.most_per_s * self.service_s > now.capacity.slots:
                self.most_per_s = None


class Workload:
    def __init__(self, throughputs: dict[str, Throughput]) -> None:
        self.load = 0.0  # requests that would be running now, had none waited
        self.service_s = ASSUMED_SERVICE_S
        self.holds: list[tuple[ReplicaType, float]] = []  # requests at once, at the fleet's mean speed
        self.limit = ""  # says what fills the preferred type first, unless it is slots
        self.measured = False  # whether requests have finished lately
        self._throughputs = throughputs
        self._types: dict[str, ReplicaType] = {}
        self._overdue = self._kv_tokens = self._arrived = self._sampled_s = 0.0
        self._depth = 0
        self._rates: deque[float] = deque([0.0] * RATE_SAMPLES, maxlen=RATE_SAMPLES)

    @property
    def sustained_load(self) -> float:
        """What the arrivals would keep running. A burst that is brief, or over, does not count."""
        per_s = min(median_low(self._rates), self._rates[-1] + self._rates[-2])
        return min(per_s * self.service_s, self._depth)

    def observe(self, seen: Observation, last: Demand, elapsed_s: float, startup_s: float) -> None:
        demand = seen.demand
        depth = self._depth = demand.queued + demand.running
        if depth:
            # What waits now may be much larger than what came before it.
            weight = 1 if demand.queued or not self._kv_tokens else min(elapsed_s / RECENT_S, 1)
            self._kv_tokens += (demand.kv_tokens / depth - self._kv_tokens) * weight
        self._measure(seen, elapsed_s)
        if not seen.ready:  # the traffic that wakes a model may be nothing like that before its rest
            self.service_s = max(self.service_s, min(ASSUMED_SERVICE_S, startup_s))
        self._overdue -= (demand.queued - self._overdue) * math.expm1(-elapsed_s / self.service_s)
        self.load = max(depth - self._overdue, 0)
        # Those that gave up in the queue are left out.
        self._arrived += max(demand.finished - last.finished, 0) + depth - last.queued - last.running
        self._sampled_s += elapsed_s
        if self._sampled_s >= _SAMPLE_S:
            self._rates.append(max(self._arrived, 0) / self._sampled_s)
            self._arrived = self._sampled_s = 0.0

    def _measure(self, seen: Observation, elapsed_s: float) -> None:
        demand, running_s, finished, measured = seen.demand, ASSUMED_SERVICE_S, 1.0, []
        whole = ReplicaType("", seen.capacity, seen.ready, demand.running, demand.finished)
        for each in reversed(seen.types or [whole]):
            if (learnt := self._throughputs.get(each.name)) is None:
                learnt = self._throughputs[each.name] = Throughput()
            holds, self.limit = float(each.capacity.slots), ""
            if 0 < each.capacity.kv_tokens < holds * self._kv_tokens:
                holds, self.limit = each.capacity.kv_tokens // self._kv_tokens or 1, ", limited by KV cache"
            # One request that no replica can take must not pass for a limit of them all.
            blocked = demand.queued >= seen.ready and each.running < (holds - 1) * each.ready
            learnt.observe(each, self._types.get(each.name, each), blocked, elapsed_s)
            self._types[each.name], service_s = each, learnt.service_s
            if learnt.most_per_s is not None and (fed := learnt.most_per_s * service_s) < holds:
                holds, self.limit = max(fed, 1), ", limited by prefill, adapter slots or cache room"
            if each.ready:
                running_s, finished = running_s + learnt.running_s, finished + learnt.finished
            # A type that has finished nothing is taken to be as fast as the rest.
            measured.append((each, holds, service_s if seen.types and learnt.finished else None))
        self.measured = finished > 1
        self.service_s = mean_s = running_s / finished if seen.ready else service_s
        self.holds = [(each, holds * mean_s / (own_s or mean_s)) for each, holds, own_s in reversed(measured)]
