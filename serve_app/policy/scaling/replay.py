"""Plays the real arrivals to many fleets that might have been, and counts what each would have missed.

The margin and the reserve are chosen from those counts. A step costs the same in a fleet of any size.
"""

import math

import numpy as np

from serve_app.policy.scaling.workload import Workload

FREE_MISSES = 2  # or one late request in thin traffic would buy a replica
STEP_DOWN = 0.75  # of the allowed misses, what a smaller fleet must stay under, so that noise changes nothing
DEEPEST = 5  # a deeper queue would have had replicas ordered for it

MARGINS = 0.3 * np.arange(16)  # in units of `_swing`
MARGIN_FADE_S = 3 * 3600.0  # the time in which a request's weight falls to 1/e
AIM = 0.8  # of the target. The rest is for the misses that no margin would have prevented.

RESERVES = np.unique(np.concatenate([np.arange(1, 33), np.round(32 * 1.03 ** np.arange(200))]))
MEMORY_S, MEMORY_STARTUPS = 280.0, 2.0
RESERVE_FADE_S, RESERVE_FADE_STARTUPS = 250.0, 14.0  # the time in which a request's weight falls to 1/e
SWAMPED = 3  # times the misses that the target allows
MOST_GAP_STARTUPS = 15.0  # bursts further apart than this are not worth idle replicas
MEMORY_GAPS = 1.8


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


class Margin:
    """The least capacity above the forecast with which the last hours would have met the target.

    A margin grows and shrinks with the load, so unlike a reserve it can be judged over hours. That is long
    enough to hold the rare surges that decide whether a day meets its target.
    """

    def __init__(self) -> None:
        self.chosen = 0
        self._requests, self._misses = 0.0, np.zeros(len(MARGINS))
        self._filled = 0.0  # how much of the memory has traffic in it

    def choose(self, requests: int, misses: np.ndarray, miss_share: float, elapsed_s: float) -> None:
        """Count the new misses, and let the old ones fade."""
        kept = math.exp(-elapsed_s / MARGIN_FADE_S)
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


def memory_for(startup_s: float) -> float:
    """For how long traffic that has ended may still come back."""
    return MEMORY_S + MEMORY_STARTUPS * startup_s


class Reserve:
    """The fewest replicas that, had they always been there, would have served the recent bursts.

    Each array has an entry for each of `RESERVES`.
    """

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
        kept = np.exp(-elapsed_s / np.maximum(due_s, RESERVE_FADE_S + RESERVE_FADE_STARTUPS * startup_s))
        self._requests *= kept
        # Once even the smallest is forgiven, the bursts are over.
        self._misses *= kept * ~(forgiven | forgiven[0])
        self._chosen = smallest(self._misses, miss_share * self._requests, self._chosen)
