"""A few bursts say little about the next, so a reserve is bought at first only against many misses."""

import math

MOST_TIMES = 10.0  # the target's misses, when the bursts have just begun
SETTLE_S = 1800.0


class Doubt:
    def __init__(self, *, settled: bool) -> None:
        self._bursty_s = 4 * SETTLE_S if settled else 0.0
        self._bursty = False

    def observe(self, elapsed_s: float, fade_s: float, *, bursty: bool) -> None:
        self._bursty = bursty
        if bursty:
            self._bursty_s += elapsed_s
        else:
            self._bursty_s *= math.exp(-elapsed_s / fade_s)

    def miss_share(self, aim: float) -> float:
        """What a fleet may miss in the replay and still be chosen."""
        times = 1 + (MOST_TIMES - 1) * math.exp(-self._bursty_s / SETTLE_S) if self._bursty else 1
        return min(aim * times, (1 + aim) / 2)
