"""The pool's policy beside the baselines on one trace, as JSON and as tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from load.scaling.comparison import Setting
from load.scaling.pool.baselines import LeastRecentlyUsed, ScaleToZero
from load.scaling.pool.cluster import Machines
from load.scaling.pool.simulation import Outcome, Simulation, Traces
from load.scaling.ray_policy import RayPolicy, RaySettings
from load.scaling.report import columns

LABELS = {
    "forebay": "Forebay's pool",
    "scale_to_zero": "scale-to-zero",
    "ray": "scale-to-zero by Ray's policy",
    "lru": "least recently used",
    "fixed": "GPUs for each model",
}
_BASELINE_EVERY_S = 3.0  # they act on events, and only a drain's end is a matter of time
_BUSIEST = 20


@dataclass(frozen=True)
class PoolComparison:
    name: str
    slo_s: float
    outcomes: dict[str, Outcome]

    def as_json(self) -> dict[str, Any]:
        """The keys of a run with one model, for the whole pool, and more."""
        ours, scores = self.outcomes["forebay"], {key: self._score(key) for key in self.outcomes}
        scores["fixed"]["replicas"] = len(ours.replies)
        return {
            "trace": self.name,
            "seed": None,
            "requests": sum(map(len, ours.replies.values())),
            **scores,
            "grid": {},
            "beaten_by": [],
            "models": {
                name: {"requests": len(replies), **{key: self._figures(key, name) for key in self.outcomes}}
                for name, replies in sorted(ours.replies.items())
            },
            "decisions": [
                {"at_s": at_s, "replicas": wanted, "reason": action.reason}
                | {"action": action.kind, "model": action.model, "host": action.host}
                for at_s, action, wanted in ours.actions
            ],
        }

    def tables(self) -> Iterator[str]:
        """The policies, and then the busiest models."""
        rows = [[self.name, "GPUs", "GPU-s", "misses", "p99 s", "longest s", "paused", "wakes", "starts"]]
        for key, outcome in self.outcomes.items():
            row = (
                "{gpus} {replica_seconds:,.0f} {miss_share:.2%} {first_token_p99_s:.1f} {longest_wait_s:.0f}"
            )
            row += " {paused_share:.1%} {wakes:,} {starts:,}"
            rows.append([LABELS[key], *row.format(**self._score(key), gpus=outcome.gpus).split()])
        yield columns(rows)
        replies, keys = self.outcomes["forebay"].replies, ("forebay", "scale_to_zero", "lru")
        rows = [
            [f"of {len(replies)} models", "requests", "misses", "scale-to-zero's", "least recently used's"]
        ]
        for name in sorted(replies, key=lambda name: -len(replies[name]))[:_BUSIEST]:
            misses = (f"{self.outcomes[key].miss_share(self.slo_s, name):.2%}" for key in keys)
            rows.append([name, f"{len(replies[name]):,}", *misses])
        yield columns(rows)

    def _score(self, key: str) -> dict[str, float]:
        outcome = self.outcomes[key]
        return {"replica_seconds": outcome.gpu_seconds, **self._figures(key, *outcome.replies)}

    def _figures(self, key: str, *models: str) -> dict[str, float]:
        outcome = self.outcomes[key]
        waits_s = sorted(outcome.first_tokens_s(*models))
        pauses_s = [reply.paused_s for name in models for reply in outcome.replies[name] if reply.paused_s]
        return {
            "miss_share": outcome.miss_share(self.slo_s, *models),
            "first_token_p99_s": waits_s[int(0.99 * len(waits_s))],
            "longest_wait_s": waits_s[-1],
            "paused_share": len(pauses_s) / len(waits_s),
            "mean_pause_s": sum(pauses_s) / max(len(pauses_s), 1),
            "wakes": sum(outcome.counts[name, "wake"] for name in models),
            "starts": sum(outcome.counts[name, "start"] for name in models),
        }


def play_all(
    traces: Traces, setting: Setting, machines: Machines, ray: RaySettings
) -> Iterator[tuple[str, Outcome]]:
    yield "forebay", Simulation(traces, setting, machines).deploy().play()
    yield "scale_to_zero", scale_to_zero(traces, setting, machines)
    lru = Simulation(traces, setting, machines).deploy()
    yield "lru", lru.play(LeastRecentlyUsed(lru.serving), _BASELINE_EVERY_S)
    rays = replace(setting, bounds=replace(setting.bounds, idle_s=ray.downscale_delay_s))
    by_ray = Simulation(traces, rays, machines, lambda: RayPolicy(ray), sleeps=False)
    yield "ray", by_ray.deploy(trials=False).play(ScaleToZero(), _BASELINE_EVERY_S)
    yield "fixed", _one_each(traces, setting, machines)


def scale_to_zero(traces: Traces, setting: Setting, machines: Machines) -> Outcome:
    simulation = Simulation(traces, setting, machines, sleeps=False).deploy(trials=False)
    return simulation.play(ScaleToZero(), _BASELINE_EVERY_S)


def _one_each(traces: Traces, setting: Setting, machines: Machines) -> Outcome:
    """The models have nothing to do with each other, so each is played alone."""
    whole, span_s = Outcome({}, 0), max(trace[-1].at_s for trace in traces.values())
    setting = replace(setting, bounds=replace(setting.bounds, min_replicas=1, max_replicas=1))
    for name, trace in traces.items():
        gpus = int(machines.fit_of(name, 1).group)
        whole.replies |= scale_to_zero({name: trace}, setting, replace(machines, gpus=gpus)).replies
        whole.gpus += gpus
    whole.gpu_seconds = whole.gpus * span_s
    return whole
