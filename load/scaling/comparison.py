"""Forebay's policy beside Ray's and a fixed fleet, on one trace."""

import hashlib
import json
import math
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from load.scaling.fleet import Hardware
from load.scaling.ray_policy import GRID, RayPolicy, RaySettings
from load.scaling.simulation import COARSE_TICK_S, TICK_S, Fixed, Outcome, simulate
from load.trace import Arrival
from serve_app import policy, worker
from serve_app.gateway import scheduler
from serve_app.policy.scaling import Bounds
from serve_app.policy.scaling.autoscaler import Autoscaler

_HIGHEST_TARGET_SHARE, _HALVINGS = 1.28, 7  # which finds it to a hundredth


class Score(NamedTuple):
    replica_seconds: float
    miss_share: float

    def beats(self, other: "Score") -> bool:
        return self.replica_seconds < other.replica_seconds and self.miss_share < other.miss_share


class FixedFleet(NamedTuple):
    replicas: int
    replica_seconds: float
    miss_share: float


class TunedRay(NamedTuple):
    settings: RaySettings
    score: Score


@dataclass(frozen=True)
class Setting:
    hardware: Hardware
    bounds: Bounds
    slo_s: float
    quick: bool = False  # play to a `QuickFleet`

    def score(self, outcome: Outcome) -> Score:
        return Score(outcome.replica_seconds, outcome.miss_share(self.slo_s))

    def misses_after_start(self, trace: Sequence[Arrival], outcome: Outcome) -> float:
        """Leaves out the requests that came before any ordered replica could have been ready."""
        ready_s = trace[0].at_s + self.hardware.startup_s
        return outcome.miss_share(self.slo_s, bisect_left(trace, ready_s, key=attrgetter("at_s")))

    def run_forebay(self, trace: Sequence[Arrival], tick_s: float = TICK_S) -> Outcome:
        return simulate(trace, Autoscaler(), self.bounds, self.hardware, quick=self.quick, tick_s=tick_s)

    def run_ray(self, trace: Sequence[Arrival], settings: RaySettings, tick_s: float = TICK_S) -> Outcome:
        return simulate(
            trace, RayPolicy(settings), self.bounds, self.hardware, quick=self.quick, tick_s=tick_s
        )

    def run_fixed(self, trace: Sequence[Arrival], replicas: int) -> FixedFleet:
        """All its replicas are ready when the trace begins."""
        bounds = replace(self.bounds, min_replicas=replicas)
        outcome = simulate(trace, Fixed(), bounds, self.hardware, quick=self.quick)
        return FixedFleet(replicas, *self.score(outcome))

    def best_fixed(self, trace: Sequence[Arrival], rival: Score) -> FixedFleet:
        """The smallest fleet within the bounds that meets the target, or else the largest."""
        low, high = max(1, self.bounds.min_replicas), self.bounds.max_replicas
        # The answer is near the rival's mean size, so the search widens from there before it halves.
        guess, stride, best = math.ceil(rival.replica_seconds / max(trace[-1].at_s, 1)), 1, None
        guess = min(max(guess, low), high)
        while low <= high:
            fleet = self.run_fixed(trace, guess if low <= guess <= high else (low + high) // 2)
            if fleet.miss_share <= self.bounds.miss_share:
                best, high, guess = fleet, fleet.replicas - 1, fleet.replicas - stride
            else:
                low, guess = fleet.replicas + 1, fleet.replicas + stride
            stride *= 2
        return best or fleet

    def tuned_ray(self, trace: Sequence[Arrival]) -> TunedRay | None:
        """The cheapest setting found, with hindsight, that meets the target. None if none does."""
        delays = dict.fromkeys(replace(each, target_share=1) for each in GRID)
        best = None
        for settings in delays:
            best = self._tune_target(trace, settings, COARSE_TICK_S, best) or best
        return best and self._tune_target(trace, best.settings, TICK_S, None)

    def _tune_target(
        self, trace: Sequence[Arrival], settings: RaySettings, tick_s: float, rival: TunedRay | None
    ) -> TunedRay | None:
        """Halve the range of `target_share`. None unless a setting meets the target for less than `rival`."""
        low, high, best = 0.0, _HIGHEST_TARGET_SHARE, None
        most = rival.score.replica_seconds if rival else math.inf
        for _ in range(_HALVINGS):
            settings = replace(settings, target_share=(low + high) / 2)
            score = self.score(self.run_ray(trace, settings, tick_s))
            if score.miss_share <= self.bounds.miss_share:
                low = settings.target_share
                if score.replica_seconds < most:
                    best, most = TunedRay(settings, score), score.replica_seconds
            elif score.replica_seconds < most:
                high = settings.target_share
            else:
                break  # a lower target would cost still more
        return best


def grid_scores(trace: Sequence[Arrival], setting: Setting, cache: Path) -> dict[str, Score]:
    """Score every setting of the grid, or read the scores of an identical run from `cache`."""
    digest = hashlib.sha256(repr((trace, setting)).encode())
    for folder in (Path(__file__).parent, *(Path(each.__path__[0]) for each in (policy, scheduler, worker))):
        for source in sorted(folder.glob("*.py")):
            digest.update(source.read_bytes())
    path = cache / f"{digest.hexdigest()[:24]}.json"
    with suppress(OSError, ValueError):
        return {name: Score(*score) for name, score in json.loads(path.read_text()).items()}
    scores = {str(settings): setting.score(setting.run_ray(trace, settings)) for settings in GRID}
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(scores))
    return scores
