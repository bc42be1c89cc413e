"""What the pool's policy promises, over random models, machines and traffic in the simulator."""

import random
from collections import Counter

import pytest

from load.scaling.comparison import Setting
from load.scaling.pool.cluster import Machines
from load.scaling.pool.simulation import Simulation
from load.scaling.replica import Hardware
from load.trace import Arrival
from serve_app.policy.pool import Action, Decision
from serve_app.policy.pool.decide import decide
from serve_app.policy.pool.worth import PATIENCE_S
from serve_app.policy.scaling import Bounds

START_S = 20


def poisson(rng, per_s, until_s, tokens=200):
    at_s, trace = rng.uniform(0, 30), []
    while at_s < until_s:
        trace.append(Arrival(at_s, 500, 1 + int(rng.expovariate(1 / tokens))))
        at_s += rng.expovariate(per_s)
    return trace


def simulation(traces, machines, *, max_replicas=1, slo_s=5):
    hardware = Hardware(prefill_ms_per_token=0.05, startup_s=START_S)
    return Simulation(traces, Setting(hardware, Bounds(0, max_replicas, None, True, 60), slo_s), machines)


@pytest.mark.parametrize("seed", range(6))
def test_no_gpu_is_overfilled_no_model_starves_and_a_rollout_ends(seed, until_s=300):
    """The simulated cluster raises at an action that a host could not carry out."""
    rng = random.Random(seed)
    gpus, names = rng.choice([2, 3, 4]), "abcdefg"[: rng.randint(3, 7)]
    sizes = {name: size for name in names if (size := rng.choice([None, None, None, 15, 30, 50, 80]))}
    if gpus > 2 and rng.random() < 0.5:
        sizes[names[-1]] = 120  # two GPUs
    swap_s, host_gb = rng.choice([0.5, 2, 3]), rng.choice([12, 30, 256])
    traces = {name: poisson(rng, rng.choice([0.01, 0.03, 0.2, 1]), until_s) for name in names}
    played = simulation(
        traces, Machines(gpus, swap_s, swap_s, host_gb=host_gb, model_gb=sizes), max_replicas=2
    )
    pinned, rolled = played.models["a"], played.models[rng.choice(names)]
    pinned.min_replicas = rng.randint(0, 1)
    roll_s = played.deploy().now_s + rng.uniform(0, until_s / 5)
    # At worst each model before it in the line starts, and has a turn as long.
    longest_s, bound_s = 0.0, PATIENCE_S + len(names) * (2 * START_S + 2 * swap_s + 2)

    def watched(snapshot):
        nonlocal longest_s
        assert snapshot.now_s < roll_s + 20 * until_s, "it never ends"
        if snapshot.now_s > roll_s:
            rolled.version = "new"
        longest_s = max(longest_s, *(each.traffic.stalled_s(snapshot.now_s, 0) for each in snapshot.models))
        if snapshot.now_s > roll_s + bound_s:
            assert {each.version for each in played.cluster.workers[rolled.name]} <= {"new"}
        if pinned.min_replicas and pinned is not rolled:
            assert any(worker.state in ("awake", "waking") for worker in played.cluster.workers["a"])
        decision = decide(snapshot)
        assert all(action.reason.endswith(".") for action in decision.actions)
        return decision

    outcome = played.play(watched)

    assert max(outcome.first_tokens_s(*names)) < float("inf")
    assert longest_s < bound_s


@pytest.mark.parametrize(("models", "per_s"), [(2, 0.05), (2, 0.5), (4, 0.3)])
def test_models_that_always_want_the_one_gpu_take_turns_and_do_not_thrash(models, per_s):
    rng, until_s = random.Random(0), 400
    traces = {name: poisson(rng, per_s, until_s, tokens=400) for name in "abcd"[:models]}

    outcome = simulation(traces, Machines(1, 1, 1)).deploy().play()

    wakes = Counter(
        action.model for at_s, action, _ in outcome.actions if action.kind == "wake" and at_s < until_s
    )
    assert wakes.total() * 2 < 0.3 * until_s
    assert min(wakes[name] for name in traces) >= 3


def test_a_sleeper_answers_in_time_while_both_gpus_are_busy_with_long_streams():
    streams = [Arrival(0, 20, 1000)] * 16
    asks = {name: [Arrival(6 + 8 * number, 20, 10)] for number, name in enumerate("cdefgh")}
    played = simulation({"a": streams, "b": streams} | asks, Machines(2, 1, 1), slo_s=3).deploy()

    assert max(played.play().first_tokens_s(*asks)) < 3


def test_small_models_that_are_always_awake_move_together_to_let_a_large_one_in():
    traces = {"embedder": [Arrival(0, 9, 1)], "reranker": [Arrival(0, 9, 1)], "chat": [Arrival(30, 9, 9)]}
    played = simulation(traces, Machines(2, model_gb={"embedder": 20, "reranker": 20}))
    for name in ("embedder", "reranker"):
        played.models[name].min_replicas = 1
    played.cluster.apply(Decision([], {"1": 2}, []), 0)
    apart = zip(played.cluster.hosts, ("embedder", "reranker"), strict=True)
    played.cluster.apply(Decision([Action("start", host, name, None, "") for host, name in apart], {}, []), 0)

    outcome = played.deploy(trials=False).play()

    assert outcome.first_tokens_s("chat") == [pytest.approx(2 * START_S, abs=5)]
