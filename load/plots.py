"""Draws a run's report."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot(report: dict[str, Any], title: str, path: Path) -> None:
    timeline, fleet = report["timeline"], report["fleet"]
    rows = 4 if fleet["at_s"] else 2
    figure = Figure(figsize=(9, 2.1 * rows + 0.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplots(rows, sharex=True)

    axes[0].plot(timeline["at_s"], timeline["tokens_per_second"], ".-", markersize=3)
    for name in ("p50", "p99"):
        waits = [step[name] if step else float("nan") for step in timeline["first_token_ms"]]
        axes[1].plot(timeline["at_s"], waits, ".-", markersize=3, label=name)
    if fleet["at_s"]:
        lines = {"replicas": (2, "paid for"), "ready": (2, "ready"), "running": (3, ""), "queued": (3, "")}
        for name, (row, label) in lines.items():
            axes[row].step(fleet["at_s"], fleet[name], where="post", label=label or name)
        axes[2].yaxis.get_major_locator().set_params(integer=True)

    for panel, label in zip(axes, ("tokens/s", "first token, ms", "replicas", "requests"), strict=False):
        panel.set_ylabel(label)
        panel.set_ylim(0, panel.get_ylim()[1] * 1.1)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        if len(panel.lines) > 1:
            panel.legend(frameon=False, ncols=2)
    axes[-1].set_xlabel("seconds")
    figure.savefig(path, dpi=110)
