"""The decision."""

import math
from collections import deque

from serve_app.policy.scaling.snapshot import Bounds, Decision, Observation


class Autoscaler:
    def __init__(self) -> None:
        self._wanted: deque[tuple[float, int]] = deque()
        self._busy_s = -math.inf
        self._hold_s = 10.0

    def replica_started(self, startup_s: float) -> None:
        self._hold_s = max(10.0, 2 * startup_s)

    def decide(self, observation: Observation, bounds: Bounds) -> Decision:
        now_s, demand, capacity = observation.now_s, observation.demand, observation.capacity
        depth = demand.queued + demand.running
        target = bounds.target_queue_depth or capacity.slots
        wanted = math.ceil(max(depth / target, demand.kv_tokens / capacity.kv_tokens))
        if depth:
            self._busy_s = now_s
        if now_s - self._busy_s < bounds.idle_s:
            wanted = max(wanted, 1)
        self._wanted.append((now_s, wanted))
        while self._wanted[0][0] < now_s - self._hold_s:
            self._wanted.popleft()
        wanted = max(count for _, count in self._wanted)
        replicas = min(max(wanted, bounds.min_replicas), bounds.max_replicas)
        return Decision(replicas, f"{depth} requests are queued or running.")
