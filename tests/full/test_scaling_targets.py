"""The autoscaler against Ray's, and the model of Ray's against Ray's own code."""

import os
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from ray.serve import autoscaling_policy
from ray.serve.config import AutoscalingConfig
from typer.testing import CliRunner

from load.scaling.__main__ import app
from load.scaling.comparison import Setting
from load.scaling.fleet import Hardware
from load.scaling.ray_policy import GRID, RayPolicy, RaySettings
from load.scaling.simulation import simulate
from load.scaling.traces import make_trace
from load.trace import Arrival, read_trace
from serve_app.core.status import Demand
from serve_app.policy.scaling import Bounds, Observation
from serve_app.policy.scaling.autoscaler import Autoscaler

SETTING = Setting(Hardware(), Bounds(1, 16, target_queue_depth=None, reserve=True, idle_s=300), slo_s=3)


@pytest.mark.parametrize("settings", GRID[::5], ids=str)
def test_the_model_decides_as_rays_own_policy_does(settings, monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(autoscaling_policy, "time", SimpleNamespace(time=lambda: clock.now_s))
    real = autoscaling_policy._apply_autoscaling_config(autoscaling_policy.default_autoscaling_policy)
    config = AutoscalingConfig(
        max_replicas=16,
        target_ongoing_requests=settings.target_share * 16,
        upscale_delay_s=settings.upscale_delay_s,
        downscale_delay_s=settings.downscale_delay_s,
    )
    model, rng = RayPolicy(settings), random.Random(0)
    state, ready, target, depth, seen = {}, 1, 1, 0, set()
    for tick in range(10_000):
        clock.now_s = tick / 2
        depth = rng.choice([0, 23, 71, 131, 401]) if rng.random() < 0.002 else depth
        ready = target if tick % 100 == 0 else min(ready, target)
        observation = Observation(
            clock.now_s, Demand(queued=depth), Hardware().capacity, ready, target - ready
        )

        modelled = model.decide(observation, SETTING.bounds).replicas
        context = SimpleNamespace(
            config=config,
            current_num_replicas=ready,
            target_num_replicas=target,
            total_num_requests=model.mean_depth,
            policy_state=state,
        )
        wanted, state = real(context)

        target = min(max(wanted, 1), 16)
        assert modelled == target
        seen.add(target)
    assert len(seen) > 1


def opening_of(shape, seed, seconds):
    return [arrival for arrival in make_trace(shape, seed, None) if arrival.at_s < seconds]


def test_a_wave_is_followed_with_fewer_misses_and_replicas_than_on_rays_defaults():
    trace = opening_of("wave", 0, 1800)

    outcome = SETTING.run_forebay(trace)

    assert SETTING.score(outcome).beats(SETTING.score(SETTING.run_ray(trace, RaySettings())))
    assert any("are expected" in decision.reason for _, decision in outcome.changes)


@pytest.mark.parametrize("seed", range(3))
def test_no_eager_setting_of_rays_is_both_cheaper_and_quicker_on_spikes(seed):
    trace = opening_of("spikes", seed, 900)
    eager = [each for each in GRID if (each.upscale_delay_s, each.look_back_period_s) == (0, 5)]

    ours = SETTING.score(SETTING.run_forebay(trace))

    assert not any(SETTING.score(SETTING.run_ray(trace, each)).beats(ours) for each in eager[seed::5])


@pytest.mark.parametrize("seed", range(3))
def test_a_tenfold_step_is_met_within_a_start_up_and_fifteen_seconds(seed):
    outcome = SETTING.run_forebay(opening_of("step", seed, 1920))

    met = next(moment for moment in outcome.timeline if moment.at_s >= 1800 + 90 + 15)
    assert met.ready >= 7  # 8 a second, for 12.7 s each, on 16 slots


def test_steady_traffic_settles_meets_its_target_and_goes_to_the_minimum_when_it_ends():
    rng, at_s = random.Random(0), 0.0
    trace = [
        Arrival(at_s := at_s + rng.expovariate(2.5), 100, 1 + int(rng.gammavariate(2, 100)))
        for _ in range(4500)
    ]

    outcome = simulate(trace, Autoscaler(), SETTING.bounds, SETTING.hardware, until_s=at_s + 700)

    assert sum(600 < changed_s < at_s for changed_s, _ in outcome.changes) <= 3
    assert sum(wait_s > 3 for wait_s in outcome.first_token_s[1500:]) <= 0.02 * 3000
    assert outcome.timeline[-1].billed == 1


def test_hours_of_surging_traffic_meet_a_strict_target():
    rng, at_s, trace = random.Random(0), 0.0, []
    while (at_s := at_s + rng.expovariate(2.8 if at_s % 1500 > 1440 else 1.5)) < 5 * 3600:
        trace.append(Arrival(at_s, 100, 1 + int(rng.gammavariate(2, 100))))
    bounds = replace(SETTING.bounds, miss_share=0.01)

    outcome = simulate(trace, Autoscaler(), bounds, replace(SETTING.hardware, slots=8), quick=True)

    later = outcome.first_token_s[len(trace) // 2 :]
    assert sum(wait_s > 3 for wait_s in later) <= 0.01 * len(later)
    assert any("is kept for bursts" in decision.reason for _, decision in outcome.changes)


def test_an_hour_of_real_chat_costs_little_more_than_the_best_fixed_fleet():
    if not (path := os.environ.get("FOREBAY_AZURE_TRACE")):
        pytest.skip("set FOREBAY_AZURE_TRACE to Azure's AzureLLMInferenceTrace_conv.csv of 2023")
    trace = read_trace(path)

    ours = SETTING.score(SETTING.run_forebay(trace))

    # Five replicas miss far more, so six are the best fixed fleet.
    assert ours.miss_share < 0.05
    assert ours.replica_seconds <= 1.15 * 6 * trace[-1].at_s


def test_the_command_draws_its_plot(tmp_path):
    (trace := tmp_path / "mine.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,9,9\n5,9,9\n")

    result = CliRunner().invoke(app, [str(trace), "--grid", "--out", str(tmp_path)])

    assert result.exit_code == 0, result.output
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")
