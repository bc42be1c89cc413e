"""The error budget: the first tokens that really were late in the last 24 hours, and what to do about it."""

import math

from msgspec import Struct, field

from serve_app.core.status import MissCause, TargetStatus
from serve_app.policy.scaling import Bounds

RESERVE = 0.017  # sets the part of the budget that is kept for a surprise: 13% at 5%, and 37% at 1%
GAIN = 3.0  # what headroom is multiplied by once that reserve is spent too

_HOUR_S, _HOURS = 3600, 24
_EXPLANATIONS: dict[MissCause, str] = {
    "max_replicas": "came while max_replicas were full. Raise max_replicas.",
    "no_gpu": "waited for replicas that were ordered and did not come. Add GPUs, or see why starts fail.",
    "cold_start": "waited for the first replicas to start. Raise min_replicas.",
    "slow_prompts": "were late even without a queue. Raise first_token_s, or use a faster GPU.",
}


def allowed_share(bounds: Bounds) -> float:
    """No fleet is large enough for a share of 0."""
    return max(bounds.miss_share, 1e-4)


class ErrorBudget(Struct):
    first_token_s: float = 0.0  # that the misses were counted against
    # `timed`, `missed`, and by `MissCause` the misses that no headroom would have prevented.
    day: dict[str, float] = field(default_factory=dict)
    hours: list[dict[str, float]] = field(default_factory=list)  # `day` as each hour ended, the oldest first
    hour_s: float = 0.0  # how much of this one has passed

    def pass_time(self, elapsed_s: float) -> None:
        if not self.day:  # the day begins with the first request
            self.hours, self.hour_s = [], 0.0
            return
        ended, self.hour_s = divmod(self.hour_s + elapsed_s, _HOUR_S)
        for _ in range(min(int(ended), _HOURS + 1)):
            self.hours.append(dict(self.day))
            if len(self.hours) > _HOURS:
                oldest = self.hours.pop(0)
                self.day, *self.hours = (
                    {name: left for name in each if (left := each[name] - oldest.get(name, 0))}
                    for each in (self.day, *self.hours)
                )

    def count(self, name: str, amount: float) -> None:
        if amount > 0:
            self.day[name] = self.day.get(name, 0) + amount

    @property
    def age_s(self) -> float:
        return len(self.hours) * _HOUR_S + self.hour_s

    def pressure(self, bounds: Bounds) -> float:
        """What headroom is multiplied by: 1 while the misses are as planned, and more as they overspend."""
        share, unavoidable = allowed_share(bounds), self._unavoidable()
        allowed, days = share * max(self.day.get("timed", 0), 1), min(self.age_s / _HOUR_S / _HOURS, 1)
        # Headroom makes up for misses that it could not have prevented, unless they alone break the target.
        spent = (self.day.get("missed", 0) - (unavoidable if unavoidable > allowed else 0)) / allowed
        reserve = min(RESERVE / share ** (2 / 3), 0.5)
        return math.pow(GAIN, min(days * (spent - 1 + reserve) / reserve, 1))

    @property
    def miss_share(self) -> float:
        return self.day.get("missed", 0) / max(self.day.get("timed", 0), 1)

    def status(self, bounds: Bounds) -> TargetStatus:
        timed, cause, explanation = self.day.get("timed", 0), None, None
        if timed and self._unavoidable() > bounds.miss_share * timed:
            cause = max(_EXPLANATIONS, key=lambda each: self.day.get(each, 0))
            explanation = f"{self.day[cause] / timed:.1%} of first tokens {_EXPLANATIONS[cause]}"
        return TargetStatus(
            first_token_s=bounds.first_token_s,
            miss_share=bounds.miss_share,
            actual_miss_share=float(f"{self.miss_share:.3g}") if timed else None,
            cause=cause,
            explanation=explanation,
        )

    def _unavoidable(self) -> float:
        return sum([self.day.get(cause, 0) for cause in _EXPLANATIONS])
