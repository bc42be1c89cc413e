"""What the autoscaler measures: the load, how long a request takes, and how many a replica holds."""

import math
from collections import deque
from operator import attrgetter
from statistics import median_low

from msgspec import Struct

from serve_app.core.status import Demand
from serve_app.policy.scaling import Observation, ReplicaType
from serve_app.policy.scaling.forecast import LEARNING_S, RECENT_S

ASSUMED_SERVICE_S = 10.0  # counts as one finished request
RATE_USE = 0.8  # of the requests that a replica can start. Near all of them, prompts wait for each other.
SUSTAINED_S = 5.0  # a queue must last so long to be believed, and a silence or a rate three times as long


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
        """The limit of prefill, adapter slots or cache room. An old one is eased and then forgotten."""
        if self.replica_s < SUSTAINED_S or self.unseen_s > 3 * LEARNING_S:
            return math.inf
        return RATE_USE * max(self.admitted, 1) / self.replica_s * max(self.unseen_s / LEARNING_S, 1)

    @property
    def service_s(self) -> float:
        return (self.running_s + ASSUMED_SERVICE_S) / (self.finished + 1)

    def observe(self, now: ReplicaType, last: ReplicaType, blocked: int, elapsed_s: float) -> None:
        finished, kept = max(now.finished - last.finished, 0), math.exp(-elapsed_s / RECENT_S)
        if now.running or finished:
            self.running_s = self.running_s * kept + now.running * elapsed_s
            self.finished = self.finished * kept + finished
        self.quiet_s = self.quiet_s + elapsed_s if now.running and not finished else 0.0
        if self.quiet_s > 2 * self.service_s:  # these requests are longer than the ones remembered
            self.running_s, self.finished = now.running * self.quiet_s, 0.0
        self.blocked_s = self.blocked_s + elapsed_s if blocked and now.ready == last.ready else 0.0
        self.unseen_s += elapsed_s
        # A brief queue, or a few requests that no replica can take, must not pass for a whole fleet's limit.
        if self.blocked_s >= SUSTAINED_S and blocked**2 >= now.ready:
            kept *= math.exp(-self.unseen_s / LEARNING_S)
            self.admitted = self.admitted * kept + finished + now.running - last.running
            self.replica_s, self.unseen_s = self.replica_s * kept + now.ready * elapsed_s, 0.0


class Workload:
    """Under a limit other than slots, a request counts as keeping its slot until another can start."""

    def __init__(self, throughputs: dict[str, Throughput]) -> None:
        self.load = 0.0  # requests that would be running now, had none waited
        self.sustained_load = 0.0  # the same, without a burst that is brief or over
        self.service_s = ASSUMED_SERVICE_S
        self.measured = False  # whether requests have finished lately
        self.holds: list[tuple[ReplicaType, float]] = []  # requests a replica, at the fleet's mean speed
        self.limit, self.is_limited = "", False  # what a replica runs out of; whether that is a rate
        self._throughputs, self._types = throughputs, dict[str, ReplicaType]()
        self._kv_tokens = self._overdue = self._arrived = self._sampled_s = 0.0
        self._rates = deque([0.0] * 7, maxlen=7)  # of arrivals, in each three seconds

    def observe(self, seen: Observation, last: Demand, elapsed_s: float, startup_s: float) -> None:
        demand = seen.demand
        if depth := demand.queued + demand.running:
            # What waits now may be much larger than what came before it.
            weight = 1 if demand.queued or not self._kv_tokens else min(elapsed_s / RECENT_S, 1)
            self._kv_tokens += (demand.kv_tokens / depth - self._kv_tokens) * weight
        self._measure(seen, elapsed_s)
        if not seen.ready:  # the traffic that wakes a model may be nothing like that before its rest
            self.service_s = max(self.service_s, min(ASSUMED_SERVICE_S, startup_s))
        # Those that gave up in the queue are left out.
        arrived = max(demand.finished - last.finished, 0) + depth - last.queued - last.running
        self._arrived, self._sampled_s = self._arrived + arrived, self._sampled_s + elapsed_s
        if self._sampled_s >= 3:
            self._rates.append(max(self._arrived, 0) / self._sampled_s)
            self._arrived = self._sampled_s = 0.0
        self._overdue -= (demand.queued - self._overdue) * math.expm1(-elapsed_s / self.service_s)
        per_s = min(median_low(self._rates), lately := self._rates[-1] + self._rates[-2])
        self.load, self.sustained_load = max(depth - self._overdue, 0), min(per_s * self.service_s, depth)
        if self.is_limited:  # requests then run long because replicas are few, so only their rate counts
            self.load, self.sustained_load = lately / 2 * self.service_s, per_s * self.service_s

    @property
    def room(self) -> float:
        return sum([each.ready * holds for each, holds in self.holds])

    def replicas_for(self, requests: float) -> int:
        """Each type is filled to its `most` before the next. The last one has no limit."""
        replicas = 0
        for each, holds in self.holds:
            if each.most is None or requests <= each.most * holds or each is self.holds[-1][0]:
                break
            replicas, requests = replicas + each.most, requests - each.most * holds
        return replicas + math.ceil(requests / holds - 1e-6)

    def _measure(self, seen: Observation, elapsed_s: float) -> None:
        name = next(reversed(self._throughputs), "")  # the best guess, until a replica has reported its type
        guess = ReplicaType(name, seen.capacity, seen.ready, seen.demand.running, seen.demand.finished)
        learnt = [(it, self._throughputs.setdefault(it.name, Throughput())) for it in seen.types or [guess]]
        # A type that has finished nothing is taken to be as fast as the one that has finished most.
        known = max([done for _, done in learnt], key=attrgetter("finished"))
        room, rates, self.is_limited = 0.0, list[tuple[ReplicaType, float]](), False
        for each, done in reversed(learnt):  # so that `limit` ends as the preferred type's
            slots, kv_tokens = each.capacity.slots, each.capacity.kv_tokens
            fits = max(min(slots, kv_tokens // max(self._kv_tokens, 1)), 1) if kv_tokens else slots
            blocked = seen.demand.queued if each.running < (fits - 1) * each.ready else 0
            done.observe(each, self._types.get(each.name, each), blocked, elapsed_s)
            self._types[each.name], room = each, room + (each.ready or 1) * fits
            per_s = fits / (done if done.finished else known).service_s
            self.limit = f"holds {fits:.0f}{', limited by KV cache' * (fits < slots)}"
            if done.most_per_s < per_s:
                per_s, self.is_limited = done.most_per_s, True
                self.limit = f"starts {per_s:.2g} a second, limited by prefill, adapter slots or cache room"
            rates.insert(0, (each, per_s))
        self.service_s = room / sum([(each.ready or 1) * per_s for each, per_s in rates])
        self.holds = [(each, per_s * self.service_s) for each, per_s in rates]
        self.measured = self.is_limited or (known.finished > 0 and seen.ready > 0)
