"""Keys' limits on open requests, requests a minute and tokens a minute."""

from collections import defaultdict
from collections.abc import Container
from copy import copy
from dataclasses import dataclass
from typing import Literal, NamedTuple

from serve_app.core.status import Quota, RateLimit

_BURST = 1.5
"""Times its tokens a minute that a key may have used and reserved. Most replies end below their bound."""


class KeyLimits(NamedTuple):
    open_requests: float | None
    requests_per_minute: float | None
    tokens_per_minute: float | None


@dataclass(slots=True)
class Entry:
    """One client request's start, with the tokens that it may use, or its end, with those that it did."""

    kind: Literal["admit", "settle"]
    number: int
    key_name: str
    limits: KeyLimits
    tokens: int


@dataclass(slots=True)
class Use:
    """What one key has open, and what it owes. A debt is paid off evenly, a limit's worth in a minute."""

    open_requests: int = 0
    reserved_tokens: int = 0
    owed_requests: float = 0.0
    owed_tokens: float = 0.0
    at_s: float = 0.0

    def advance(self, limits: KeyLimits, now_s: float) -> None:
        minutes, self.at_s = (now_s - self.at_s) / 60, now_s
        _, requests, tokens = limits
        self.owed_requests = max(self.owed_requests - minutes * requests, 0) if requests else 0
        self.owed_tokens = max(self.owed_tokens - minutes * tokens, 0) if tokens else 0

    def quota(self, limits: KeyLimits) -> Quota:
        return Quota(
            _rate_limit(limits.requests_per_minute, self.owed_requests),
            _rate_limit(limits.tokens_per_minute, self.owed_tokens + self.reserved_tokens),
        )


class Verdict(NamedTuple):
    use: Use
    refusal: str | None = None
    retry_after_s: float = 1.0


class KeyLedger:
    """The controller keeps the cluster's. Each gateway keeps one for when the controller is away."""

    def __init__(self) -> None:
        self._uses: defaultdict[str, Use] = defaultdict(Use)
        self._open: defaultdict[str, dict[int, Entry]] = defaultdict(dict)  # by gateway and number

    def apply(self, gateway_id: str, entry: Entry, now_s: float, *, check: bool = True) -> Verdict:
        """Settling twice, or what was never admitted, changes nothing."""
        use, admitted = self._uses[entry.key_name], self._open[gateway_id]
        use.advance(entry.limits, now_s)
        if entry.kind == "admit":
            if check and (refusal := _refusal(use, entry)) is not None:
                return Verdict(copy(use), f"The key '{entry.key_name}' {refusal[0]}", refusal[1])
            self._count(admitted.setdefault(entry.number, copy(entry)), 1)
            use.owed_requests += 1
        elif entry.number in admitted:
            self._count(admitted.pop(entry.number), -1)
            use.owed_tokens += entry.tokens
        return Verdict(copy(use))

    def keep_only(self, gateway_ids: Container[str]) -> None:
        """A gateway's requests end with it."""
        for gateway_id in [id for id in self._open if id not in gateway_ids]:
            for entry in self._open.pop(gateway_id).values():
                self._count(entry, -1)

    def _count(self, entry: Entry, sign: int) -> None:
        use = self._uses[entry.key_name]
        use.open_requests += sign
        use.reserved_tokens += sign * entry.tokens


def _refusal(use: Use, entry: Entry) -> tuple[str, float] | None:
    open_requests, requests, tokens = entry.limits
    if open_requests and use.open_requests >= open_requests:
        return (
            f"has {use.open_requests} requests open, and its limit is {open_requests:.0f} "
            "(max_concurrent_requests). Retry when one has finished."
        ), 1
    if requests and (excess := use.owed_requests + 1 - max(requests, 1)) > 0:
        wait_s = excess * 60 / requests + 1
        return (
            f"has sent its {requests:.0f} requests a minute (requests_per_minute). Retry in {wait_s:.0f} s.",
            wait_s,
        )
    if not tokens:
        return None
    # Alone, a request counts as a minute's worth at most, or one with no max_tokens could never run.
    wanted = entry.tokens if use.reserved_tokens else min(entry.tokens, tokens)
    if use.owed_tokens + use.reserved_tokens < min(tokens, _BURST * tokens - wanted + 1):
        return None
    # What is reserved may come free at any moment, so only the debt sets the wait.
    excess = use.owed_tokens - min(tokens, _BURST * tokens - min(entry.tokens, tokens))
    wait_s = max(excess, 0) * 60 / tokens + 1
    return (
        f"has used {use.owed_tokens:.0f} and reserved {use.reserved_tokens} of its {tokens:.0f} tokens a "
        f"minute (tokens_per_minute), and this request may use {entry.tokens}. Retry in {wait_s:.0f} s, "
        "or lower max_tokens."
    ), wait_s


def _rate_limit(limit: float | None, taken: float) -> RateLimit | None:
    return RateLimit(int(limit), max(int(limit - taken), 0), taken * 60 / limit) if limit else None
