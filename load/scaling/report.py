"""The figures of a comparison, as JSON and as a table."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from statistics import median, median_low
from typing import Any

from load.scaling.comparison import FixedFleet, Score, Setting, TunedRay
from load.scaling.simulation import Outcome


@dataclass(frozen=True)
class Comparison:
    name: str
    seed: int | None  # None for a trace from a file
    setting: Setting
    forebay: Outcome
    ray: Outcome
    fixed: FixedFleet
    grid: dict[str, Score]
    misses_after_start: float  # Forebay's
    tuned: TunedRay | None

    @property
    def forebay_score(self) -> Score:
        return self.setting.score(self.forebay)

    @property
    def ray_score(self) -> Score:
        return self.setting.score(self.ray)

    @property
    def beaten_by(self) -> list[str]:
        ours = self.forebay_score
        return [name for name, score in self.grid.items() if score.beats(ours)]

    @property
    def against_tuned_ray(self) -> str:
        if (tuned := self.tuned) is None:
            return f"{self.name}: no setting of Ray's meets the target."
        bill, misses = tuned.score
        return f"{self.name}: tuned, Ray takes {bill:,.0f} replica-s, and misses {misses:.2%} ({tuned[0]})."

    def as_json(self) -> dict[str, Any]:
        return {
            "trace": self.name,
            "seed": self.seed,
            "requests": len(self.forebay.first_token_s),
            "forebay": self.forebay_score._asdict(),
            "miss_share_after_first_start": self.misses_after_start,
            "tuned_ray": self.tuned and asdict(self.tuned.settings) | self.tuned.score._asdict(),
            "ray": self.ray_score._asdict(),
            "fixed": self.fixed._asdict(),
            "grid": {name: score._asdict() for name, score in self.grid.items()},
            "beaten_by": self.beaten_by,
            "decisions": [
                {"at_s": at_s, "replicas": decision.replicas, "reason": decision.reason}
                for at_s, decision in self.forebay.changes
            ],
        }


def table(comparisons: Sequence[Comparison]) -> str:
    """One row a trace, with the medians over its runs."""
    with_grid = bool(comparisons[0].grid)
    rows = [
        ["trace", "runs", "replica-s", "misses", "after a start", "Ray's replica-s", "Ray's misses", "saved"]
    ]
    rows[0] += ["fixed fleet", "its replica-s", "its misses", "bill over its"]
    rows[0] += ["runs beaten by the grid"] * with_grid
    for (name, _), group in groupby(comparisons, key=lambda run: (run.name, run.seed is None and id(run))):
        runs = list(group)
        ours, theirs = [run.forebay_score for run in runs], [run.ray_score for run in runs]
        pairs = zip(ours, theirs, strict=True)
        saved = [1 - a.replica_seconds / b.replica_seconds for a, b in pairs if b.replica_seconds]
        fixed = [Score(run.fixed.replica_seconds, run.fixed.miss_share) for run in runs]
        pairs = zip(ours, fixed, strict=True)
        ratios = [a.replica_seconds / b.replica_seconds for a, b in pairs if b.replica_seconds]
        row = [
            name,
            str(len(runs)),
            *_medians(ours),
            f"{median(run.misses_after_start for run in runs):.2%}",
            *_medians(theirs),
            f"{median(saved):.0%}" if saved else "-",
            str(median_low(run.fixed.replicas for run in runs)),
            *_medians(fixed),
            f"{median(ratios):.2f}" if ratios else "-",
        ]
        rows.append(row + [str(sum(bool(run.beaten_by) for run in runs))] * with_grid)
    return columns(rows)


def columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def _medians(scores: list[Score]) -> list[str]:
    replica_seconds, miss_share = map(median, zip(*scores, strict=True))
    return [f"{replica_seconds:,.0f}", f"{miss_share:.2%}"]
