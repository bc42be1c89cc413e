"""What the autoscaler learns about requests: how long one runs, and how many a replica holds."""

import math

from serve_app.core.status import Demand
from serve_app.policy.scaling import Observation

ASSUMED_SERVICE_S = 10.0  # counts as one finished request
MEMORY_REQUESTS = 1000
MEMORY_S = 90.0
MEASURED_REQUESTS = 20
SIZE_MEMORY_S = 20.0
PREFILL_EVIDENCE_S = 5.0  # a shorter wait is a burst being admitted, or a replica about to be found frozen
PREFILL_MEMORY_S = 1800.0


class ServiceTime:
    """How long a request keeps its slot: time spent running, over requests finished."""

    def __init__(self) -> None:
        self.mean_s = ASSUMED_SERVICE_S
        self._running_s = 0.0
        self._finished = 0.0
        self._quiet_s = 0.0  # since a request last finished
        self._quiet_running_s = 0.0

    @property
    def measured(self) -> bool:
        return self._finished >= MEASURED_REQUESTS

    def observe(self, running: int, finished: int, elapsed_s: float) -> None:
        kept = math.exp(-finished / MEMORY_REQUESTS - elapsed_s / MEMORY_S)
        self._running_s = self._running_s * kept + running * elapsed_s
        self._finished = self._finished * kept + finished
        if finished or not running:
            self._quiet_s = self._quiet_running_s = 0.0
        else:
            self._quiet_s += elapsed_s
            self._quiet_running_s += running * elapsed_s
        if self._quiet_s > 1.5 * self.mean_s and self._quiet_running_s > 8 * self.mean_s:
            # Several should have finished by now, so these are longer than the ones we remember.
            self._running_s, self._finished = self._quiet_running_s, 0.0
        self.mean_s = (self._running_s + ASSUMED_SERVICE_S) / (self._finished + 1)


class PrefillSpeed:
    """Prompt tokens a second of one replica. It shows only while nothing else holds the queue back."""

    def __init__(self) -> None:
        self.tokens_per_second = math.inf
        self._limited_s = 0.0
        self._tokens = 0.0
        self._replica_s = 0.0
        self._seen_s = 0.0

    def observe(self, observation: Observation, holds: float, prefilled: int, elapsed_s: float) -> None:
        demand, ready = observation.demand, observation.ready
        limited = (
            demand.running < 0.75 * holds * ready
            and demand.queued_prompt_tokens > observation.capacity.prefill_tokens * ready
        )
        if not limited:
            self._limited_s = self._tokens = self._replica_s = 0.0
            if observation.now_s - self._seen_s > PREFILL_MEMORY_S:
                self.tokens_per_second = math.inf
            return
        kept = math.exp(-elapsed_s / SIZE_MEMORY_S)
        self._limited_s += elapsed_s
        self._tokens = self._tokens * kept + prefilled
        self._replica_s = self._replica_s * kept + ready * elapsed_s
        if self._limited_s >= PREFILL_EVIDENCE_S and self._tokens:
            self.tokens_per_second = self._tokens / self._replica_s
            self._seen_s = observation.now_s


class Workload:
    """Turns raw demand into the figures that sizing needs."""

    def __init__(self) -> None:
        self.service_s = ASSUMED_SERVICE_S
        self.holds = 1.0  # requests that one replica runs at once
        self.limit = "slots"  # what fills first
        self.unhindered = 0.0  # requests that would be running now, had none waited
        self.measured = False  # enough requests have finished for `service_s` to be trusted
        self.arrived = 0  # since the last observation
        self.stayed = 0  # the same, less those that gave up in the queue
        self.finished = 0
        self.growth = 0  # of the queue depth
        self.mean_running = 0.0
        self._last: Demand | None = None
        self._service = ServiceTime()
        self._prefill = PrefillSpeed()
        self._overdue = 0.0
        self._kv_tokens = _RecentRatio()
        self._prompt_tokens = _RecentRatio()

    def observe(self, observation: Observation, elapsed_s: float) -> None:
        demand = observation.demand
        last, self._last = self._last or demand, demand
        depth = demand.queued + demand.running
        # The totals fall when a gateway leaves.
        self.arrived = max(0, demand.arrived - last.arrived)
        finished = self.finished = max(0, demand.finished - last.finished)
        prefilled = max(0, demand.prefilled_tokens - last.prefilled_tokens)
        prompt_tokens = max(0, demand.arrived_prompt_tokens - last.arrived_prompt_tokens)

        if not observation.ready:
            # The traffic that wakes a model may be nothing like the traffic before its rest.
            self._service = ServiceTime()
        self._service.observe(demand.running, finished, elapsed_s)
        self.service_s, self.measured = self._service.mean_s, self._service.measured
        self.mean_running = (last.running + demand.running) / 2
        self.growth = depth - last.queued - last.running
        self.stayed = max(0, min(self.arrived, finished + self.growth))
        self._overdue -= (demand.queued - self._overdue) * math.expm1(-elapsed_s / self.service_s)
        self.unhindered = max(0.0, depth - self._overdue)

        kept = math.exp(-elapsed_s / SIZE_MEMORY_S)
        self._kv_tokens.add(demand.kv_tokens, depth, kept)
        self._prompt_tokens.add(prompt_tokens, self.arrived, kept)
        self._find_limit(observation, prefilled, elapsed_s)

    def _find_limit(self, observation: Observation, prefilled: int, elapsed_s: float) -> None:
        demand, capacity = observation.demand, observation.capacity
        holds: float = capacity.slots
        self.limit = "slots"
        kv_tokens = max(1.0, self._kv_tokens.value)
        if demand.queued:
            kv_tokens = max(kv_tokens, demand.kv_tokens / (demand.queued + demand.running))
        if capacity.kv_tokens and (in_cache := capacity.kv_tokens // kv_tokens) < holds:
            holds, self.limit = in_cache, "KV cache"
        self._prefill.observe(observation, holds, prefilled, elapsed_s)
        admitted_per_second = self._prefill.tokens_per_second / max(1.0, self._prompt_tokens.value)
        if (fed := admitted_per_second * self.service_s) < holds:
            holds, self.limit = fed, "prefill"
        self.holds = max(1.0, holds)


class _RecentRatio:
    def __init__(self) -> None:
        self.value = 0.0
        self._total = 0.0
        self._count = 0.0

    def add(self, total: int, count: int, kept: float) -> None:
        self._total = self._total * kept + total
        self._count = self._count * kept + count
        if count:
            self.value = self._total / self._count
