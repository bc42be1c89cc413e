"""What each key has spent today and this month, and whether it may start another request.

An open request reserves all that it may use, and the next waits while the rest of a budget is reserved.
Gateways hear of each other through the store once a second, so in between each takes only an equal part.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from serve_app.config.live import Limits, Share
from serve_app.core.errors import InsufficientQuota, RateLimited, Unavailable
from serve_app.gateway.accounts.counts import Amount
from serve_app.gateway.accounts.periods import DAY_S, Period, Width, spelt

BUDGETS: dict[str, tuple[Width, int]] = {
    # Months come first, so that a refusal gives the later time when both have run out.
    "tokens_per_month": ("1mo", 0),
    "cost_per_month": ("1mo", 1),
    "tokens_per_day": ("1d", 0),
    "cost_per_day": ("1d", 1),
}
"""Each setting's period, and its place in an `Amount`."""

_WATCHED_S = 60
_NOTHING: Amount = (0, 0)


@lru_cache(maxsize=2**14)
def spent_fields(day: int, key_name: str) -> tuple[str, ...]:
    """Where the store sums the key's spending, for each of `BUDGETS`."""
    periods = (Period.at(width, day * DAY_S) for width, _ in BUDGETS.values())
    return tuple(f"{period.name}/{name}/{key_name}" for period, name in zip(periods, BUDGETS, strict=True))


def spender_in(spent_field: str) -> str:
    return spent_field.split("/", 3)[3]


@dataclass(slots=True)
class _Purse:
    """One key with a budget, while this gateway has its requests."""

    used_at: float
    is_current: bool = False  # its spending has been read since it became busy
    open_requests: int = 0
    waiting: int = 0
    reserved: list[float] = field(default_factory=lambda: [0, 0])
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Budgets:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.gateways = 1
        self.store_is_down = False
        self.unwritten: defaultdict[str, float] = defaultdict(float)  # this gateway's spending, by field
        self._written: dict[str, float] = {}  # every gateway's, as last read
        self._reserved_elsewhere: Mapping[str, Amount] = {}
        self._purses: dict[str, _Purse] = {}

    def fields_of(self, key_name: str) -> tuple[str, ...]:
        return spent_fields(int(self._clock() // DAY_S), key_name)

    def spent(self, key_name: str) -> dict[str, float]:
        """Against each of `BUDGETS`, whether the key has it or not."""
        sums = (self._written.get(at, 0) + self.unwritten.get(at, 0) for at in self.fields_of(key_name))
        return {name: round(total, 10) for name, total in zip(BUDGETS, sums, strict=True)}

    def spend(self, key_name: str, amount: Amount) -> None:
        for at, (_, unit) in zip(self.fields_of(key_name), BUDGETS.values(), strict=True):
            if amount[unit]:
                self.unwritten[at] += amount[unit]

    def watch(self, key_name: str) -> bool:
        """Have the key's spending read every second from now on. False until it has been."""
        if (purse := self._purses.get(key_name)) is None:
            purse = self._purses[key_name] = _Purse(0)
        purse.used_at = self._clock()
        return purse.is_current

    def check(self, key_name: str, share: Share, least: Amount = _NOTHING) -> None:
        """Refuse a key that has no more than `least` left of any budget."""
        for name, spent in self.spent(key_name).items():
            width, unit = BUDGETS[name]
            if (limit := getattr(share, name)) is not None and spent + least[unit] >= limit:
                lifts_at = Period.at(width, now := self._clock()).end
                remedy = (
                    "" if spent >= limit else " This request may use more: lower max_tokens, or split it."
                )
                raise InsufficientQuota(
                    f"The key '{key_name}' has used {spent:.12g} of its budget of {limit:.12g} ({name}). "
                    f"The budget starts again at {spelt(lifts_at)}.{remedy}",
                    lifts_at - now,
                )

    async def reserve(
        self, key_name: str, share: Callable[[], Share], most: Amount, least: Amount, limits: Limits
    ) -> None:
        """Wait until more than `least` is free, and reserve `most`. Follow it with `release`."""
        self.watch(key_name)
        purse = self._purses[key_name]
        purse.waiting += 1
        try:
            if purse.waiting > limits.queue_requests:
                raise TimeoutError
            async with asyncio.timeout(limits.queue_wait_s), purse.turn:
                while not self._has_room(key_name, share(), purse, least):
                    if self.store_is_down and not purse.open_requests:
                        raise Unavailable(
                            f"The store is down, and this gateway has used its part of the budget of the "
                            f"key '{key_name}'. Try again."
                        )
                    purse.changed.clear()
                    await purse.changed.wait()
        except TimeoutError:
            raise RateLimited(
                f"The open requests of the key '{key_name}' may use all that is left of its budget. "
                "Retry when they have finished, or give them a lower max_tokens."
            ) from None
        finally:
            purse.waiting -= 1
        purse.open_requests += 1
        purse.reserved = [purse.reserved[0] + most[0], purse.reserved[1] + most[1]]

    def release(self, key_name: str, amount: Amount, *, ends: bool) -> None:
        purse = self._purses[key_name]
        purse.open_requests -= ends
        left = [purse.reserved[0] - amount[0], purse.reserved[1] - amount[1]]
        purse.reserved = left if purse.open_requests else [0, 0]
        purse.changed.set()

    def reservations(self) -> dict[str, list[float]]:
        return {name: purse.reserved for name, purse in self._purses.items() if purse.open_requests}

    def watched(self) -> list[str]:
        """The keys whose spending should be read. Those that have gone quiet are forgotten."""
        since = self._clock() - _WATCHED_S
        self._purses = {
            name: purse
            for name, purse in self._purses.items()
            if purse.open_requests or purse.waiting or purse.used_at > since
        }
        return list(self._purses)

    def wrote(self, sums: Mapping[str, float]) -> None:
        for at, amount in sums.items():
            self._written[at] = self._written.get(at, 0) + amount
            if left := self.unwritten.pop(at) - amount:
                self.unwritten[at] = left

    def hear(
        self, key_names: Iterable[str], written: Mapping[str, float], others: Mapping[str, Amount]
    ) -> None:
        self._written.update(written)
        self._reserved_elsewhere = others
        for name in self._purses.keys() & key_names:
            self._purses[name].is_current = True

    def wake(self) -> None:
        """Have waiting requests look again, since spending, a budget or the day may have changed."""
        for purse in self._purses.values():
            purse.changed.set()

    def forget_ended_periods(self) -> None:
        now = self._clock()
        current = tuple(f"{Period.at(width, now).name}/" for width, _ in BUDGETS.values())
        self._written = {at: amount for at, amount in self._written.items() if at.startswith(current)}

    def _has_room(self, key_name: str, share: Share, purse: _Purse, least: Amount) -> bool:
        self.check(key_name, share, least)
        elsewhere = self._reserved_elsewhere.get(key_name, _NOTHING)
        for at, (name, (_, unit)) in zip(self.fields_of(key_name), BUDGETS.items(), strict=True):
            if (limit := getattr(share, name)) is not None:
                free = limit - self._written.get(at, 0) - elsewhere[unit] - least[unit]
                if (self.unwritten.get(at, 0) + purse.reserved[unit]) * self.gateways >= free:
                    return False
        return True
