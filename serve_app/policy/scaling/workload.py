"""What the autoscaler measures: the load, how long a request runs, and how many a replica holds."""

import math
from collections import deque
from statistics import median_low
from typing import NamedTuple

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
    admitted: float = 0.0  # at such times,
    replica_s: float = 0.0  # and in how long
    unseen_s: float = 0.0  # since the last such time

    @property
    def most_per_s(self) -> float:
        """The limit of prefill, adapter slots or cache room. An old one is eased, as it may be gone."""
        if self.replica_s < SUSTAINED_S / 3:
            return math.inf
        return max(self.admitted, 1) / self.replica_s * max(self.unseen_s / LEARNING_S, 1)

    @property
    def service_s(self) -> float:
        return (self.running_s + ASSUMED_SERVICE_S) / (self.finished + 1)

    def observe(self, now: ReplicaType, last: ReplicaType, blocked: int, elapsed_s: float) -> None:
        finished = max(now.finished - last.finished, 0)
        kept = math.exp(-elapsed_s / RECENT_S) if now.running or finished else 1
        self.running_s = self.running_s * kept + now.running * elapsed_s
        self.finished = self.finished * kept + finished
        self.quiet_s = self.quiet_s + elapsed_s if now.running and not finished else 0.0
        if self.quiet_s > 2 * self.service_s:  # these requests are longer than the ones remembered
            self.running_s, self.finished = now.running * self.quiet_s, 0.0
        self.blocked_s = self.blocked_s + elapsed_s if blocked and now.ready == last.ready else 0.0
        self.unseen_s += elapsed_s
        # A brief queue, or a few requests that no replica can take, must not pass for a whole fleet's limit.
        if self.blocked_s >= SUSTAINED_S / 3 and blocked**2 >= now.ready:
            kept = math.exp(-elapsed_s / RECENT_S - self.unseen_s / LEARNING_S)
            self.admitted = self.admitted * kept + finished + now.running - last.running
            self.replica_s, self.unseen_s = self.replica_s * kept + now.ready * elapsed_s, 0.0
        elif self.unseen_s > 3 * LEARNING_S:
            self.admitted = self.replica_s = 0.0


class Worth(NamedTuple):
    """One replica of a type."""

    type: ReplicaType
    fits: float  # requests at once, in its slots and KV cache, as if it had the fleet's mean speed
    most_per_s: float  # requests that it can take in
    by_cache: bool  # its KV cache fills before its slots


class Workload:
    def __init__(self, throughputs: dict[str, Throughput]) -> None:
        self.load = 0.0  # requests that would be running now, had none waited
        self.service_s = ASSUMED_SERVICE_S
        self.worths: list[Worth] = []  # the preferred type's first
        self.measured = False  # whether requests have finished lately
        self.arrivals = 0.0  # in about the last `ASSUMED_SERVICE_S`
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
        arrived = max(demand.finished - last.finished, 0) + depth - last.queued - last.running
        self.arrivals = max(self.arrivals * math.exp(-elapsed_s / ASSUMED_SERVICE_S) + arrived, 0)
        self._arrived += arrived
        self._sampled_s += elapsed_s
        if self._sampled_s >= _SAMPLE_S:
            self._rates.append(max(self._arrived, 0) / self._sampled_s)
            self._arrived = self._sampled_s = 0.0

    def _measure(self, seen: Observation, elapsed_s: float) -> None:
        demand, running_s, finished, found = seen.demand, ASSUMED_SERVICE_S, 1.0, []
        name = next(reversed(self._throughputs), "")  # the best guess, until a replica has reported its type
        guess = ReplicaType(name, seen.capacity, seen.ready, demand.running, demand.finished)
        for each in seen.types or [guess]:
            learnt = self._throughputs[each.name] = self._throughputs.get(each.name) or Throughput()
            in_cache = (
                each.capacity.kv_tokens // max(self._kv_tokens, 1) if each.capacity.kv_tokens else math.inf
            )
            fits = max(min(each.capacity.slots, in_cache), 1)
            blocked = demand.queued if each.running < (fits - 1) * each.ready else 0
            learnt.observe(each, self._types.get(each.name, each), blocked, elapsed_s)
            self._types[each.name] = each
            found.append((each, fits, learnt))
            if each.ready or not seen.ready:
                running_s, finished = running_s + learnt.running_s, finished + learnt.finished
        self.service_s, self.measured = running_s / finished, finished > 1 and seen.ready > 0
        # A type that has finished nothing is taken to be as fast as the rest.
        self.worths = [
            Worth(
                each,
                fits * (self.service_s / learnt.service_s if learnt.finished else 1),
                learnt.most_per_s,
                fits < each.capacity.slots,
            )
            for each, fits, learnt in found
        ]

    def holds(self, worth: Worth) -> float:
        """The requests that one such replica runs at once, whatever limits it."""
        return max(min(worth.fits, worth.most_per_s * self.service_s), 1)
