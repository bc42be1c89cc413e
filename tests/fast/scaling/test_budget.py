"""The error budget, and what the autoscaler learns of replicas that differ."""

import random
import re
from dataclasses import replace

import pytest
from msgspec import json

from load.scaling.replica import Hardware
from load.scaling.simulation import simulate
from load.trace import Arrival
from serve_app.core.engine import Capacity
from serve_app.core.status import Demand
from serve_app.policy.scaling import Bounds, Observation, ReplicaType
from serve_app.policy.scaling.autoscaler import Autoscaler, Learnt
from serve_app.policy.scaling.budget import GAIN, ErrorBudget
from serve_app.policy.scaling.workload import Throughput

BOUNDS = Bounds(min_replicas=1, max_replicas=16, target_queue_depth=None, reserve=True, idle_s=300)
CAPACITY = Hardware().capacity


def spend(budget, hours, **counts):
    for _ in range(hours):
        for name, amount in {"timed": 1000, **counts}.items():
            budget.count(name, amount)
        budget.pass_time(3600)
    return budget.pressure(BOUNDS)


def steady(per_second, until_s):
    rng, at_s, trace = random.Random(0), 0.0, []
    while (at_s := at_s + rng.expovariate(per_second)) < until_s:
        trace.append(Arrival(at_s, 100, 1 + int(rng.gammavariate(2, 100))))
    return trace


def test_pressure_rises_while_the_budget_is_overspent_and_goes_with_the_day():
    budget = ErrorBudget()

    assert 1 < spend(budget, 2, missed=60) < spend(budget, 4, missed=60) < GAIN
    assert spend(budget, 60, missed=60) == GAIN
    assert budget.status(BOUNDS).actual_miss_share == 0.06
    assert budget.status(BOUNDS).cause is None
    assert spend(budget, 24) < 1
    assert budget.status(BOUNDS).actual_miss_share == 0
    budget.pass_time(10**9)
    assert budget.status(BOUNDS).actual_miss_share is None


def test_misses_that_no_headroom_prevents_use_up_the_budget_unless_they_alone_exceed_it():
    assert spend(ErrorBudget(), 24, missed=50, max_replicas=30) > 2
    assert spend(ErrorBudget(), 24, missed=500, no_gpu=490) < 1


@pytest.mark.parametrize(
    ("cause", "bounds", "hardware"),
    [
        ("max_replicas", replace(BOUNDS, max_replicas=1), Hardware()),
        ("cold_start", replace(BOUNDS, min_replicas=0), Hardware()),
        ("no_gpu", BOUNDS, Hardware(startup_s=2000)),
        ("slow_prompts", replace(BOUNDS, first_token_s=0.09), Hardware(slots=99, prefill_ms_per_token=0.5)),
    ],
)
def test_a_target_out_of_reach_has_its_cause(cause, bounds, hardware):
    autoscaler = Autoscaler(Learnt(startups_s=[5 if cause == "no_gpu" else 90] * 3))

    outcome = simulate(steady(2, 150), autoscaler, bounds, hardware, quick=cause != "slow_prompts")

    status = autoscaler.learnt.budget.status(bounds)
    assert status.cause == cause
    assert status.actual_miss_share == pytest.approx(outcome.miss_share(bounds.first_token_s), abs=0.01)


def test_bursts_that_overspend_the_budget_are_remembered_for_hours_and_then_forgotten():
    bursts = [Arrival(3600 * hour + at / 4, 100, 200) for hour in (1, 2, 3) for at in range(400)]
    trace = sorted(steady(0.05, 9 * 3600) + bursts)

    outcome = simulate(trace, Autoscaler(), BOUNDS, Hardware(), quick=True, tick_s=10)

    late = [each.at_s for each, wait_s in zip(trace, outcome.first_token_s, strict=True) if wait_s > 3]
    assert late
    assert max(late) < 2 * 3600
    assert outcome.timeline[-1].billed == 1


def test_what_was_learnt_is_stored_whole_and_holds_for_one_first_token_s():
    autoscaler = Autoscaler()
    simulate(steady(2, 200), autoscaler, BOUNDS, Hardware(), quick=True)
    restarted = Autoscaler(json.decode(json.encode(autoscaler.learnt), type=Learnt))
    idle = Observation(0, Demand(), CAPACITY, 1, 0)

    restarted.decide(idle, BOUNDS)
    assert restarted.learnt == autoscaler.learnt
    restarted.decide(idle, replace(BOUNDS, first_token_s=9))
    assert restarted.learnt.budget.status(BOUNDS).actual_miss_share is None


class FewAdapterSlots(Hardware):
    """It reports 64 slots, of which it can fill only `slots`."""

    capacity = Capacity(slots=64, kv_tokens=10**9, prefill_tokens=2048)


def test_a_fleet_whose_requests_wait_beside_vacant_slots_scales_too():
    trace = steady(2, 1500)

    outcome = simulate(
        trace, Autoscaler(), BOUNDS, FewAdapterSlots(slots=4, startup_s=30), quick=True, tick_s=1
    )

    assert outcome.miss_share(3, skipped=len(trace) // 5) < 0.05
    assert outcome.replica_seconds < 13 * 1500  # the load alone fills 6
    *_, reason = (each.reason for _, each in outcome.changes if "load averages" in each.reason)
    assert "adapter slots" in reason
    assert float(re.search(r"averages (\S+) requests a second", reason)[1]) == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize(("fast_ones", "replicas"), [(None, 3), (2, 6), (0, 12)])
def test_each_type_of_replica_has_its_own_capacity_and_a_mix_meets_the_load(fast_ones, replicas):
    """A fast replica ends 8 requests a second, and a slow one, with half the slots and speed, ends 2."""
    autoscaler, bounds = Autoscaler(), replace(BOUNDS, target_queue_depth=16)
    for now_s in range(900):
        fast = ReplicaType("H100", CAPACITY, 2, running=30, finished=15 * now_s, most=fast_ones)
        slow = ReplicaType("L4", Capacity(8, 10**9, 2048), 4, running=32, finished=8 * now_s)
        demand = Demand(running=62, arrived=62 + 23 * now_s, finished=23 * now_s)
        decision = autoscaler.decide(Observation(now_s, demand, CAPACITY, 6, 0, types=[fast, slow]), bounds)

    assert decision.replicas == replicas


def test_a_first_token_that_comes_a_while_after_a_cold_start_is_put_down_to_that():
    autoscaler, bounds = Autoscaler(), replace(BOUNDS, min_replicas=0)
    waiting, prefilling = Demand(queued=1, arrived=1), Demand(running=1, arrived=1)
    answered = Demand(running=1, arrived=1, timed=1, missed=1)

    for now_s, demand in enumerate([Demand(), *[waiting] * 60, prefilling, prefilling, answered]):
        autoscaler.decide(Observation(now_s, demand, CAPACITY, demand.running, demand.queued), bounds)

    assert autoscaler.learnt.budget.status(bounds).explanation == (
        "100.0% of first tokens waited for the first replicas to start. Raise min_replicas."
    )


@pytest.mark.parametrize(("startup_s", "cause"), [(300, "cold_start"), (2000, "no_gpu")])
def test_a_slow_first_start_is_not_taken_for_a_lack_of_gpus(startup_s, cause):
    autoscaler, bounds = Autoscaler(), replace(BOUNDS, min_replicas=0)

    simulate([Arrival(1, 100, 10)], autoscaler, bounds, Hardware(startup_s=startup_s), quick=True, tick_s=3)

    assert autoscaler.learnt.budget.status(bounds).cause == cause


def test_what_an_earlier_policy_learnt_keeps_its_budget():
    stored = b'{"budget":{"first_token_s":3,"day":{"timed":10,"missed":1}},"bursts":{"excess":2}}'

    assert json.decode(stored, type=Learnt).budget.miss_share == 0.1


def test_a_limit_that_a_stuck_replica_taught_is_forgotten_within_the_hour():
    stuck = Throughput(admitted=1, replica_s=300)
    autoscaler = Autoscaler(Learnt(throughputs={"": stuck}))

    outcome = simulate(steady(0.5, 4500), autoscaler, BOUNDS, Hardware(), quick=True, tick_s=10)

    assert max(moment.billed for moment in outcome.timeline) > 4
    assert outcome.timeline[-1].billed <= 2


def test_replicas_that_were_ordered_for_a_wake_go_once_its_requests_prove_short():
    trace = [Arrival(at / 10, 100, 1) for at in range(2000)]

    outcome = simulate(trace, Autoscaler(), replace(BOUNDS, min_replicas=0), Hardware(), quick=True, tick_s=1)

    assert max(moment.billed for moment in outcome.timeline) > 8
    assert outcome.timeline[-1].billed == 1


def test_a_target_of_an_hour_does_not_slow_the_fleet_by_an_hour():
    def play(trace):
        bounds = replace(BOUNDS, first_token_s=3600)
        return simulate(trace, Autoscaler(), bounds, Hardware(), quick=True, tick_s=5)

    assert max(play(steady(4, 900)).first_token_s) < 300  # the queue's own time-out
    assert play([Arrival(0, 100, 200)] * 500 + steady(0.2, 2400)).timeline[-1].billed == 1
