"""The reserve: the fewest replicas that, had they always been there, would have served the recent bursts."""

import math

import numpy as np

from serve_app.policy.scaling.replay import FREE_MISSES, smallest

RESERVES = np.unique(np.concatenate([np.arange(1, 33), np.round(32 * 1.03 ** np.arange(200))]))
MEMORY_S, MEMORY_STARTUPS = 280.0, 2.0
FADE_S, FADE_STARTUPS = 250.0, 14.0  # the time in which a request's weight falls to 1/e
SWAMPED = 3  # times the misses that the target allows
MOST_GAP_STARTUPS = 15.0  # bursts further apart than this are not worth idle replicas
MEMORY_GAPS = 1.8


def memory_for(startup_s: float) -> float:
    """For how long traffic that has ended may still come back."""
    return MEMORY_S + MEMORY_STARTUPS * startup_s


class Reserve:
    """Each array has an entry for each of `RESERVES`."""

    def __init__(self) -> None:
        self._requests, self._misses = np.zeros((2, len(RESERVES)))
        self._missed_s, self._swamped_s = np.full((2, len(RESERVES)), -math.inf)  # the last time
        self._gap_s = np.zeros(len(RESERVES))  # the longest between the bursts that swamped it
        self._chosen = 0

    @property
    def replicas(self) -> int:
        return int(RESERVES[self._chosen])

    @property
    def miss_shares(self) -> tuple[float, float]:
        """With this reserve, and with the next smaller."""
        shares = self._misses / np.maximum(self._requests, 1)
        return shares.item(self._chosen), shares.item(max(self._chosen - 1, 0))

    def choose(
        self,
        requests: int,
        misses: np.ndarray,
        miss_share: float,
        now_s: float,
        elapsed_s: float,
        startup_s: float,
    ) -> None:
        """Count the new misses, and let the old ones fade."""
        self._requests += requests
        self._misses += misses
        missed, since_s = misses > 0, now_s - self._swamped_s
        swamped = missed & (self._misses > SWAMPED * (miss_share * self._requests + FREE_MISSES))
        # A reserve that bursts keep swamping is not forgiven before the next is due.
        self._gap_s = np.where(swamped, np.maximum(self._gap_s, since_s), self._gap_s)
        self._gap_s[since_s > MOST_GAP_STARTUPS * startup_s] = 0
        self._missed_s[missed] = self._swamped_s[swamped] = now_s
        due_s = self._gap_s * MEMORY_GAPS
        forgiven = now_s - self._missed_s > np.maximum(due_s, memory_for(startup_s))
        kept = np.exp(-elapsed_s / np.maximum(due_s, FADE_S + FADE_STARTUPS * startup_s))
        self._requests *= kept
        # Once even the smallest is forgiven, the bursts are over.
        self._misses *= kept * ~(forgiven | forgiven[0])
        self._chosen = smallest(self._misses, miss_share * self._requests, self._chosen)
