"""One generation inside the gateway, from the queue to its end, over any number of replicas."""

import asyncio
import itertools
from collections.abc import Callable
from contextvars import Context
from copy import copy
from typing import Any, Literal

from msgspec.structs import replace

from serve_app.core.backend import Ticket
from serve_app.core.engine import Capacity
from serve_app.core.errors import ForebayError
from serve_app.core.events import Event, Result
from serve_app.core.request import Request, Work
from serve_app.gateway.scheduler.quarantine import Suspicion
from serve_app.policy.capacity import HEADROOM_TOKENS, MOST_PREEMPTIONS, PATIENCE, PATIENCE_STEPS, Need
from serve_app.policy.fair_queue import Lane

_arrivals = itertools.count()
# How often a preemptible prompt makes way for live ones before it insists, or it might never be computed.
_MOST_YIELDS, _MOST_YIELDS_WITH_CACHE = 3, 64  # a prefix cache keeps what was computed so far
_BURST_S = 0.05  # how much unused time the coalescer may save up
_FRAMES_OF_A_REQUEST = 40  # taking a request in costs as much as sending so many frames
_LONGEST_YIELD_S = 0.1
# Beyond this share of its limit, a gateway spaces each stream's frames, but by no more than a usual step.
_EAGER_SHARE, _SPACING_S = 0.25, 0.025

State = Literal["queued", "sent", "running", "over"]
"""A replica's acceptance makes `sent` into `running`. A refusal or a migration leads back to `queued`."""


class RequestState:
    """Only its `Dispatcher` writes it. The client's task only calls `deliver`."""

    def __init__(self, work: Work, ticket: Ticket, lane: "Lane[RequestState]", now_s: float) -> None:
        self.work, self.ticket, self.lane, self.waiting_since_s = work, ticket, lane, now_s
        self.preemptible = ticket.urgency != "live"
        self.priority = lane.priority
        self.is_demand = ticket.urgency != "preemptible"  # the autoscaler adds replicas for it
        # Its key is charged for a prompt once, however many choices, beams and stages run it.
        uncharged_tokens = ticket.prompt_tokens - ticket.queued_prompt_tokens
        self.charged_prompt_tokens = min(work.input_tokens, uncharged_tokens)
        ticket.queued_prompt_tokens += self.charged_prompt_tokens
        self.promised_tokens = 0  # what it adds to `lane.promised_tokens` while it is on a replica
        self.state: State = "queued"
        self.replica_id = ""  # where it is sent or running
        self.attempt = 0  # and under which number
        self.gpu = ""  # the type of the last replica that accepted it
        self.precision: str | None = None  # of the replica that made its first token
        self.started = False  # some replica has accepted it
        self.timed = self.preemptible or ticket.begun  # its first token is counted, or has no target
        self.arrived_s = self.started_s = now_s
        self.prefill_share = 1.0  # its own part of the prompt tokens that its replica had to compute
        self.resumes = ticket.begun and not ticket.stepwise  # then it waits ahead of new requests
        self.arrival = next(_arrivals)
        self.prefix_keys: list[int] = []
        self.common_tokens = 0  # the prefix that most replicas cached at the last search
        self.made_way = False  # it waits because another model or a higher priority took its place
        self.preemptions = 0
        self.repeated_tokens = 0  # of its session's last turn, if room could have been kept since then
        self.parked_s: float | None = None  # when it first waited as a session
        self.has_turn = False  # it has waited long enough as one, or need not wait
        self.preempts_from_s = now_s  # a replica may refuse, so it tries only now and then
        self.idle_yields = 0  # attempts in a row that made way before their first token
        self.suspicion = Suspicion()
        # Every token received, read by the client or not. The next attempt continues after them.
        self.output_ids = list(work.delivered_ids) if isinstance(work, Request) else []
        self._inherited_tokens = len(self.output_ids)
        self._unread: Result | None = None
        self._error: ForebayError | None = None
        self._take: Callable[[Any], bool | None] | None = None
        self._over: asyncio.Future[None] | None = None
        self._coalescer: Coalescer | None = None

    @property
    def tokens(self) -> int:
        return len(self.work.prompt_ids) + len(self.output_ids)

    @property
    def used_tokens(self) -> int:
        return self.started * self.charged_prompt_tokens + len(self.output_ids) - self._inherited_tokens

    @property
    def left_tokens(self) -> int:
        return self.work.max_tokens - len(self.output_ids) if isinstance(self.work, Request) else 0

    @property
    def headroom_tokens(self) -> int:
        return min(self.left_tokens, HEADROOM_TOKENS)

    def need(self, cached_tokens: int, shared_tokens: int, capacity: Capacity) -> Need:
        """Cached tokens take no prefill. Only those that a running request shares take no KV cache."""
        tokens, headroom_tokens = self.tokens, self.headroom_tokens
        kv_tokens = tokens - shared_tokens
        if capacity.request_kv_tokens:
            kv_tokens = min(kv_tokens, max(capacity.request_kv_tokens - headroom_tokens, 0))
        most_yields = _MOST_YIELDS_WITH_CACHE if capacity.prefix_cache else _MOST_YIELDS
        insistent = (
            self.idle_yields >= most_yields if self.preemptible else self.preemptions >= MOST_PREEMPTIONS
        )
        prefill_tokens, trial_tokens = tokens - cached_tokens or 1, self.suspicion.trial_tokens
        rare_tokens = max(cached_tokens - self.common_tokens, 0)
        patience_tokens = min(PATIENCE * rare_tokens, PATIENCE_STEPS * capacity.prefill_tokens)
        return Need(
            prefill_tokens,
            kv_tokens,
            headroom_tokens,
            trial_tokens,
            self.preemptible,
            insistent,
            patience_tokens,
            self.priority,
        )

    def remaining_work(self) -> Work:
        work = self.work
        return replace(work, delivered_ids=list(self.output_ids)) if isinstance(work, Request) else work

    async def deliver(self, take: Callable[[Any], bool | None], coalescer: "Coalescer") -> None:
        """Have `take` called with each result, and sleep until the last or until it returns True."""
        self._take, self._coalescer = take, coalescer
        if isinstance(self.work, Request) and not self.preemptible:
            coalescer.count_request()
        self._over = asyncio.get_running_loop().create_future()
        try:
            await self._over
        finally:
            # An error's traceback holds this request, and a cycle would wait for a full collection.
            self._take = self._over = None
        if self._error is not None:
            raise copy(self._error)

    def put(self, result: Result) -> None:
        """The first result and the last are handed over at once. The others merge until their turn."""
        is_first = len(self.output_ids) == self._inherited_tokens
        self.output_ids += result.token_ids
        if (unread := self._unread) is None:
            self._unread = result
        else:
            assert isinstance(unread, Event) and isinstance(result, Event)
            unread.token_ids += result.token_ids
            unread.finish = result.finish
            if unread.logprobs is not None and result.logprobs:
                unread.logprobs += result.logprobs
        if is_first or result.finish:
            self.hand_over()
        elif unread is None and self._coalescer is not None:
            self._coalescer.add(self)

    def hand_over(self) -> None:
        if (result := self._unread) is None or (take := self._take) is None:
            return
        over, self._unread = self._over, None
        if over is None or over.done():
            return
        try:
            if take(result) or result.finish:
                over.set_result(None)
        except Exception as error:  # it is this request's alone, and the caller has others to serve
            over.set_exception(error)

    def fail(self, error: ForebayError) -> None:
        self.state = "over"
        self.hand_over()
        if self._over is not None and not self._over.done():
            self._error = error
            self._over.set_result(None)


class Coalescer:
    """A limit on how often a gateway hands tokens to its streams. A frame costs ten times what a token does.

    Well below the limit nothing waits. Nearer to it or above it, a stream's tokens gather and share a frame.
    """

    def __init__(self, per_second: Callable[[], int | None]) -> None:
        self._per_second = per_second
        self._due: list[RequestState] = []
        self._free_at_s = self._spaced_until_s = 0.0

    def count_request(self) -> None:
        """In a burst of requests the streams make way, so that first tokens come sooner."""
        if limit := self._per_second():
            now_s = asyncio.get_running_loop().time()
            free_at_s = max(self._free_at_s, now_s - _BURST_S) + _FRAMES_OF_A_REQUEST / limit
            self._free_at_s = max(self._free_at_s, min(free_at_s, now_s + _LONGEST_YIELD_S))

    def add(self, request: RequestState) -> None:
        if not self._due:
            loop = asyncio.get_running_loop()
            wait_s = max(self._free_at_s, self._spaced_until_s) - loop.time()
            loop.call_later(max(wait_s, 0), self._hand_over, loop, context=Context())
        self._due.append(request)

    def _hand_over(self, loop: asyncio.AbstractEventLoop) -> None:
        due, self._due = self._due, []
        if limit := self._per_second():
            self._free_at_s = max(self._free_at_s, loop.time() - _BURST_S) + len(due) / limit
            self._spaced_until_s = loop.time() + min(len(due) / (_EAGER_SHARE * limit), _SPACING_S)
        for request in due:
            request.hand_over()
