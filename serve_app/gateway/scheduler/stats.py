"""What one model's traffic adds to the autoscaler's totals, the metrics, the events and each trail."""

import time
from collections import Counter
from collections.abc import Collection
from typing import get_args

from serve_app.config.live import LiveSettings
from serve_app.core.engine import Capacity
from serve_app.core.errors import ForebayError, InvalidRequest, QueueFull, QueueTimeout
from serve_app.core.status import Demand
from serve_app.core.trail import AttemptRecord
from serve_app.gateway.scheduler.placement import Attempt, Placement
from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.metrics.recorder import Recorder
from serve_app.policy.scaling import ReplicaType
from serve_app.protocol.messages import Cause

MOST_REFUSALS = 4096  # that count as misses, plus one for each request that is let in meanwhile


class TrafficStats:
    def __init__(self, model: str, recorder: Recorder) -> None:
        self._model, self._events = model, recorder.events
        self.totals, self._refusals_left = Demand(), MOST_REFUSALS
        self.capacities: dict[str, Capacity] = {}  # of the last replica on each type of GPU
        self._finished = Counter[str]()  # by that type
        self._queue_wait = recorder.queue_wait.labels(model)
        # From zero, or increase() misses the first loss.
        self._migrations = {cause: recorder.resumes.labels(model, cause) for cause in get_args(Cause)}

    def arrived(self, request: RequestState) -> None:
        self.totals.preemptible += not request.is_demand
        self.totals.arrived += request.is_demand
        self._refusals_left = min(self._refusals_left + (not request.timed), MOST_REFUSALS)

    def started(self, request: RequestState, waited_s: float) -> None:
        if not request.preemptible:
            self._queue_wait.observe(waited_s)
        if (trail := request.ticket.trail) is not None:
            trail.queue_s = max(trail.queue_s, waited_s)

    def timed(self, request: RequestState, now_s: float, live: LiveSettings, *, answered: bool) -> None:
        """Hold the wait for a first token against the target. To leave early without one says nothing."""
        request.timed, target_s = True, live.scaling_of(self._model).first_token_s
        missed = now_s - request.arrived_s > target_s
        self.totals.timed += answered or missed
        self.totals.missed += missed
        self.totals.slow += request.started and (now_s - request.started_s) * request.prefill_share > target_s

    def turned_away(self) -> None:
        """A client that retries without a pause is refused thousands of times a second, so not all count."""
        if self._refusals_left:
            self._refusals_left -= 1
            self._miss()

    def _miss(self) -> None:
        """However short the wait was, or a fleet could meet its target by refusing its backlog."""
        self.totals.timed += 1
        self.totals.missed += 1

    def failed(self, request: RequestState, error: ForebayError) -> None:
        if not request.timed and isinstance(error, QueueFull | QueueTimeout):
            request.timed = True
            self._miss()
        elif isinstance(error, InvalidRequest):  # no fleet would have answered it
            request.timed = True

    def ended(self, attempt: Attempt, outcome: str) -> None:
        request = attempt.request
        if outcome in self._migrations:
            self._migrations[outcome].inc()
        if (trail := request.ticket.trail) is not None:
            trail.add(AttemptRecord(request.replica_id, attempt.accepted_s, time.time(), outcome))

    def left(self, request: RequestState) -> None:
        self.totals.preemptible -= not request.is_demand
        self.totals.finished += request.is_demand and request.started
        self._finished[request.gpu] += request.is_demand and request.started

    def by_type(self, placements: Collection[Placement], ready: Collection[str]) -> list[ReplicaType]:
        """Like `finished`, `running` counts the requests on replicas that are not ready too."""
        types, ready = [], set(ready)
        for gpu, capacity in self.capacities.items():
            own = [each for each in placements if each.gpu == gpu]
            running = sum(attempt.request.is_demand for each in own for attempt in each.attempts.values())
            replicas = sum(each.id in ready for each in own)
            types.append(ReplicaType(gpu, capacity, replicas, running, self._finished[gpu]))
        return types

    def lost(self, replica_id: str, why: str) -> None:
        self._events.record("replica_lost", why, model=self._model, replica=replica_id)

    def evacuated(self, replica_id: str, cause: Cause, requests: int) -> None:
        if requests and cause != "swapped":  # the swap has an event of its own
            message = f"Requests left the replica for others ({cause})."
            self._events.record(
                "requests_migrated", message, model=self._model, replica=replica_id, requests=requests
            )

    def convicted(self, request: RequestState) -> None:
        message = f"A request was stopped after {request.suspicion.conviction}."
        self._events.record(
            "request_quarantined", message, model=self._model, replica=request.replica_id, requests=1
        )
