"""A fleet that only slots limit, as one queue. It plays a day in a second, and a test holds it to `Fleet`."""

from collections import deque
from heapq import heappop, heappush

from load.scaling.replica import Hardware
from load.trace import Arrival
from serve_app.core.status import Demand


class QuickFleet:
    def __init__(self, hardware: Hardware, replicas: int, target_s: float) -> None:
        self.first_token_s: list[float] = []
        self.ready = range(replicas)
        self.starting: deque[float] = deque()  # when each was ordered
        self.draining: deque[float] = deque()  # when each will be gone
        self._hardware, self._target_s, self._step_s = hardware, target_s, hardware.step_ms / 1000
        self._queue: deque[Arrival] = deque()
        self._ends_s: list[float] = []
        self._now_s, self._slots, self._missed = 0.0, replicas * hardware.slots, 0

    @property
    def demand(self) -> Demand:
        started, queued, running = len(self.first_token_s), len(self._queue), len(self._ends_s)
        return Demand(
            queued=queued,
            running=running,
            arrived=started + queued,
            finished=started - running,
            timed=started,
            missed=self._missed,
        )

    def arrive(self, arrival: Arrival) -> None:
        self.run_until(arrival.at_s)
        self._queue.append(arrival)
        self._admit(arrival.at_s)

    def run_until(self, now_s: float) -> None:
        ends_s = self._ends_s
        while ends_s and ends_s[0] <= now_s:
            ended_s = heappop(ends_s)
            if self._queue:
                self._admit(ended_s)
        self._now_s = now_s

    def finish_changes(self) -> list[float]:
        startups_s = []
        while self.starting and self._now_s - self.starting[0] >= self._hardware.startup_s:
            startups_s.append(self._now_s - self.starting.popleft())
            self._add_ready(1)
        while self.draining and self.draining[0] <= self._now_s:
            self.draining.popleft()
        return startups_s

    def resize(self, replicas: int) -> None:
        """The streams of a replica that goes run on, and keep others out of the slots that are left."""
        while len(self.ready) + len(self.starting) < replicas:
            self.starting.append(self._now_s)
        while len(self.ready) + len(self.starting) > replicas:
            if self.starting:
                self.starting.pop()
            else:
                self.draining.append(self._now_s + self._hardware.drain_grace_s)
                self._add_ready(-1)

    def _add_ready(self, replicas: int) -> None:
        self.ready = range(len(self.ready) + replicas)
        self._slots = len(self.ready) * self._hardware.slots
        self._admit(self._now_s)

    def _admit(self, now_s: float) -> None:
        while self._queue and len(self._ends_s) < self._slots:
            at_s, _, output_tokens = self._queue.popleft()[:3]
            heappush(self._ends_s, now_s + (output_tokens or 1) * self._step_s)
            self.first_token_s.append(waited_s := now_s - at_s + self._step_s)
            self._missed += waited_s > self._target_s
