"""Plays a trace to a fleet under one policy, and counts the bill and the late requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from load.scaling.fleet import Fleet, Hardware
from load.scaling.quick_fleet import QuickFleet
from load.trace import Arrival
from serve_app.policy.scaling import Bounds, Decision, Observation

TICK_S = 0.5
COARSE_TICK_S = 3.0  # for searches that play a trace many times


class Policy(Protocol):
    def decide(self, observation: Observation, bounds: Bounds) -> Decision: ...

    def replica_started(self, startup_s: float) -> None: ...


class Fixed:
    """Keeps the fleet that it starts with."""

    def decide(self, observation: Observation, bounds: Bounds) -> Decision:
        return Decision(bounds.min_replicas, "The fleet is fixed.")

    def replica_started(self, startup_s: float) -> None:
        """It starts none."""


class Moment(NamedTuple):
    at_s: float
    ready: int
    billed: int  # ready, starting and draining
    queued: int
    running: int


@dataclass(frozen=True)
class Outcome:
    replica_seconds: float  # until the last request arrives, so that every policy pays for the same span
    first_token_s: list[float]
    changes: list[tuple[float, Decision]]
    timeline: list[Moment]

    def miss_share(self, slo_s: float, skipped: int = 0) -> float:
        """Of all requests but the first `skipped`."""
        waits_s = self.first_token_s[skipped:]
        return sum(wait_s > slo_s for wait_s in waits_s) / max(len(waits_s), 1)


def simulate(
    trace: Sequence[Arrival],
    policy: Policy,
    bounds: Bounds,
    hardware: Hardware,
    until_s: float = 0.0,
    *,
    quick: bool = False,
    tick_s: float = TICK_S,
) -> Outcome:
    """Start with `min_replicas` ready, and run until `until_s` or every request has its first token."""
    fleet = (QuickFleet if quick else Fleet)(hardware, bounds.min_replicas, bounds.first_token_s)
    for _ in fleet.ready:
        policy.replica_started(hardware.startup_s)
    capacity, billed_until_s = hardware.capacity, max(trace[-1].at_s, until_s)
    changes, timeline = [], []
    now_s = replica_seconds = 0.0
    sent = 0
    while len(fleet.first_token_s) < len(trace) or now_s < until_s:
        while sent < len(trace) and trace[sent].at_s < now_s:
            fleet.arrive(trace[sent])
            sent += 1
        fleet.run_until(now_s)
        for startup_s in fleet.finish_changes():
            policy.replica_started(startup_s)
        demand, ready, starting = fleet.demand, len(fleet.ready), len(fleet.starting)
        decision = policy.decide(Observation(now_s, demand, capacity, ready, starting), bounds)
        if decision.replicas != ready + starting:
            changes.append((now_s, decision))
            fleet.resize(decision.replicas)
        billed = decision.replicas + len(fleet.draining)
        timeline.append(Moment(now_s, len(fleet.ready), billed, demand.queued, demand.running))
        if now_s < billed_until_s:
            replica_seconds += billed * tick_s
        now_s += tick_s
    return Outcome(replica_seconds, fleet.first_token_s, changes, timeline)
