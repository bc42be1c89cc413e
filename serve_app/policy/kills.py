"""Which of a model's unresponsive replicas may be killed now.

When most of a fleet stops at once, the cause is seldom the replicas, and each kill costs a cold start.
"""

from collections.abc import Sequence

_REMEMBER_S = 120  # longer than a gateway goes on naming a killed replica


class KillBudget:
    def __init__(self) -> None:
        self._condemned_s: dict[str, float] = {}

    def condemn(self, unresponsive: Sequence[str], healthy: int, window_s: float, now_s: float) -> list[str]:
        """Return those to kill: at most half of the fleet in one window, or its only replica."""
        ages_s = {id: now_s - at_s for id, at_s in self._condemned_s.items()}
        for id in [id for id, age_s in ages_s.items() if age_s > window_s + _REMEMBER_S]:
            del self._condemned_s[id]
        recent = sum(age_s < window_s for age_s in ages_s.values())
        waiting = [id for id in unresponsive if id not in self._condemned_s]
        allowed = max((healthy + recent + len(waiting)) // 2, 1) - recent
        self._condemned_s |= dict.fromkeys(waiting[: max(allowed, 0)], now_s)
        return [id for id in unresponsive if id in self._condemned_s]
