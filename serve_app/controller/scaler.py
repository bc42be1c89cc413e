"""One model's autoscaler, fed with the gateways' heartbeats."""

import logging
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence

import msgspec

from serve_app.core.status import Demand, ScalingDecision, TargetStatus
from serve_app.policy.scaling import Observation, ReplicaType
from serve_app.policy.scaling.autoscaler import Autoscaler, Learnt
from serve_app.protocol.heartbeats import ModelHeartbeat

logger = logging.getLogger("forebay")

_COUNTERS = ("arrived", "finished", "timed", "missed", "slow")
_LONGEST_NODE_START_S = 600  # a replica that waited longer for its GPU was held up by a shortage


class Scaler:
    def __init__(self, model: str) -> None:
        self._model = model
        self._policy = Autoscaler()
        self.decisions: deque[ScalingDecision] = deque(maxlen=20)
        self.target: int | None = None
        self.first_token: TargetStatus | None = None
        self._started: set[str] = set()  # replicas that have been ready, so that the next time is a wake
        self._ordered_s: deque[float] = deque()  # when each starting replica was ordered
        self._ready: set[str] = set()
        self._last: dict[str, Demand] = {}  # by gateway
        self._finished = Counter[str]()  # by GPU type
        self._last_finished: dict[tuple[str, str], int] = {}  # by gateway and GPU type
        self.demand = Demand()  # of all gateways
        self._max_replicas = 0
        self._met_cluster = False

    def meet_cluster(self, replicas: int, now_s: float) -> None:
        """Take the cluster's first word on the fleet. Unlike a gateway, it counts starting replicas."""
        if not self._met_cluster and self.target is not None:
            self._met_cluster = True
            if (replicas := min(replicas, self._max_replicas)) > max(self.target, 1):
                self.target = replicas
                self._policy.inherit(replicas, now_s)

    def learnt(self) -> bytes:
        return msgspec.json.encode((time.time(), self._policy.learnt))

    def recall(self, stored: bytes) -> None:
        """Go on from an earlier `learnt`. The new policy keeps the fleet that it finds."""
        try:
            saved_s, learnt = msgspec.json.decode(stored, type=tuple[float, Learnt])
        except msgspec.DecodeError as error:
            logger.warning("The autoscaler of %s cannot read what it had learnt: %s.", self._model, error)
            return
        learnt.budget.pass_time(max(time.time() - saved_s, 0))
        self._policy = Autoscaler(learnt)

    def decide(
        self,
        heartbeats: Mapping[str, ModelHeartbeat],
        startups_s: Mapping[str, float],
        wake_s: float | None,
        now_s: float,
        gpus: Sequence[str | None] = (),
    ) -> None:
        """`heartbeats` are by gateway, the newest settings last. `wake_s` is None if no replica sleeps.

        `gpus` are the model's types, the preferred first.
        """
        demand = self._add_up({gateway: heartbeat.demand for gateway, heartbeat in heartbeats.items()})
        *_, newest = heartbeats.values()
        self._max_replicas = newest.bounds.max_replicas
        ready = {id for heartbeat in heartbeats.values() for id in heartbeat.ready}
        for replica_id in ready - self._ready:
            # The first replica was ordered before there was a controller, but knows its own part.
            since_order_s = now_s - self._ordered_s.popleft() if self._ordered_s else 0
            startup_s = startups_s.get(replica_id, 0)
            if startup_s < since_order_s < startup_s + _LONGEST_NODE_START_S:
                startup_s = since_order_s
            if startup_s and replica_id not in self._started:
                self._policy.replica_started(startup_s)
        self._ready, self._started = ready, (self._started & startups_s.keys()) | ready
        starting = max((self.target or 0) - len(ready), 0)
        types = self._types(heartbeats, gpus)
        capacity = types[0].capacity if types else newest.capacity
        observation = Observation(now_s, demand, capacity, len(ready), starting, wake_s, types)
        decision = self._policy.decide(observation, newest.bounds)
        self.first_token = self._policy.learnt.budget.status(newest.bounds)
        if decision.replicas != self.target:
            self.target = decision.replicas
            self.decisions.append(
                ScalingDecision(time=time.time(), replicas=self.target, reason=decision.reason)
            )
            logger.info("Scaling %s to %d: %s", self._model, self.target, decision.reason)
        missing = max(self.target - len(ready), 0)
        self._ordered_s.extend([now_s] * (missing - len(self._ordered_s)))
        while len(self._ordered_s) > missing:
            self._ordered_s.pop()

    def _types(
        self, heartbeats: Mapping[str, ModelHeartbeat], gpus: Sequence[str | None]
    ) -> list[ReplicaType]:
        """The fleet as it is. It has its last type because the others ran out, so that is the one to grow."""
        heard = {(gateway, each.name): each for gateway, beat in heartbeats.items() for each in beat.types}
        types: dict[str, ReplicaType] = {}
        for (gateway, name), each in heard.items():
            self._finished[name] += each.finished - self._last_finished.get((gateway, name), each.finished)
            others = types.get(name, each._replace(running=0))
            ready, running = max(each.ready, others.ready), each.running + others.running
            types[name] = ReplicaType(name, each.capacity, ready, running, self._finished[name], ready)
        self._last_finished = {key: each.finished for key, each in heard.items()}
        ranked = sorted(types.values(), key=lambda each: (*gpus, each.name).index(each.name))
        return [each for each in ranked if each.ready] or ranked[:1]

    def _add_up(self, demands: dict[str, Demand]) -> Demand:
        """Counters rise by each gateway's own rise, so one that goes quiet or comes back makes no jump."""
        totals = {
            name: sum(getattr(each, name) for each in demands.values()) for name in Demand.__struct_fields__
        }
        for name in ("oldest_wait_s", "cut_short"):
            totals[name] = max(getattr(each, name) for each in demands.values())
        for name in _COUNTERS:
            before = sum(getattr(self._last.get(gateway, each), name) for gateway, each in demands.items())
            totals[name] += getattr(self.demand, name) - before
        self._last, self.demand = demands, Demand(**totals)
        return self.demand
