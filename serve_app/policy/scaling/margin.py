"""The margin: the least capacity above the forecast with which the last hours would have met the target.

A margin grows and shrinks with the load, so unlike a reserve it can be judged over hours. That is long
enough to hold the rare surges that decide whether a day meets its target.
"""

import math

import numpy as np

from serve_app.policy.scaling.replay import smallest

MARGINS = 0.3 * np.arange(16)  # in units of `_swing`
FADE_S = 3 * 3600.0  # the time in which a request's weight falls to 1/e
AIM = 0.8  # of the target. The rest is for the misses that no margin would have prevented.


class Margin:
    def __init__(self) -> None:
        self.chosen = 0
        self._requests, self._misses = 0.0, np.zeros(len(MARGINS))
        self._filled = 0.0  # how much of the memory has traffic in it

    def choose(self, requests: int, misses: np.ndarray, miss_share: float, elapsed_s: float) -> None:
        """Count the new misses, and let the old ones fade."""
        kept = math.exp(-elapsed_s / FADE_S)
        self._requests = (self._requests + requests) * kept
        self._misses = (self._misses + misses) * kept
        self._filled = self._filled * kept + 1 - kept
        # The first minutes' misses are set against the requests that the full hours will bring.
        allowed = AIM * miss_share * self._requests / max(self._filled, 1e-9)
        # A large step defeats every margin, and is no reason to buy one.
        self.chosen = smallest(self._misses - self._misses[-1], allowed, self.chosen)


def with_margins(slots: float) -> np.ndarray:
    """The forecast's need under each of `MARGINS`."""
    return slots + MARGINS * _swing(slots)


def _swing(load: float) -> float:
    """How far a load strays from its forecast: by chance, and in a large fleet by a share of itself."""
    return math.sqrt(load) + 0.02 * load
