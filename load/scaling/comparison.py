"""Forebay's policy beside Ray's on one trace."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from load.scaling.fleet import Hardware
from load.scaling.ray_policy import GRID, RayPolicy, RaySettings
from load.scaling.simulation import Outcome, simulate
from load.trace import Arrival
from serve_app.policy.scaling import Autoscaler, Bounds


class Score(NamedTuple):
    replica_seconds: float
    miss_share: float

    def beats(self, other: "Score") -> bool:
        return self.replica_seconds < other.replica_seconds and self.miss_share < other.miss_share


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


def grid_scores(trace: Sequence[Arrival], setting: Setting, cache: Path) -> dict[str, Score]:
    """Score every setting of the grid, or read the scores of an identical run from `cache`."""
    digest = hashlib.sha256(repr((trace, setting)).encode())
    for source in ("fleet.py", "ray_policy.py", "simulation.py"):
        digest.update(Path(__file__).with_name(source).read_bytes())
    path = cache / f"{digest.hexdigest()[:24]}.json"
    with suppress(OSError, ValueError):
        return {name: Score(*score) for name, score in json.loads(path.read_text()).items()}
    scores = {str(settings): setting.score(setting.run_ray(trace, settings)) for settings in GRID}
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(scores))
    return scores
