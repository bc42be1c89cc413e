"""Forebay's policy beside Ray's and a fixed fleet, on one trace."""

import hashlib
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from load.scaling.fleet import Hardware
from load.scaling.ray_policy import GRID, RayPolicy, RaySettings
from load.scaling.simulation import Fixed, Outcome, simulate
from load.trace import Arrival
from serve_app import policy, worker
from serve_app.gateway import scheduler
from serve_app.policy.scaling import Bounds
from serve_app.policy.scaling.autoscaler import Autoscaler

MISS_TOLERANCE = 0.01  # how much more than Forebay a fixed fleet may miss, and still count as its equal


class Score(NamedTuple):
    replica_seconds: float
    miss_share: float

    def beats(self, other: "Score") -> bool:
        return self.replica_seconds < other.replica_seconds and self.miss_share < other.miss_share


class FixedFleet(NamedTuple):
    replicas: int
    replica_seconds: float
    miss_share: float


@dataclass(frozen=True)
class Setting:
    hardware: Hardware
    bounds: Bounds
    slo_s: float

    def score(self, outcome: Outcome) -> Score:
        return Score(outcome.replica_seconds, outcome.miss_share(self.slo_s))

    def run_forebay(self, trace: Sequence[Arrival]) -> Outcome:
        return simulate(trace, Autoscaler(), self.bounds, self.hardware)

    def run_ray(self, trace: Sequence[Arrival], settings: RaySettings) -> Outcome:
        return simulate(trace, RayPolicy(settings), self.bounds, self.hardware)

    def run_fixed(self, trace: Sequence[Arrival], replicas: int) -> FixedFleet:
        """All its replicas are ready when the trace begins."""
        outcome = simulate(trace, Fixed(), replace(self.bounds, min_replicas=replicas), self.hardware)
        return FixedFleet(replicas, *self.score(outcome))

    def best_fixed(self, trace: Sequence[Arrival], rival: Score) -> FixedFleet:
        """The smallest fleet within the bounds that misses no more than `rival`, or else the largest."""
        low, high = max(1, self.bounds.min_replicas), self.bounds.max_replicas
        # The answer is near the rival's mean size, so the search widens from there before it halves.
        guess, stride, best = math.floor(rival.replica_seconds / max(trace[-1].at_s, 1) + 0.5), 1, None
        guess = min(max(guess, low), high)
        while low <= high:
            fleet = self.run_fixed(trace, guess if low <= guess <= high else (low + high) // 2)
            if fleet.miss_share <= rival.miss_share + MISS_TOLERANCE:
                best, high, guess = fleet, fleet.replicas - 1, fleet.replicas - stride
            else:
                low, guess = fleet.replicas + 1, fleet.replicas + stride
            stride *= 2
        return best or fleet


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
