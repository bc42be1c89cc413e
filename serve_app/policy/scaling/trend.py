"""The level and the slope of the arrival rate, told apart from the noise of random arrivals."""

import math
from collections import deque
from itertools import islice
from statistics import median

BUCKETS_PER_STARTUP = 30
WINDOW_STARTUPS = 3.0
MIN_WINDOW_S = 30.0
JUMP_SIGMAS = 6.5  # real traffic clumps more than chance would have it
JUMP_BUCKETS = 10  # a change that takes longer to show is left to the slope
SLOPE_SIGMAS = 2.1  # a slope within this much noise counts for nothing
FEWEST_BUCKETS = 4
SETTLED_BUCKETS = 20
LATEST_BUCKETS = 5


class Trend:
    """A straight line through the rate since its last jump. Rates are requests a second."""

    def __init__(self) -> None:
        self.rate = 0.0
        self.change = 0.0  # expected within one start-up
        self._slope = 0.0  # from one bucket to the next
        # Starting from silence makes the first traffic a jump like any other.
        self._rates = deque([0.0] * FEWEST_BUCKETS)
        self._lines = deque([(0.0, 0.0)], maxlen=JUMP_BUCKETS)  # earlier rates and slopes, newest first
        self._arrived = 0
        self._elapsed_s = 0.0

    @property
    def settled(self) -> bool:
        """Whether the rate rests on enough history to be held against other figures."""
        return len(self._rates) >= SETTLED_BUCKETS

    @property
    def latest_rate(self) -> float:
        """Quicker than `rate`, and noisier."""
        if len(self._rates) < LATEST_BUCKETS:
            return self.rate
        return median(islice(reversed(self._rates), LATEST_BUCKETS))

    def observe(self, arrived: int, elapsed_s: float, startup_s: float) -> bool:
        """Return whether the rate has just jumped up."""
        self._arrived += arrived
        self._elapsed_s += elapsed_s
        bucket_s = max(1.0, startup_s / BUCKETS_PER_STARTUP)
        if self._elapsed_s < bucket_s:
            return False
        self._rates.append(self._arrived / self._elapsed_s)
        self._arrived, self._elapsed_s = 0, 0.0
        while len(self._rates) > max(WINDOW_STARTUPS * startup_s, MIN_WINDOW_S) / bucket_s:
            self._rates.popleft()

        if (jumped_to := self._find_jump(bucket_s)) is not None:
            # The bucket of the jump goes too: a batch that came all at once is a backlog, not a rate.
            self._rates.clear()
            self._slope = self.change = 0.0
            self._lines.clear()
            rose, self.rate = jumped_to > self.rate, max(0.0, min(self.rate, jumped_to))
            return rose
        self._fit(bucket_s)
        # A short history says little about a long way ahead.
        self.change = self._slope * min(startup_s / bucket_s, len(self._rates) / 2)
        return False

    def _find_jump(self, bucket_s: float) -> float | None:
        """Hold the last few buckets against the line from before them. Return their rate if it is far off."""
        total = 0.0
        for count, (rate, (then, slope)) in enumerate(
            zip(reversed(self._rates), self._lines, strict=False), 1
        ):
            total += rate
            expected = max(0.0, then + slope * (count + 1) / 2)
            if (total / count - expected) ** 2 > JUMP_SIGMAS**2 * _variance(expected, bucket_s) / count:
                return total / count
        return None

    def _fit(self, bucket_s: float) -> None:
        rates, count = self._rates, len(self._rates)
        if count < FEWEST_BUCKETS:
            if count > 1:
                self.rate = max(0.0, min(rates))
            return
        mean, middle, spread = math.fsum(rates) / count, (count - 1) / 2, count * (count**2 - 1) / 12
        slope = sum((place - middle) * rate for place, rate in enumerate(rates)) / spread
        # Clients that move in step scatter far more than chance does.
        scatter = (sum((rate - mean) ** 2 for rate in rates) - slope**2 * spread) / (count - 2)
        noise = SLOPE_SIGMAS**2 * max(_variance(mean, bucket_s), scatter) / spread
        self._slope = slope - noise / slope if slope**2 > noise else 0.0
        self.rate = max(0.0, mean + self._slope * middle)
        self._lines.appendleft((self.rate, self._slope))


def _variance(rate: float, bucket_s: float) -> float:
    """Of one bucket's rate, by chance alone. The constant keeps a request in a silence from being a jump."""
    return (rate * bucket_s + 0.5) / bucket_s**2
