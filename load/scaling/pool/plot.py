"""Draws, for each policy, the share of requests that waited longer than a time."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from load.scaling.pool.report import LABELS, PoolComparison


def plot(runs: Sequence[PoolComparison], path: Path) -> None:
    figure = Figure(figsize=(9, 3.5 * len(runs)), layout="constrained")
    for (panel,), run in zip(figure.subplots(len(runs), squeeze=False), runs, strict=True):
        for key, outcome in run.outcomes.items():
            waits_s = sorted(outcome.first_tokens_s(*outcome.replies))
            shares = [100 * (1 - place / len(waits_s)) for place in range(len(waits_s))]
            panel.step(waits_s, shares, label=LABELS[key])
        panel.axvline(run.slo_s, color="#333333", linestyle="--", label="target")
        panel.set_xscale("symlog", linthresh=1)
        panel.set(xlabel="seconds to the first token", ylabel="requests that took longer, %", xlim=0, ylim=0)
        panel.set_title(run.name, loc="left", fontsize=10, parse_math=False)
        panel.legend(frameon=False)
        panel.grid(alpha=0.25)
    figure.savefig(path, dpi=100)
