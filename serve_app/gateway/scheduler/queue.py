"""One model's waiting requests: their order, and the limits on how many may wait."""

import math
from bisect import insort
from collections import OrderedDict
from operator import attrgetter

from serve_app.config.live import Limits, Share
from serve_app.core.adapters import AdapterCapacity
from serve_app.core.backend import Ticket
from serve_app.core.engine import Capacity
from serve_app.core.errors import QueueFull
from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.policy.fair_queue import FairQueue
from serve_app.policy.prefixes import SharedPrefixes
from serve_app.policy.ranking import Ranking

_MOST_ASIDE = 256  # these have left the fair order, and are all looked at for every report
_REMEDY = "Retry shortly, or raise max_replicas."


class RequestQueue:
    """The requests of one class: by priority, and then new ones in fair order behind the interrupted."""

    def __init__(self) -> None:
        self.fair: FairQueue[RequestState] = FairQueue()
        self.suspects: OrderedDict[RequestState, None] = OrderedDict()
        # In a fleet of several precisions, the interrupted wait here, by the one that they need.
        self.bound: dict[str, dict[RequestState, None]] = {}
        self._returned: Ranking[RequestState] = Ranking()  # those that have left the fair order
        # These reached the head while no replica had a slot for their adapter. Others pass them meanwhile.
        self.aside: list[RequestState] = []  # oldest first
        self._woken: set[RequestState] = set()  # back from `aside` or `parked`, among the returned
        # Turns of sessions, by the replica that they wait for, or "" for room in any cache.
        self.parked: dict[str, dict[RequestState, None]] = {}
        self._parked_for: dict[RequestState, str] = {}
        self.prefixes = SharedPrefixes()
        self.earliest_s = math.inf  # no wait began before this, so most ticks need not look for time-outs
        self.requests = self.prompt_tokens = self.kv_tokens = 0
        self.paused = 0  # the requests that have had a token
        self.charged_tokens = 0  # of the prompts, with one that several generations share counted once

    def __len__(self) -> int:
        return self.requests

    def add(self, request: RequestState) -> None:
        if request.resumes:
            self._return(request)
        else:
            self.fair.push(request, request.lane)
        self._count(request, 1)

    def put_back(self, request: RequestState) -> None:
        """Return a request to the head, or if it never ran, to its old place."""
        if request.resumes and request.suspicion.trial_tokens:
            self.suspects[request] = None
        elif request.resumes:
            self._return(request)
        else:
            self.fair.put_back(request, request.lane, attrgetter("arrival"))
        self._count(request, 1)

    def remove(self, request: RequestState) -> None:
        self._take_out(request)
        self._count(request, -1)

    def set_aside(self, request: RequestState) -> bool:
        if has_place := len(self.aside) + len(self._woken) - (request in self._woken) < _MOST_ASIDE:
            self._take_out(request)
            insort(self.aside, request, key=attrgetter("arrival"))
        return has_place

    def bind(self, request: RequestState, precision: str) -> None:
        self._take_out(request)
        self.bound.setdefault(precision, {})[request] = None

    def wake(self, capacity: AdapterCapacity) -> None:
        """Return to the head of the queue those whose adapter now has a slot on this replica."""
        for request in self.aside.copy():
            if (adapter := request.work.adapter) and capacity.fits(adapter.digest):
                capacity = capacity.after(adapter.digest)
                self.aside.remove(request)
                self._woken.add(request)
                self._return(request)

    def park(self, request: RequestState, replica_id: str) -> None:
        self._take_out(request)
        self._parked_for[request] = replica_id
        self.parked.setdefault(replica_id, {})[request] = None

    def unpark(self, request: RequestState, now_s: float) -> None:
        """The time that it was parked does not count towards a time-out."""
        self._take_out(request)
        request.waiting_since_s, self.earliest_s = now_s, min(self.earliest_s, now_s)
        self._woken.add(request)
        self._return(request)

    def head(self) -> RequestState | None:
        new = self.fair.head()
        if not self._returned or (new and new.priority > self._returned[0].priority):
            return new
        return self._returned[0]

    def foremost(self) -> list[RequestState]:
        """Those that may have waited the longest."""
        return [*self.fair.oldest_of_each_key(), *self._returned.ranks, *self.suspects, *self.aside]

    def _take_out(self, request: RequestState) -> None:
        if request in self._returned.ranks:
            self._returned.discard(request)
            self._woken.discard(request)
        elif (replica_id := self._parked_for.pop(request, None)) is not None:
            del self.parked[replica_id][request]
            if not self.parked[replica_id]:
                del self.parked[replica_id]
        elif request in self.bound.get(precision := request.precision or "", ()):
            del self.bound[precision][request]
        elif self.aside and request in self.aside:
            self.aside.remove(request)
        elif request.resumes:
            del self.suspects[request]
        else:
            self.fair.remove(request)

    def _return(self, request: RequestState) -> None:
        self._returned.put(request, (-request.priority, request in self._woken))

    def _count(self, request: RequestState, sign: int) -> None:
        tokens = sign * request.tokens
        self.requests += sign
        self.paused += sign * bool(request.output_ids)
        self.earliest_s = min(self.earliest_s, request.waiting_since_s)
        self.prompt_tokens += tokens
        self.kv_tokens += tokens + sign * request.headroom_tokens
        self.charged_tokens += sign * request.charged_prompt_tokens
        request.lane.waiting_tokens += sign * request.charged_prompt_tokens * (not request.resumes)
        self.prefixes.count(request.prefix_keys, sign)


class Backlog:
    """Preemptible work waits apart, so it never takes a live request's place."""

    def __init__(self) -> None:
        self.queues = self.live, self.due, self._preemptible = RequestQueue(), RequestQueue(), RequestQueue()
        self._by_urgency = {"live": self.live, "due": self.due, "preemptible": self._preemptible}

    def __len__(self) -> int:
        return self.live.requests + self.due.requests + self._preemptible.requests

    def queue_of(self, ticket: Ticket) -> RequestQueue:
        return self._by_urgency[ticket.urgency]

    def head(self) -> RequestState | None:
        for queue in self.queues:
            if queue.requests and (request := queue.head()) is not None:
                return request
        return None

    def check(self, model: str, key_name: str, share: Share, limits: Limits) -> None:
        """Raises if the live queue has no place for the key's next request, however short it is."""
        lane = self.live.fair.lane(key_name, share.weight, share.priority)
        if len(self.live) >= limits.queue_requests and self.live.fair.displaced_by(lane) is None:
            raise QueueFull(f"{_too_many(len(self.live), model, limits)} {_REMEDY}")

    def displaced_by(self, request: RequestState, limits: Limits) -> tuple[RequestState, QueueFull] | None:
        """In a full queue, the request that must go before this one can wait. Raises if there is none."""
        work, lane = request.work, request.lane
        queue, tokens = self.queue_of(request.ticket), request.charged_prompt_tokens
        # One key's flood must not shut the others out.
        if len(queue) >= limits.queue_requests:
            displaced = queue.fair.displaced_by(lane)
            full = _too_many(len(queue), work.model, limits)
        elif tokens and len(queue) and queue.charged_tokens + tokens > limits.queue_tokens:
            displaced = queue.fair.displaced_by(lane, tokens=tokens)
            full = f"{queue.charged_tokens} prompt tokens are waiting for '{work.model}', {tokens} more have "
            full += f"come, and the limit is {limits.queue_tokens} (queue_tokens)."
        else:
            return None
        refusal = QueueFull(f"{full} {_REMEDY}")
        if displaced is None:
            raise refusal
        return displaced, refusal

    def kv_tokens(self, capacity: Capacity) -> int:
        """The KV cache that the waiting live and due requests would take."""
        queues = (self.live, self.due)
        tokens = sum(
            each.kv_tokens - capacity.prefix_cache * each.prefixes.repeated_tokens for each in queues
        )
        return min(tokens, (capacity.request_kv_tokens or tokens) * sum(map(len, queues)))


def _too_many(requests: int, model: str, limits: Limits) -> str:
    limit = f"{limits.queue_requests} (queue_requests)"
    return f"{requests} requests are waiting for '{model}', and the limit is {limit}."
