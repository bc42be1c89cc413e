"""The gateway's own dispatcher in front of virtual replicas. Every policy is given the same one."""

import heapq
import itertools
import sys
from collections import deque
from typing import cast

from load.scaling.replica import GATEWAY, MODEL, Hardware, Replica, Run
from load.trace import Arrival
from serve_app.config.live import Limits, LiveSettings, Scaling, Share
from serve_app.core.backend import Ticket
from serve_app.core.request import ANONYMOUS, Request
from serve_app.core.status import Demand
from serve_app.gateway.scheduler.dispatcher import Dispatcher
from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.gateway.scheduler.stats import TrafficStats
from serve_app.metrics.recorder import Recorder
from serve_app.policy.scaling import Bounds
from serve_app.protocol.heartbeats import ModelHeartbeat
from serve_app.protocol.messages import Assignment, Cancellation, Cause

__all__ = ["Fleet", "Hardware"]

# A policy must not gain from requests that were turned away.
_LIMITS = Limits(queue_requests=sys.maxsize, queue_tokens=sys.maxsize)
_SHARE = Share()


class _QuietStats(TrafficStats):
    def evacuated(self, replica_id: str, cause: Cause, requests: int) -> None:
        """A virtual fleet's events stay out of this process's log."""


class Fleet:
    def __init__(self, hardware: Hardware, replicas: int, target_s: float) -> None:
        self.first_token_s: list[float] = []  # each request's wait
        self.ready: list[Replica] = []
        self.starting: deque[float] = deque()  # when each was ordered
        self.draining: deque[tuple[float, Replica]] = deque()
        self._hardware, self._now_s = hardware, 0.0
        self._replicas: dict[str, Replica] = {}
        self._sent: deque[tuple[Replica, Assignment]] = deque()
        self._events: list[tuple[float, int, Replica, Run, RequestState]] = []
        self._order = itertools.count()
        stats = _QuietStats(MODEL, Recorder())
        # The dispatcher hears of a first token when the prompt is done, a step before it is made.
        scaling = Scaling.model_construct(first_token_s=target_s - hardware.step_ms / 1000)
        live = LiveSettings(limits=_LIMITS).model_copy(update={"scaling": {MODEL: scaling}})
        self._dispatcher = Dispatcher(
            GATEWAY, self._send, lambda: live, stats, lambda: self._now_s, hardware.capacity
        )
        for _ in range(replicas):
            self._add_replica()

    @property
    def demand(self) -> Demand:
        return self._dispatcher.demand()

    def heartbeat(self, bounds: Bounds, ready: list[str]) -> ModelHeartbeat:
        dispatcher = self._dispatcher
        types = dispatcher.stats.by_type(dispatcher.placements.values(), ready)
        return ModelHeartbeat(self.demand, bounds, dispatcher.capacity, ready, [], [], types=types)

    def running_on(self, replica_id: str) -> int:
        return len(self._replicas[replica_id].runs) if replica_id in self._replicas else 0

    def add(self, replica_id: str, hardware: Hardware, gpu: str = "") -> Replica:
        replica = self._replicas[replica_id] = Replica(replica_id, hardware, gpu)
        self._hear(replica)
        self.offer(replica_id, True)
        return replica

    def offer(self, replica_id: str, offered: bool) -> None:
        if replica_id in self._replicas:
            self._dispatcher.directory.offer(replica_id, offered)
            self._dispatcher.pump()
            self._deliver()

    def remove(self, replica_id: str) -> None:
        """Its replies migrate."""
        if replica := self._replicas.pop(replica_id, None):
            self._dispatcher.directory.offer(replica_id, False)
            replica.stop(self._now_s)
            self._hear(replica)
            self._dispatcher.evacuate(replica_id, "drained")
            self._dispatcher.forget(replica_id)
            self._deliver()

    def arrive(self, arrival: Arrival) -> None:
        self.run_until(arrival.at_s)
        # Only the prompt's length matters, and bytes take an eighth of a list's memory.
        prompt_ids = cast(list[int], bytes(arrival.prompt_tokens))
        work = Request(model=MODEL, prompt_ids=prompt_ids, max_tokens=max(arrival.output_tokens, 1))
        self._dispatcher.submit(work, Ticket(ANONYMOUS, arrival.prompt_tokens), _SHARE)
        self._deliver()

    def run_until(self, now_s: float) -> None:
        events = self._events
        while events and events[0][0] <= now_s:
            self._now_s, _, replica, run, request = heapq.heappop(events)
            if run.number not in replica.runs:
                continue
            if replica.advance(run, self._now_s):
                self._hear(replica)
            if run.number in replica.runs:
                heapq.heappush(events, (replica.due_s(run), next(self._order), replica, run, request))
            else:
                self._dispatcher.withdraw(request)
            self._deliver()
        self._now_s = now_s

    def finish_changes(self) -> list[float]:
        """Bring up and take down the replicas that are due. Return the start-up times of the new ones."""
        startups_s = []
        while self.starting and self._now_s - self.starting[0] >= self._hardware.startup_s:
            startups_s.append(self._now_s - self.starting.popleft())
            self._add_replica()
        while self.draining and self.draining[0][0] <= self._now_s:
            self.remove(self.draining.popleft()[1].id)
        return startups_s

    def resize(self, replicas: int) -> None:
        """As in Serve, the newest go first, whatever their load."""
        while len(self.ready) + len(self.starting) < replicas:
            self.starting.append(self._now_s)
        while len(self.ready) + len(self.starting) > replicas:
            if self.starting:
                self.starting.pop()
            else:
                self._dispatcher.directory.offer(self.ready[-1].id, False)
                self.draining.append((self._now_s + self._hardware.drain_grace_s, self.ready.pop()))

    def _add_replica(self) -> None:
        self.ready.append(self.add(str(next(self._order)), self._hardware))

    def _send(self, replica_id: str, message: Assignment | Cancellation) -> None:
        if isinstance(message, Assignment):  # only a replica that has stopped is told to cancel
            self._sent.append((self._replicas[replica_id], message))

    def _deliver(self) -> None:
        """Give the replicas what the dispatcher has sent, and the dispatcher their answers."""
        while self._sent:
            replica, assignment = self._sent.popleft()
            if run := replica.take(assignment, self._now_s):
                request = self._dispatcher.placements[replica.id].attempts[run.number].request
                heapq.heappush(self._events, (replica.due_s(run), next(self._order), replica, run, request))
                if not request.started:
                    waited_s = run.prefilled_s - request.waiting_since_s
                    self.first_token_s.append(waited_s + replica.step_s)
            self._hear(replica)

    def _hear(self, replica: Replica) -> None:
        placement = self._dispatcher.receive(report := replica.report())
        self._dispatcher.pump(None if report.endings else placement)
