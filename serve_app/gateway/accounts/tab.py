"""What one request uses, on its way to the ledger. It polls the frontend's counts, so a token is free."""

import hashlib
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from operator import sub
from typing import Any

from serve_app.core.backend import Ticket
from serve_app.core.errors import Forbidden
from serve_app.gateway.accounts.block import OTHER_USERS
from serve_app.gateway.accounts.counts import NOTHING, Amount, Counts
from serve_app.gateway.accounts.ledger import Ledger

_USER_BYTES = 64
_UNGUARDED = nullcontext()


class Tab:
    """Whoever opens one closes it: the gate for an HTTP request, and an attempt for stored work.

    A live request is charged as it goes. Stored work may be done over, so it is charged only for what has
    been stored, and `charged` begins as what earlier attempts were charged for.
    """

    user = model = base_model = kind = ""
    revocable = False  # whether a stored key made this live request
    _earlier_gpu_s = 0.0  # of its tickets but the last
    _ticket: Ticket | None = None
    _reserved: Amount | None = None

    def __init__(
        self,
        ledger: Ledger,
        key_name: str = "",
        *,
        live: bool = True,
        batch: bool = False,
        charged: Counts = NOTHING,
    ) -> None:
        self.ledger, self.key_name, self.live, self._batch = ledger, key_name, live, "batch" if batch else ""
        self._charged, self._earlier = charged, charged
        self.meters: list[Callable[[], Counts]] = []

    def name_user(self, body: Mapping[str, Any]) -> None:
        """From OpenAI's two fields or Anthropic's. A long name keeps its start and a digest of the whole."""
        user = body.get("user") or body.get("safety_identifier")
        if not user and isinstance(metadata := body.get("metadata"), dict):
            user = metadata.get("user_id")
        if user and type(user) in (str, int):
            self.user = str(user)
            if len(raw := self.user.encode()) > _USER_BYTES or user == OTHER_USERS:
                start = raw[: _USER_BYTES - 13].decode(errors="ignore")
                self.user = f"{start}~{hashlib.sha256(raw).hexdigest()[:12]}"

    def admit(self, ticket: Ticket, sequences: int) -> AbstractAsyncContextManager[None]:
        """Hold the ticket's prompts and choices to the key's budgets, and end them if the key is revoked."""
        if self._ticket is not None:
            self._earlier_gpu_s += self._ticket.gpu_s
        self._ticket, ledger = ticket, self.ledger
        if self.live:
            ledger.streams.add(self)
        # Work that its client has part of was admitted before, and is finished.
        has_budget = ledger.live().share_of(self.key_name).has_budget and not self._earlier.requests
        return self._guarded(ticket, sequences, has_budget) if has_budget or self.revocable else _UNGUARDED

    def used(self) -> Counts:
        if len(self.meters) == 1:
            used = self.meters[0]()
        else:
            used = Counts(*map(sum, zip(*(meter() for meter in self.meters), strict=True)))
        if not self._earlier.requests:
            return used
        # A resumed reply reports what the cache held when it first ran.
        return used._replace(cached_tokens=self._earlier.cached_tokens) if used.requests else self._earlier

    def charge(self, used: Counts | None = None, errors: int = 0, gpu_s: float = 0) -> None:
        """Bring the ledger up to `used`, which by default is all so far."""
        ledger, used = self.ledger, used or self.used()
        if not (gpu_s or errors or used != self._charged):
            return
        new = used if self._charged is NOTHING else Counts(*map(sub, used, self._charged))
        self._charged = used
        labels = self.key_name, self.model, self.kind, self._batch, self.user
        ledger.add(labels, self.base_model, (errors, gpu_s, *new))
        if (reserved := self._reserved) is not None:
            ledger.add_up()  # so that it is spent by the time that it is no longer reserved
            amount = new.amount(ledger.price_of(self.model, self.base_model))
            freed = min(reserved[0], amount[0]), min(reserved[1], amount[1])
            self._reserved = reserved[0] - freed[0], reserved[1] - freed[1]
            ledger.budgets.release(self.key_name, freed, ends=False)

    def close(self, *, failed: bool = False, delivered: bool = True) -> None:
        """Unless it was `delivered`, what has not been charged yet never is. GPU time always is."""
        if self.model:
            gpu_s = self._earlier_gpu_s + self._ticket.gpu_s if self._ticket else 0
            self.charge(None if delivered else self._charged, int(failed), gpu_s)
            self.ledger.streams.discard(self)
            self._release()
            self._ticket, self._earlier_gpu_s, self._charged, self.meters = None, 0, NOTHING, []

    @asynccontextmanager
    async def _guarded(self, ticket: Ticket, sequences: int, has_budget: bool) -> AsyncIterator[None]:
        async with self.ledger.keys.until_revoked(self.key_name) if self.revocable else _UNGUARDED:
            if has_budget:
                await self._reserve(ticket, sequences)
            yield

    async def _reserve(self, ticket: Ticket, sequences: int) -> None:
        ledger, key_name = self.ledger, self.key_name
        share, price = ledger.live().share_of(key_name), ledger.price_of(self.model, self.base_model)
        if price and price.minute and not price.input and self.kind != "transcribe":
            price = None  # it is only for minutes of sound
        if price is None and not (share.cost_per_day is None and share.cost_per_month is None):
            raise Forbidden(
                f"The key '{key_name}' has a budget in money, and the model '{self.model}' has no price. "
                "Its operator must list it under 'prices' in the Gateway's user_config."
            )
        self._release()
        most = Counts(1, ticket.prompt_tokens, 0, ticket.reply_tokens, ticket.audio_s).amount(price)
        # One sequence may pass the budget, or a request with no max_tokens could never use it up.
        least = most[0] * (1 - 1 / sequences), most[1] * (1 - 1 / sequences)
        await ledger.learn_spending(key_name)
        await ledger.budgets.reserve(
            key_name, lambda: ledger.live().share_of(key_name), most, least, ledger.live().limits
        )
        self._reserved = most

    def _release(self) -> None:
        if self._reserved is not None:
            self.ledger.budgets.release(self.key_name, self._reserved, ends=True)
            self._reserved = None


current_tab: ContextVar[Tab | None] = ContextVar("tab", default=None)
"""The tab of the request that this task serves, so that no API format need know of the ledger."""


def on_tab(ticket: Ticket, sequences: int) -> AbstractAsyncContextManager[None]:
    return tab.admit(ticket, sequences) if (tab := current_tab.get()) else _UNGUARDED
