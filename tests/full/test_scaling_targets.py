"""The autoscaler against Ray's, and the model of Ray's against Ray's own code."""

import os
import random
from types import SimpleNamespace

import pytest
from ray.serve import autoscaling_policy
from ray.serve.config import AutoscalingConfig
from typer.testing import CliRunner

from load.scaling.__main__ import app
from load.scaling.comparison import Setting, grid_scores
from load.scaling.fleet import Hardware
from load.scaling.ray_policy import GRID, RayPolicy, RaySettings
from load.scaling.traces import SHAPES, make_trace
from load.trace import read_trace
from serve_app.core.status import Demand
from serve_app.policy.scaling import Bounds, Observation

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


def trace_of(name):
    path = os.environ.get("FOREBAY_AZURE_TRACE")
    if name != "azure":
        return make_trace(name, 0, read_trace(path) if path else None)
    if not path:
        pytest.skip("set FOREBAY_AZURE_TRACE to Azure's AzureLLMInferenceTrace_conv.csv of 2023")
    return read_trace(path)


@pytest.mark.parametrize("name", ["azure", "wave"])
def test_smooth_traffic_costs_a_fifth_less_than_on_rays_defaults_and_misses_no_more(name):
    trace = trace_of(name)

    ours, theirs = (
        SETTING.score(SETTING.run_forebay(trace)),
        SETTING.score(SETTING.run_ray(trace, RaySettings())),
    )

    assert ours.replica_seconds <= 0.8 * theirs.replica_seconds
    assert ours.miss_share <= theirs.miss_share


@pytest.mark.parametrize("name", ["azure", *SHAPES])
def test_no_setting_of_rays_is_both_cheaper_and_quicker(name, tmp_path):
    trace = trace_of(name)

    ours = SETTING.score(SETTING.run_forebay(trace))

    assert [name for name, score in grid_scores(trace, SETTING, tmp_path).items() if score.beats(ours)] == []


def test_the_command_draws_its_plot(tmp_path):
    result = CliRunner().invoke(app, ["spikes", "--out", str(tmp_path)])

    assert result.exit_code == 0, result.output
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")
