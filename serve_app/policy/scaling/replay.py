"""Plays the real arrivals to many fleets that might have been, and finds the cheapest that met the target.

A *plan* is a way to size the fleet: the forecast's need with a margin, or with a reserve below which it
never falls. The cost of a step is the same for a fleet of any size.
"""

import math
from typing import NamedTuple

import numpy as np

from serve_app.policy.scaling.workload import Workload

MARGINS = np.linspace(0, 1.5, 8)  # in units of `_swing`
RESERVES = np.unique(np.concatenate([np.arange(1, 33), np.round(32 * 1.03 ** np.arange(200))]))
MEMORY_S, MEMORY_STARTUPS = 400.0, 2.0
FADE_S, FADE_STARTUPS = 180.0, 7.0  # the time in which a request's weight falls to 1/e
BURSTY_FADES = 2.5  # bursts are few, so as much evidence takes this many times as long
MOST_GAP_STARTUPS = 20.0  # bursts further apart than this are not worth idle replicas
MEMORY_GAPS = 1.25
PARDON_S = 850.0
SWAMPED = 8  # times the misses that the target allows
FREE_MISSES = 2  # or one late request in thin traffic would buy a replica
STEP_DOWN = 0.7  # of the allowed misses, what a smaller plan must stay under, so that noise changes nothing
RESERVE_PREFERENCE = 1.1  # a fleet that changes less is worth this much more
DEEPEST = 5  # a deeper queue would have had replicas ordered for it


class Plan(NamedTuple):
    margin: float = 0.0
    reserve: int = 0
    miss_share: float = 0.0
    smaller_miss_share: float = 0.0  # of the next plan down

    def slots(self, needed: float) -> float:
        return needed + self.margin * _swing(needed)


def memory_for(startup_s: float) -> float:
    """For how long traffic that has ended may still come back."""
    return MEMORY_S + MEMORY_STARTUPS * startup_s


def fade_for(startup_s: float, *, bursty: bool = False) -> float:
    return (FADE_S + FADE_STARTUPS * startup_s) * (BURSTY_FADES if bursty else 1)


class Replay:
    """Each array has an entry for each plan: the margins, and then the reserves."""

    def __init__(self) -> None:
        plans = len(MARGINS) + len(RESERVES)
        self._slots = np.full(plans, math.inf)
        self._depth, self._bills = np.zeros(plans), np.zeros(plans)
        self._requests, self._misses = np.zeros(plans), np.zeros(plans)
        self._new_requests, self._new_misses = 0, np.zeros(plans)  # since `settle`
        self._missed_s, self._swamped_s = np.full((2, plans), -math.inf)  # the last time
        self._gap_s = np.zeros(plans)  # the longest between the bursts that swamped it
        self._now_s = 0.0
        self._margin = self._reserve = 0  # the smallest of each kind that met the target

    def play(self, work: Workload, elapsed_s: float, wait_s: float) -> None:
        arrived, running, pace = work.stayed, work.mean_running, elapsed_s / work.service_s
        serving = np.minimum(self._depth + arrived / 2, self._slots)
        # Requests end in every fleet as they did in the real one, so each meets the same luck.
        luck = work.finished - running * pace
        ended = serving * pace + np.minimum(serving, running) * (luck / running if running else 0.0)
        depth = np.maximum(self._depth + arrived - ended, 0)
        in_time = self._slots * (1 + wait_s / work.service_s)
        if arrived:
            self._new_misses += np.minimum(np.maximum(depth - in_time, 0), arrived)
            self._new_requests += arrived
        self._depth = np.minimum(depth, in_time * DEEPEST)

    def settle(self, now_s: float, miss_share: float, startup_s: float, *, bursty: bool) -> None:
        """Count the new misses, and let the old ones fade."""
        self._requests += self._new_requests
        self._misses += self._new_misses
        missed, since_s = self._new_misses > 0, now_s - self._swamped_s
        overrun = self._misses / (miss_share * self._requests + FREE_MISSES)
        swamped = missed & (overrun > SWAMPED)
        # A plan that bursts keep swamping is not forgiven before the next is due.
        self._gap_s = np.where(swamped, np.maximum(self._gap_s, since_s), self._gap_s)
        self._gap_s[since_s > MOST_GAP_STARTUPS * startup_s] = 0
        self._missed_s[missed] = self._swamped_s[swamped] = now_s
        due_s, clean_s = self._gap_s * MEMORY_GAPS, now_s - self._missed_s
        forgiven = clean_s > np.maximum(due_s, memory_for(startup_s))
        # Once even the smallest plan is forgiven, the bursts are over. Until then, the worse a plan failed
        # the more likely it is to fail again.
        if bursty and not forgiven[0]:
            forgiven = clean_s > np.maximum(due_s, MEMORY_STARTUPS * startup_s + PARDON_S * np.log1p(overrun))
        elapsed_s, self._now_s = max(0.0, now_s - self._now_s), now_s
        kept = np.exp(-elapsed_s / np.maximum(due_s, fade_for(startup_s, bursty=bursty)))
        self._requests *= kept
        self._misses *= kept * ~(forgiven | forgiven[0])
        self._bills *= math.exp(-elapsed_s / fade_for(startup_s))
        self._new_requests = 0
        self._new_misses.fill(0)

    def resize(self, needed: float, holds: float, least: int) -> None:
        """`needed` is what the forecast asked for long enough ago to be ready now."""
        following = np.maximum(np.ceil((needed + MARGINS * _swing(needed)) / holds - 1e-6), max(least, 1))
        replicas = np.concatenate([following, np.maximum(RESERVES, following[0])])
        self._bills += replicas
        self._slots = replicas * holds

    def cheapest(self, miss_share: float, *, margins: bool, reserves: bool) -> Plan:
        allowed, first = miss_share * self._requests + FREE_MISSES, len(MARGINS)
        margin = self._margin = _smallest(self._misses[:first], allowed[:first], self._margin)
        reserve = self._reserve = min(
            _smallest(self._misses[first:], allowed[first:], self._reserve), len(RESERVES) - 1
        )
        follows = margin < (first if margins else 1)
        if follows and not (
            reserves and self._bills[first + reserve] <= self._bills[margin] * RESERVE_PREFERENCE
        ):
            return Plan(MARGINS.item(margin), 0, self._share(margin), self._share(max(margin - 1, 0)))
        if reserves:
            place = first + reserve
            return Plan(0, int(RESERVES[reserve]), self._share(place), self._share(max(place - 1, first)))
        return Plan()

    def _share(self, plan: int) -> float:
        return float(self._misses[plan] / max(self._requests[plan], 1))


def _smallest(misses: np.ndarray, allowed: np.ndarray, current: int) -> int:
    """The first plan that met the target, or one past the last."""
    met = misses <= allowed
    met[:current] = misses[:current] <= allowed[:current] * STEP_DOWN
    return int(met.argmax()) if met.any() else len(misses)


def _swing(load: float) -> float:
    """How far a load strays from its forecast: by chance, and in a large fleet by a share of itself."""
    return math.sqrt(load + 1) + 0.03 * load
