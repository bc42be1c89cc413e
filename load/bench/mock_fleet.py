"""The server's scheduler before replicas that are only numbers, so that its own time can be told apart."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from time import thread_time
from typing import Any, NamedTuple

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.backend import Ticket
from serve_app.core.engine import Capacity
from serve_app.core.errors import QueueFull
from serve_app.core.events import Event
from serve_app.core.request import Request
from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.gateway.scheduler.scheduler import Scheduler
from serve_app.policy.capacity import PREFILL_STEPS, FreeCapacity
from serve_app.policy.prefixes import prefix_keys
from serve_app.protocol.heartbeats import Contact
from serve_app.protocol.messages import Assignment, Cancellation, Report, Turn

STATES = ("idle", "half full", "nearly full", "short of KV cache", "backlog", "full queue")
"""In the middle two, one replica in ten has capacity. In the last two, every key has a request waiting."""

_CAPACITY = Capacity(slots=16, kv_tokens=32_768, prefill_tokens=2048, prefix_cache=True)
_SYSTEM_PROMPT = list(range(256))  # every replica caches it
_OWN_TOKENS = 768


class Costs(NamedTuple):
    request_us: float  # its arrival, its acceptance and its end
    report_us: float  # of one token, with its share of the gateway's timers


@dataclass
class _Replica:
    id: str
    running: int
    kv_tokens: int = _CAPACITY.kv_tokens // 2
    streams: list[int] = field(default_factory=list)


class MockFleet:
    def __init__(self, state: str, replicas: int, keys: int) -> None:
        self._random, self._keys, self._state = Random(0), keys, state
        self._waits = state in ("backlog", "full queue")
        settings = Settings.model_validate({"models": [{"model": "sim", "engine": "simulated"}]})
        self._fingerprint = settings.models[0].fingerprint
        limits = {"queue_requests": keys if state == "full queue" else 2 * keys, "queue_tokens": 2**40}
        limits["queue_wait_s"] = 1  # so that the timers look for late requests. The clock stands still.
        live = LiveSettings.model_validate({"limits": limits})
        self._scheduler = Scheduler(settings, live, Contact("0"), self._send, lambda: 0.0)
        self._dispatcher, self._share = self._scheduler._pools["sim"].dispatcher, live.share_of("")
        self._sent: deque[tuple[_Replica, int]] = deque()
        self._spent_s, self._arrivals = 0.0, 0
        self._replicas = {str(number): _Replica(str(number), 0) for number in range(replicas)}
        self._chats: list[list[int]] = []
        for replica in self._replicas.values():
            self._fill_cache(replica)
        for _ in range(0 if state == "idle" else replicas):
            self._arrive([0])
            self._accept()
        for number, replica in enumerate(self._replicas.values()):
            self._crowd(replica, has_capacity=number % 10 == 0)
        for _ in range(keys):
            # Every key is known, also where none waits.
            request = self._arrive(self._prompt() if self._waits else [0])
            if request and not self._waits:
                self._dispatcher.withdraw(request)
                self._report(self._sent.popleft()[0])

    def measure(self, rule: str, requests: int) -> Costs:
        self._scheduler.configure(self._scheduler.live().model_copy(update={"routing": rule}))
        self._spent_s = 0.0
        for _ in range(requests):
            self._one_request()
        request_s, self._spent_s, reports = self._spent_s / requests, 0.0, 0
        while reports < 4 * requests:
            # As if no replica reported between heartbeats, which gives the timers their largest share.
            for replica in self._replicas.values():
                replica.kv_tokens ^= 16
                self._report(replica, results=[(number, Event([1])) for number in replica.streams[:1]])
            self._timed(self._scheduler.tick)
            reports += len(self._replicas)
        return Costs(1e6 * request_s, 1e6 * self._spent_s / reports)

    def _one_request(self) -> None:
        if self._waits:
            replica = self._replicas[str(self._random.randrange(len(self._replicas)))]
            self._finish(replica)
            self._accept()
        self._arrive(self._prompt())
        if self._state == "full queue":
            self._arrive([0])  # one too many
        if not self._waits:
            self._finish(self._accept())

    def _prompt(self) -> list[int]:
        """Half go on from a chat that one replica caches."""
        new = [self._random.getrandbits(16)] * _OWN_TOKENS
        return _SYSTEM_PROMPT + (self._random.choice(self._chats) if self._random.random() < 0.5 else new)

    def _fill_cache(self, replica: _Replica) -> None:
        self._chats += (chats := [[self._random.getrandbits(30)] * _OWN_TOKENS for _ in range(2)])
        stale = [self._random.getrandbits(63) for _ in range(_CAPACITY.kv_tokens // 256)]
        fresh = [prefix_keys(_request(_SYSTEM_PROMPT + chat)) for chat in chats]
        self._report(replica, turns=[Turn(keys, "") for keys in (stale, *fresh)])

    def _crowd(self, replica: _Replica, *, has_capacity: bool) -> None:
        """Other gateways' requests make up the rest."""
        if self._state == "nearly full" or self._waits:
            replica.running = _CAPACITY.slots - (has_capacity and not self._waits)
        elif self._state == "half full":
            replica.running = self._random.randint(6, 10)
        elif self._state == "short of KV cache":  # and the lightest replicas are those that cannot take it
            replica.running, replica.kv_tokens = (12, 4096) if has_capacity else (4, 8)
        self._report(replica)

    def _arrive(self, prompt_ids: list[int]) -> RequestState | None:
        self._arrivals += 1
        work, ticket = _request(prompt_ids), Ticket(str(self._arrivals % self._keys), len(prompt_ids))
        with suppress(QueueFull):
            request: RequestState = self._timed(self._dispatcher.submit, work, ticket, self._share)
            return request
        return None

    def _accept(self) -> _Replica:
        replica, number = self._sent.popleft()
        replica.running += 1
        replica.streams.append(number)
        self._report(replica, accepted=[number])
        return replica

    def _finish(self, replica: _Replica) -> None:
        replica.running -= 1
        self._report(replica, results=[(replica.streams.pop(), Event([1], "length"))])

    def _report(self, replica: _Replica, **news: Any) -> None:
        running, prefill_tokens = replica.running, PREFILL_STEPS * _CAPACITY.prefill_tokens
        free = FreeCapacity(running, _CAPACITY.slots - running, replica.kv_tokens, prefill_tokens)
        head = (replica.id, "sim", self._fingerprint, _CAPACITY, free, running, 0.0, True)
        news = {"accepted": [], "results": [], "endings": [], **news}
        self._timed(self._scheduler.hear, Report(*head, **news))

    def _send(self, replica_id: str, message: Assignment | Cancellation) -> None:
        if isinstance(message, Assignment):
            self._sent.append((self._replicas[replica_id], message.attempt))

    def _timed(self, call: Callable[..., Any], *arguments: Any) -> Any:
        start = thread_time()
        try:
            return call(*arguments)
        finally:
            self._spent_s += thread_time() - start


def _request(prompt_ids: list[int]) -> Request:
    return Request(model="sim", prompt_ids=prompt_ids, max_tokens=100)
