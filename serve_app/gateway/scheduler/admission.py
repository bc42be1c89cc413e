"""Admitting a client request under its key's limits, which the controller holds for all gateways.

One call at a time carries every start and end that has come up since the last.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from copy import copy
from dataclasses import replace

from serve_app.config.live import Share
from serve_app.core.backend import Ticket
from serve_app.core.errors import RateLimited
from serve_app.core.status import Quota
from serve_app.policy.allowance import Entry, KeyLedger, KeyLimits, Use, Verdict

AskController = Callable[[str, list[Entry]], Awaitable[list[Verdict] | None]]

_ANSWER_S = 2
_AWAY_S = 5  # how long a controller that gave no answer is not asked
_MAX_UNSETTLED = 100_000


class Admission:
    def __init__(
        self,
        gateway_id: str,
        ask: AskController | None,
        gateways: Callable[[], int],
        clock: Callable[[], float],
    ) -> None:
        self._gateway_id, self._ask, self._gateways, self._clock = gateway_id, ask, gateways, clock
        self._ledger = KeyLedger()
        self._uses: dict[str, Use] = {}  # each key's, as last heard
        self._outbox: list[tuple[Entry, asyncio.Future[Verdict] | None]] = []
        self._unsettled: deque[Entry] = deque(maxlen=_MAX_UNSETTLED)  # the controller may not have these
        self._away_until_s = 0.0
        self._numbers = itertools.count()
        self._exchange: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def admit(self, ticket: Ticket, share: Share) -> AsyncIterator[None]:
        """Reserve all that the request may use, and afterwards charge what it did use."""
        # Preemptible work is free until replicas are added for it.
        if not any(limits := _limits_of(share)) or ticket.urgency == "preemptible":
            yield
            return
        tokens = ticket.prompt_tokens + ticket.reply_tokens
        entry = Entry("admit", next(self._numbers), ticket.key_name, limits, tokens)
        answer: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._outbox.append((entry, answer))
        self.flush()
        try:
            if (verdict := await asyncio.shield(answer)).refusal:
                raise RateLimited(verdict.refusal, verdict.retry_after_s)
            yield
        finally:
            self._outbox.append((replace(entry, kind="settle", tokens=ticket.used_tokens), None))
            self.flush()

    def quota(self, key_name: str, share: Share) -> Quota:
        use, limits = copy(self._uses.get(key_name) or Use()), _limits_of(share)
        use.advance(limits, self._clock())
        return use.quota(limits)

    def flush(self) -> None:
        if (self._outbox or self._unsettled) and (self._exchange is None or self._exchange.done()):
            self._exchange = asyncio.create_task(self._exchange_all())

    async def _exchange_all(self) -> None:
        while True:
            batch, self._outbox = self._outbox, []
            verdicts = await self._ask_controller([entry for entry, _ in batch])
            for number, (entry, answer) in enumerate(batch):
                verdict = self._follow(entry, verdicts[number]) if verdicts else self._decide(entry)
                self._uses[entry.key_name] = replace(verdict.use, at_s=self._clock())
                if answer is not None:
                    answer.set_result(verdict)
            if not self._outbox:
                return

    async def _ask_controller(self, entries: list[Entry]) -> list[Verdict] | None:
        if self._ask is None:
            return None
        if self._clock() >= self._away_until_s:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_S):
                    verdicts = await self._ask(self._gateway_id, [*self._unsettled, *entries])
                if verdicts is not None:
                    self._unsettled.clear()
                    return verdicts[len(verdicts) - len(entries) :]
            self._away_until_s = self._clock() + _AWAY_S
        self._unsettled += (entry for entry in entries if entry.kind == "settle")
        return None

    def _follow(self, entry: Entry, verdict: Verdict) -> Verdict:
        """Copy the controller's verdict into this gateway's ledger, for when the controller is away."""
        if not verdict.refusal:
            self._ledger.apply(self._gateway_id, entry, self._clock(), check=False)
        return verdict

    def _decide(self, entry: Entry) -> Verdict:
        """With no word from the controller, each gateway allows an equal part."""
        part = KeyLimits(*(limit and limit / self._gateways() for limit in entry.limits))
        return self._ledger.apply(self._gateway_id, replace(entry, limits=part), self._clock())


def _limits_of(share: Share) -> KeyLimits:
    return KeyLimits(share.max_concurrent_requests, share.requests_per_minute, share.tokens_per_minute)
