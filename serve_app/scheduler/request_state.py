"""One generation inside the gateway, from the queue to its end, over any number of replicas."""

import asyncio
import itertools
from copy import copy
from typing import Literal

from msgspec.structs import replace

from serve_app.core.engine import Capacity
from serve_app.core.errors import ForebayError
from serve_app.core.events import Event, Result
from serve_app.core.request import Request, Work
from serve_app.policy.capacity import HEADROOM_TOKENS, PATIENCE, PATIENCE_STEPS, Need
from serve_app.policy.fair_queue import Lane
from serve_app.scheduler.coalescer import Coalescer
from serve_app.scheduler.quarantine import Suspicion

_arrivals = itertools.count()
# How often a spare prompt makes way for live ones before it insists, or it might never be computed.
_PATIENCE, _PATIENCE_WITH_CACHE = 3, 64  # a prefix cache keeps what was computed so far

State = Literal["queued", "sent", "running", "over"]
"""A replica's acceptance makes `sent` into `running`. A refusal or a migration leads back to `queued`."""


class RequestState:
    """Only its `Dispatcher` writes it. The client's task only calls `take` and `pace`."""

    def __init__(self, work: Work, lane: "Lane[RequestState]", now_s: float, keys: list[int]) -> None:
        self.work, self.lane, self.waiting_since_s = work, lane, now_s
        self.state: State = "queued"
        self.replica_id = ""  # where it is sent or running
        self.attempt = 0  # and under which number
        self.started = False  # some replica has accepted it
        self.arrival = next(_arrivals)
        self.prefix_keys = keys
        self.common_tokens = 0  # the prefix that most replicas cached at the last search
        self.is_demand = not work.origin.spare or work.origin.due
        self.idle_yields = 0  # attempts in a row that made way before their first token
        self.suspicion = Suspicion()
        # Every token received, read by the client or not. The next attempt continues after them.
        self.output_ids = list(work.delivered_ids) if isinstance(work, Request) else []
        self._inherited_tokens = len(self.output_ids)
        self._unread: Result | None = None
        self._error: ForebayError | None = None
        self._coalescer: Coalescer | None = None
        self._tap = work.origin.tap
        self._reader: asyncio.Future[None] | None = None

    @property
    def tokens(self) -> int:
        return len(self.work.prompt_ids) + len(self.output_ids)

    @property
    def used_tokens(self) -> int:
        return self.started * (self.tokens - self._inherited_tokens)

    @property
    def headroom_tokens(self) -> int:
        left = self.work.max_tokens - len(self.output_ids) if isinstance(self.work, Request) else 0
        return min(left, HEADROOM_TOKENS)

    def need(self, cached_tokens: int, shared_tokens: int, capacity: Capacity) -> Need:
        """Cached tokens take no prefill. Only those that a running request shares take no KV cache."""
        tokens, headroom_tokens = self.tokens, self.headroom_tokens
        kv_tokens = tokens - shared_tokens
        if capacity.request_kv_tokens:
            kv_tokens = min(kv_tokens, max(capacity.request_kv_tokens - headroom_tokens, 0))
        insistent = self.idle_yields >= (_PATIENCE_WITH_CACHE if capacity.prefix_cache else _PATIENCE)
        prefill_tokens, trial_tokens = tokens - cached_tokens or 1, self.suspicion.trial_tokens
        rare_tokens = max(cached_tokens - self.common_tokens, 0)
        patience_tokens = min(PATIENCE * rare_tokens, PATIENCE_STEPS * capacity.prefill_tokens)
        return Need(
            prefill_tokens,
            kv_tokens,
            headroom_tokens,
            trial_tokens,
            self.work.origin.spare,
            insistent,
            patience_tokens,
        )

    def remaining_work(self) -> Work:
        work = replace(self.work, origin=replace(self.work.origin, trail=None, tap=None))
        return replace(work, delivered_ids=list(self.output_ids)) if isinstance(work, Request) else work

    def put(self, result: Result) -> None:
        """Never waits: what a slow reader has not taken merges into one event."""
        self.output_ids += result.token_ids
        if (unread := self._unread) is None:
            self._unread = result
            if self._coalescer is None or result.finish:
                self._wake()
            else:
                self._coalescer.wake_in_turn(self._hand_over)
            return
        assert isinstance(unread, Event) and isinstance(result, Event)
        unread.token_ids += result.token_ids
        unread.finish = result.finish
        if unread.logprobs is not None and result.logprobs:
            unread.logprobs += result.logprobs
        if result.finish:
            self._wake()

    def pace(self, coalescer: Coalescer) -> None:
        self._coalescer = coalescer

    def fail(self, error: ForebayError) -> None:
        self.state, self._error = "over", error
        self._wake()

    async def take(self) -> Result:
        while (result := self._unread) is None:
            if self._error is not None:
                # A copy, since the traceback holds this request and a cycle would wait for a full collection.
                raise copy(self._error)
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        self._unread = None
        return result

    def _hand_over(self) -> None:
        """A reader that waits has dealt with all earlier events, so the tap keeps their order."""
        if (reader := self._reader) is None or reader.done() or (result := self._unread) is None:
            return
        try:
            if self._tap is not None and not result.finish and self._tap(result):
                self._unread = None
            else:
                reader.set_result(None)
        except Exception as error:  # it is this request's alone, and the coalescer has others to serve
            reader.set_exception(error)

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
