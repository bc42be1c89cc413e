"""The autoscaler's promises, each played to the simulator's fleet."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from load.scaling.fleet import Hardware
from load.scaling.simulation import simulate
from load.trace import Arrival
from serve_app.core.engine import Capacity
from serve_app.core.status import Demand
from serve_app.policy.scaling import Bounds, Observation
from serve_app.policy.scaling.autoscaler import Autoscaler

QUICK = Hardware(step_ms=20, prefill_ms_per_token=0.05, kv_tokens=14_000, startup_s=6)
SLOW = Hardware(step_ms=60, startup_s=90)
SMALL = Bounds(min_replicas=1, max_replicas=4, target_queue_depth=None, reserve=False, idle_s=300)
LARGE = replace(SMALL, max_replicas=16, reserve=True)
SHORT_REQUESTS = [Arrival(number / 20, 20, 10) for number in range(300)]


def play(trace, bounds, hardware, then_s=0):
    until_s = trace[-1].at_s + then_s
    return simulate(trace, Autoscaler(), bounds, hardware, until_s, quick=hardware == SLOW)


def sizes(outcome):
    return [decision.replicas for _, decision in outcome.changes]


def ready_at(outcome, at_s):
    return next(moment.ready for moment in outcome.timeline if moment.at_s >= at_s)


def poisson(rate, until_s, output_tokens=200, seed=0):
    rng, at_s, trace = random.Random(seed), 0.0, []
    while (at_s := at_s + rng.expovariate(20)) < until_s:
        if rng.random() * 20 < rate(at_s):
            trace.append(Arrival(at_s, 100, 1 + int(rng.gammavariate(2, output_tokens / 2))))
    return trace


@pytest.mark.parametrize("earlier", [[], SHORT_REQUESTS], ids=["first traffic", "after short requests"])
def test_long_streams_get_their_replicas_at_once_and_idleness_takes_them_back(earlier):
    streams = [Arrival(16, 20, 500 + 20 * number) for number in range(64)]

    outcome = play(earlier + streams, SMALL, QUICK, then_s=120)

    idle_from_s = max(moment.at_s for moment in outcome.timeline if moment.running)
    assert ready_at(outcome, 16 + QUICK.startup_s + 3) == 4
    assert all(moment.billed == 1 for moment in outcome.timeline if moment.at_s > idle_from_s + 20)


@pytest.mark.parametrize("earlier", [[], SHORT_REQUESTS], ids=["first traffic", "after short requests"])
def test_a_few_long_prompts_scale_on_the_kv_cache(earlier):
    outcome = play(earlier + [Arrival(16, 3000, 800)] * 8, SMALL, QUICK, then_s=5)

    assert max(sizes(outcome)) == 2
    assert "KV cache" in outcome.changes[0][1].reason


def test_prompts_that_only_prefill_cannot_keep_up_with_scale_on_prefill():
    # 15,000 prompt tokens a second, on replicas that take 5,000 and are never near their slots.
    trace = [Arrival(number / 5, 3000, 10) for number in range(700)]

    outcome = play(trace, LARGE, Hardware(step_ms=20, prefill_ms_per_token=0.2, startup_s=10))

    assert {moment.ready for moment in outcome.timeline if moment.at_s > 90} <= {4, 5}
    assert max(outcome.first_token_s[500:]) < 1


@pytest.mark.parametrize("bounds", [SMALL, LARGE], ids=["no reserve", "reserve"])
@pytest.mark.parametrize("hardware", [QUICK, replace(QUICK, startup_s=90)], ids=["quick", "slow"])
def test_clients_that_fit_one_replica_stay_on_it(bounds, hardware):
    chats = [Arrival(5 + turn * 3.1, 30, 150) for turn in range(40) for _ in range(16)]

    assert play(chats, bounds, hardware).changes == []


@pytest.mark.parametrize("earlier", [[], SHORT_REQUESTS], ids=["first traffic", "after short requests"])
def test_a_burst_at_zero_pays_one_cold_start(earlier):
    # idle_s is far shorter than the start-up, which must go on all the same.
    bounds = replace(LARGE, min_replicas=0, idle_s=5)

    outcome = play(earlier + [Arrival(300, 100, 500)] * 64, bounds, SLOW, then_s=300)

    assert all(moment.billed == 0 for moment in outcome.timeline if 200 < moment.at_s <= 300)
    assert max(outcome.first_token_s[-64:]) < SLOW.startup_s + 1
    assert max(moment.billed for moment in outcome.timeline if moment.at_s > 300) == 4
    assert outcome.timeline[-1].billed == 0


def test_the_last_replica_goes_after_idle_s_and_no_sooner():
    outcome = play([Arrival(10, 10, 10)], replace(SMALL, min_replicas=0, idle_s=100), QUICK, then_s=200)

    (woke_s, _), (rested_s, _) = outcome.changes
    assert sizes(outcome) == [1, 0]
    assert woke_s == 10.5
    assert rested_s == pytest.approx(woke_s + QUICK.startup_s + 100, abs=1)


@pytest.mark.parametrize(("batch", "least", "most"), [(64, 1, 1), (1000, 5, 16)])
def test_a_backlog_gets_replicas_only_if_it_will_outlast_their_start(batch, least, most):
    trickle = [Arrival(2 * number, 100, 170) for number in range(150)]

    outcome = play(trickle + [Arrival(300, 100, 170)] * batch, replace(LARGE, reserve=False), SLOW, then_s=60)

    assert least <= max(moment.ready for moment in outcome.timeline) <= most


def test_a_reserve_serves_recurring_spikes_and_goes_when_they_stop():
    trace = poisson(lambda at_s: 10 if at_s % 200 > 190 else 0, 1600)
    last_spike = sum(arrival.at_s > 1500 for arrival in trace)

    with_reserve = play(trace, LARGE, SLOW, then_s=660)
    without = play(trace, replace(LARGE, reserve=False), SLOW, then_s=660)

    late, late_without = (
        sum(s > 3 for s in run.first_token_s[-last_spike:]) for run in (with_reserve, without)
    )
    assert late < 0.1 * last_spike < 0.5 * last_spike < late_without
    assert without.replica_seconds < with_reserve.replica_seconds
    assert with_reserve.timeline[-1].billed == 1
    assert any("is kept for bursts" in decision.reason for _, decision in with_reserve.changes)


def test_spikes_too_far_apart_to_be_remembered_are_served_once_they_overspend_the_budget():
    trace = poisson(lambda at_s: 8 if at_s % 700 > 690 else 0, 4200)
    last_spike = sum(arrival.at_s > 3600 for arrival in trace)

    outcome = simulate(trace, Autoscaler(), LARGE, SLOW, until_s=8100, quick=True, tick_s=3)

    assert ready_at(outcome, 1380) == 1
    assert max(outcome.first_token_s[-last_spike:]) < 3
    assert any("were late and the target is 5.0%" in decision.reason for _, decision in outcome.changes)
    assert outcome.timeline[-1].billed == 1


@pytest.mark.parametrize("looser", [{"first_token_s": 30}, {"miss_share": 0.6}], ids=str)
def test_a_looser_target_costs_less(looser):
    trace = poisson(lambda at_s: 8 if at_s % 100 > 90 else 0, 600)

    strict, loose = play(trace, LARGE, SLOW), play(trace, replace(LARGE, **looser), SLOW)

    assert loose.replica_seconds < 0.8 * strict.replica_seconds


@pytest.mark.parametrize("seed", range(3))
def test_a_tenfold_step_is_met_within_a_start_up_and_fifteen_seconds(seed):
    outcome = play(poisson(lambda at_s: 0.5 if at_s < 300 else 5, 410, seed=seed), LARGE, SLOW)

    assert ready_at(outcome, 300) == 1
    assert ready_at(outcome, 300 + SLOW.startup_s + 15) >= 4  # 5 a second, for 12 s each, on 16 slots


@pytest.mark.parametrize("reserve", [True, False])
def test_a_new_autoscaler_keeps_a_busy_fleet_until_it_knows_the_traffic(reserve):
    autoscaler, bounds = Autoscaler(), Bounds(1, 2000, None, reserve, idle_s=300)

    def decide(now_s):
        done = 10**6 + 100 * now_s
        demand = Demand(running=800, arrived=done + 800, finished=done)
        return autoscaler.decide(Observation(now_s, demand, SLOW.capacity, 1000, 0), bounds).replicas

    targets = [decide(now_s) for now_s in range(600)]

    assert set(targets[:500]) == {1000}
    assert 50 <= targets[-1] <= 55


def hold_at(depth, bounds, seconds=120):
    """Clients that each send a 4 s request as the last one ends, on replicas that start at once."""
    autoscaler, replicas, finished = Autoscaler(), 1, 0
    autoscaler.replica_started(5)
    for tick in range(2 * seconds):
        running = min(depth, 16 * replicas)
        finished += running // 8
        demand = Demand(queued=depth - running, running=running, arrived=finished + depth, finished=finished)
        seen = Observation(tick / 2, demand, SLOW.capacity, ready=replicas, starting=0)
        replicas = autoscaler.decide(seen, bounds).replicas
    return replicas


@pytest.mark.parametrize(("target", "replicas"), [(None, 4), (16, 4), (8, 8), (32, 2)])
def test_a_fixed_set_of_clients_gets_its_depth_over_the_target(target, replicas):
    assert hold_at(64, replace(LARGE, target_queue_depth=target, reserve=False)) == replicas


def test_new_bounds_hold_at_once_and_say_so():
    autoscaler = Autoscaler()
    seen = Observation(0, Demand(queued=64, arrived=64), SLOW.capacity, ready=0, starting=0)

    capped = autoscaler.decide(seen, replace(SMALL, max_replicas=2))
    raised = autoscaler.decide(seen, replace(LARGE, min_replicas=9))

    assert (capped.replicas, raised.replicas) == (2, 9)
    assert capped.reason.endswith("max_replicas is 2.")
    assert raised.reason.endswith("min_replicas, which is 9.")


@pytest.mark.parametrize("least", [0, 1, 3])
def test_an_idle_fleets_reason_names_idle_s_only_if_the_last_replica_can_go(least):
    autoscaler, bounds = Autoscaler(), replace(LARGE, min_replicas=least, idle_s=3600)

    for now_s in (0, 1000):
        decision = autoscaler.decide(Observation(now_s, Demand(), SLOW.capacity, ready=1, starting=0), bounds)

    assert ("min_replicas" in decision.reason, "idle_s" in decision.reason) == (least > 0, least == 0)


@pytest.mark.parametrize("seed", range(10))
def test_any_observations_give_a_bounded_decision_with_a_reason(seed):
    """Totals fall as gateways leave, ticks repeat or come late, and capacity is corrected."""
    rng, autoscaler, now_s = random.Random(seed), Autoscaler(), 0.0
    for _ in range(300):
        now_s += rng.choice([0, 0.5, 0.5, 0.5, 3, 10_000])
        demand = Demand(**{name: rng.choice([0, 0, 1, 40, 10**6]) for name in Demand.__struct_fields__})
        capacity = Capacity(rng.choice([1, 16, 256]), rng.choice([0, 1, 14_000]), 512)
        least = rng.randrange(3)
        bounds = Bounds(least, 8, rng.choice([None, 0.5, 100]), rng.random() < 0.5, rng.choice([0, 300]))
        if rng.random() < 0.05:
            autoscaler.replica_started(rng.choice([0, 5, 900]))

        decision = autoscaler.decide(
            Observation(now_s, demand, capacity, *rng.choices(range(4), k=2)), bounds
        )

        assert max(least, bool(demand.queued or demand.running)) <= decision.replicas <= 8
        assert decision.reason.endswith(".")


def test_replicas_that_are_starting_are_not_ordered_again():
    outcome = play([Arrival(5, 100, 5000)] * 64, LARGE, SLOW, then_s=200)

    assert sizes(outcome)[-1] == 4
    assert all(earlier < later for earlier, later in pairwise(sizes(outcome)))


@pytest.mark.parametrize("idle_s", [45, 400])
def test_steady_traffic_keeps_its_fleet_through_a_short_idle_period_but_not_a_long_one(idle_s):
    trace = poisson(lambda at_s: 0.5 if 800 < at_s < 800 + idle_s else 4, 1210)

    outcome = play(trace, LARGE, SLOW)

    least = min(moment.ready for moment in outcome.timeline if moment.at_s > 800)
    assert (least == ready_at(outcome, 800)) == (idle_s == 45)


def test_a_start_that_a_backlog_called_for_is_not_cancelled_within_seconds():
    outcome = play(poisson(lambda at_s: 5, 200), LARGE, replace(SLOW, startup_s=300))

    changes = [(at_s, decision.replicas) for at_s, decision in outcome.changes if at_s < 200]
    falls_s = [at_s - before_s for (before_s, more), (at_s, fewer) in pairwise(changes) if fewer < more]
    assert max(sizes(outcome)) > 4
    assert all(after_s >= 5 for after_s in falls_s)


@pytest.mark.parametrize("seed", [0, 5])
def test_a_passing_queue_orders_no_replica_while_the_load_falls(seed):
    outcome = play(poisson(lambda at_s: min(10, 18 - at_s / 50), 850, seed=seed), LARGE, SLOW)

    later = [decision for at_s, decision in outcome.changes if at_s > 450]
    assert later
    assert not [decision for decision in later if decision.reason.count("would outlast")]
