"""The load and where it is heading, told apart from the traffic's own noise.

Load is the number of requests that would be running if none had to wait. It is measured as those that
run, plus the growth of the queue depth times a request's running time. A backlog being served adds to
the first what it takes from the second, so it never passes for demand.
"""

import math

import numpy as np

from serve_app.policy.scaling.workload import Workload

SAMPLE_S = 3.0
WINDOW_S, WINDOW_STARTUPS = 200.0, 1.5
MISFIT_SIGMAS, MISFIT_EASING = 7.8, 0.16  # short spans are tested more often, so they need more
LEAP, LEAP_SAMPLES, LEAP_EASING = 1.35, 3, 0.5  # a count that has nearly doubled, for 9 s, needs less
SLOPE_SIGMAS = 3.3  # a slope within this much noise counts for nothing
REACH = 0.3  # of its own length, how far ahead a line is trusted
_MOST_SAMPLES = 1200
_BIN_S, _CALM_REQUESTS = 12.0, 15


class Burstiness:
    """The variance of arrivals over that of random ones. A rise counts only once it has fallen again."""

    def __init__(self) -> None:
        self.ratio = 1.0
        self._rises = self._falls = self._total = self._elapsed_s = 0.0
        self._arrived = 0
        self._before: int | None = None

    def observe(self, arrived: int, elapsed_s: float, memory_s: float) -> None:
        self._arrived += arrived
        self._elapsed_s += elapsed_s
        if self._elapsed_s < _BIN_S:
            return
        if self._before is not None:
            kept, change = math.exp(-self._elapsed_s / memory_s), self._arrived - self._before
            self._rises = self._rises * kept + max(change, 0) ** 2
            self._falls = self._falls * kept + min(change, 0) ** 2
            self._total = self._total * kept + self._arrived + self._before
            scatter = min(self._rises + self._falls, 3 * self._falls)
            self.ratio = max(1.0, (scatter + _CALM_REQUESTS) / (self._total + _CALM_REQUESTS))
        self._before, self._arrived, self._elapsed_s = self._arrived, 0, 0.0


class Trend:
    """The longest straight line that still fits every shorter span of the recent load."""

    def __init__(self) -> None:
        self.load = 0.0
        self.change = 0.0  # expected within one start-up
        self.span_s = 0.0  # of the line
        self._samples = np.zeros((3, 0))  # running, and finished and growth a second; the newest first
        self._running_s = self._elapsed_s = self._unconfirmed = 0.0
        self._finished = self._growth = 0

    def observe(self, running: int, work: Workload, elapsed_s: float) -> bool:
        """Return whether a sample is complete, and so `fit` is due."""
        self._running_s += running * elapsed_s
        self._finished += work.finished
        self._growth += work.growth
        self._elapsed_s += elapsed_s
        if self._elapsed_s < SAMPLE_S - 0.1:
            return False
        sample = np.array([[self._running_s], [self._finished], [self._growth]]) / self._elapsed_s
        self._samples = np.concatenate([sample, self._samples[:, : _MOST_SAMPLES - 1]], axis=1)
        self._running_s = self._elapsed_s = 0.0
        self._finished = self._growth = 0
        return True

    def fit(self, work: Workload, startup_s: float, burstiness: float) -> None:
        service_s, window_s = work.service_s, WINDOW_S + WINDOW_STARTUPS * startup_s
        running, finished, growth = self._samples[:, : int(window_s / SAMPLE_S)]
        # Where prefill is the limit, requests run long because replicas are few, so only their number counts.
        served = finished if work.limit == "prefill" else running / service_s
        # In requests a sample, whose variance by chance alone is their mean.
        level, slope, span = _longest_line((served + growth) * SAMPLE_S, burstiness)
        load, self.span_s = level * service_s / SAMPLE_S, span * SAMPLE_S
        # A batch that comes all at once is a backlog, not a rate, so a sudden rise must show twice.
        self.load, self._unconfirmed = min(load, self._unconfirmed) if span <= 2 else load, load
        ahead = min(startup_s / SAMPLE_S, REACH * span)
        self.change = slope * ahead * service_s / SAMPLE_S


def _longest_line(counts: np.ndarray, burstiness: float) -> tuple[float, float, int]:
    """Return its value now, its slope and its span."""
    sums, moments = counts.cumsum(), (counts * np.arange(len(counts))).cumsum()
    shorter: list[tuple[int, float, float]] = []  # span, root of its count, and how far a line may be off
    line, least_slope, most_slope, span = (0.0, 0.0, 0), -math.inf, math.inf, 1
    while True:
        total, slope = sums.item(span - 1), 0.0
        mean = max(0.0, total / span)
        if span >= 4:
            spread = span * (span**2 - 1) / 12
            fitted = (total * (span - 1) / 2 - moments.item(span - 1)) / spread
            noise = SLOPE_SIGMAS * math.sqrt(burstiness * (mean + 0.5) / spread)
            if abs(fitted) > noise:
                # A step also tilts a line, but only a ramp is still there in the shorter spans.
                slope = min(max(fitted - noise**2 / fitted, min(least_slope, 0)), max(most_slope, 0))
            least_slope, most_slope = max(least_slope, fitted - noise), min(most_slope, fitted + noise)
        for other, root, tolerance in shorter:
            expected = math.sqrt(max(0.0, mean + slope * (span - other) / 2) * other + 1)
            leaps = other >= LEAP_SAMPLES and root > LEAP * expected
            if abs(root - expected) > tolerance * (LEAP_EASING if leaps else 1):
                return line
        line = max(0.0, mean + slope * span / 2), slope, span
        if span == len(counts):
            return line
        # The root of a random count varies by a half, whatever its mean.
        tolerance = MISFIT_SIGMAS * span**-MISFIT_EASING * math.sqrt(burstiness) / 2
        shorter.append((span, math.sqrt(mean * span + 1), tolerance))
        span = min(max(span + 1, span * 3 // 2), len(counts))
