"""Plays the real arrivals to many fleets that might have been, and counts what each would have missed.

The cost of a step is the same for a fleet of any size.
"""

import math

import numpy as np

from serve_app.policy.scaling.workload import Workload

FREE_MISSES = 2  # or one late request in thin traffic would buy a replica
STEP_DOWN = 0.75  # of the allowed misses, what a smaller fleet must stay under, so that noise changes nothing
DEEPEST = 5  # a deeper queue would have had replicas ordered for it


class Replay:
    def __init__(self, fleets: int) -> None:
        self.slots = np.full(fleets, math.inf)  # what each fleet has ready
        self._depth, self._misses = np.zeros(fleets), np.zeros(fleets)
        self._requests = 0

    def play(self, work: Workload, elapsed_s: float, wait_s: float) -> None:
        arrived, running, pace = work.stayed, work.mean_running, elapsed_s / work.service_s
        serving = np.minimum(self._depth + arrived / 2, self.slots)
        # Requests end in every fleet as they did in the real one, so each meets the same luck.
        luck = work.finished - running * pace
        ended = serving * pace + np.minimum(serving, running) * (luck / running if running else 0.0)
        depth = np.maximum(self._depth + arrived - ended, 0)
        in_time = self.slots * (1 + wait_s / work.service_s)
        if arrived:
            self._misses += np.minimum(np.maximum(depth - in_time, 0), arrived)
            self._requests += arrived
        self._depth = np.minimum(depth, in_time * DEEPEST)

    def take_counts(self) -> tuple[int, np.ndarray]:
        """The requests since the last call, and each fleet's misses among them."""
        counts = self._requests, self._misses
        self._requests, self._misses = 0, np.zeros_like(self._misses)
        return counts


def smallest(misses: np.ndarray, allowed: np.ndarray | float, current: int) -> int:
    """The first fleet that met the target, or else the last."""
    share = np.where(np.arange(len(misses)) < current, STEP_DOWN, 1)
    met = misses <= (allowed + FREE_MISSES) * share
    return int(met.argmax()) if met.any() else len(misses) - 1
