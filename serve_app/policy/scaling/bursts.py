"""Remembers the bursts that came faster than a replica starts. Only a reserve serves the next one."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from serve_app.policy.scaling.recent_peak import RecentPeak

MEMORY_STARTUPS = 20.0  # bursts further apart than this are not worth idle replicas
HOLD_STARTUPS = 4.0
HOLD_GAPS = 1.5


@dataclass(slots=True)
class _Burst:
    began_s: float
    before: float  # in replicas, as is `peak`
    peak: float = 0.0


class Bursts:
    def __init__(self) -> None:
        self._bursts: deque[_Burst] = deque(maxlen=64)
        self._rising: _Burst | None = None
        self._negated = RecentPeak()
        self._hold_s = 0.0

    @property
    def count(self) -> int:
        return len(self._bursts)

    def observe(self, now_s: float, needed: float, jumped: bool, startup_s: float) -> None:
        """`needed` is the replicas that would keep everyone from waiting now."""
        trough = -self._negated.add(now_s, -needed, startup_s / 3 + 5)
        burst = self._rising
        if burst is None or now_s - burst.began_s > startup_s:
            burst = self._rising = _Burst(now_s, trough) if jumped else None
        if burst is None:
            return
        burst.peak = max(burst.peak, needed)
        counted = bool(self._bursts) and self._bursts[-1] is burst
        if not counted and burst.peak > 1.5 * burst.before + 1:
            self._count(burst, startup_s)

    def reserve(self, now_s: float) -> int:
        """The replicas that the largest burst needed, until the next one is well overdue."""
        if not self._bursts or now_s - self._bursts[-1].began_s > self._hold_s:
            return 0
        return math.ceil(max(burst.peak for burst in self._bursts))

    def _count(self, burst: _Burst, startup_s: float) -> None:
        memory_s = MEMORY_STARTUPS * startup_s
        self._bursts.append(burst)
        while burst.began_s - self._bursts[0].began_s > memory_s:
            self._bursts.popleft()
        gap_s = max((b.began_s - a.began_s for a, b in pairwise(self._bursts)), default=0.0)
        self._hold_s = min(max(HOLD_STARTUPS * startup_s, HOLD_GAPS * gap_s), memory_s)
