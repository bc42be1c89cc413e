import json
import math
import random
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from load.scaling import ablation
from load.scaling.__main__ import app
from load.scaling.comparison import Score, Setting
from load.scaling.fleet import Hardware
from load.scaling.ray_policy import GRID
from load.scaling.simulation import simulate
from load.scaling.traces import make_day, make_trace
from load.trace import Arrival
from serve_app.policy.scaling import Bounds, Decision

BOUNDS = Bounds(min_replicas=1, max_replicas=16, target_queue_depth=None, reserve=True, idle_s=300)


class Schedule:
    """A policy that follows a timetable."""

    def __init__(self, replicas_at):
        self._replicas_at = replicas_at
        self.startups_s = []

    def decide(self, observation, bounds):
        return Decision(self._replicas_at(observation.now_s), "As planned.")

    def replica_started(self, startup_s):
        self.startups_s.append(startup_s)


def test_waits_agree_with_erlangs_formula():
    rng, at_s = random.Random(0), 0.0
    trace = [
        Arrival(at_s := at_s + rng.expovariate(30), 1, round(rng.expovariate(0.01))) for _ in range(3000)
    ]

    outcome = simulate(trace, Schedule(lambda _: 1), BOUNDS, Hardware(slots=4, step_ms=1))

    # Erlang C for a load of 3 on 4 servers.
    assert outcome.miss_share(0.0011) == pytest.approx(0.509, abs=0.06)


def test_a_replica_is_paid_for_while_it_starts_and_drains_and_its_streams_move():
    policy = Schedule(lambda now_s: 2 if now_s < 20 else 1)

    outcome = simulate([Arrival(0, 1, 30)] * 2, policy, BOUNDS, Hardware(1, 1000, startup_s=10), until_s=60)

    assert outcome.first_token_s == [1, 11]
    assert outcome.replica_seconds == 60 + 23
    assert policy.startups_s == [10, 10]
    # The second had 17 s left when it moved at 23 s, and the first frees the slot at 30 s.
    assert max(moment.at_s for moment in outcome.timeline if moment.running) == 46.5


def test_prefill_delays_the_next_prompt_and_the_kv_cache_holds_requests_back():
    hardware = Hardware(step_ms=1000, prefill_ms_per_token=1, kv_tokens=2500)

    outcome = simulate([Arrival(0, 1000, 10)] * 3, Schedule(lambda _: 1), BOUNDS, hardware)

    assert outcome.first_token_s == pytest.approx([2, 3, 14])


@pytest.mark.parametrize(("shape", "per_second"), [("wave", 5.5), ("bursts", 4), ("spikes", 2.35)])
def test_made_up_traces_have_their_rate_and_the_given_sizes(shape, per_second):
    trace = make_trace(shape, 0, [Arrival(0, 7, 9)])

    assert len(trace) / 3600 == pytest.approx(per_second, rel=0.15)
    assert {arrival[1:] for arrival in trace} == {(7, 9)}


def test_a_day_has_five_times_the_traffic_at_noon():
    day = make_day([Arrival(number / 2, 7, 9) for number in range(50)], hours=4, seed=0)

    night, noon = (sum(start_s <= at_s < start_s + 600 for at_s, *_ in day) for start_s in (0, 6900))
    assert noon == pytest.approx(1200, rel=0.02)
    assert noon / night == pytest.approx(5, rel=0.15)


@pytest.mark.parametrize("guess", [0, 3, 40])
@pytest.mark.parametrize(("misses", "replicas"), [(0, 10), (0.3, 7), (0.99, 1)])
def test_the_best_fixed_fleet_is_the_smallest_that_meets_the_target(guess, misses, replicas):
    setting = Setting(Hardware(slots=1, step_ms=100), replace(BOUNDS, miss_share=misses), slo_s=3)

    assert setting.best_fixed([Arrival(1, 1, 40)] * 10, Score(guess, 0)).replicas == replicas


def test_the_quick_fleet_agrees_with_the_schedulers():
    trace = [arrival for arrival in make_trace("bursts", 0, None) if 300 < arrival.at_s < 560]
    policy = Schedule(lambda now_s: 2 if now_s < 410 else 9 if now_s < 540 else 5)

    real, quick = (simulate(trace, policy, BOUNDS, Hardware(), quick=each) for each in (False, True))

    assert quick.replica_seconds == real.replica_seconds
    assert 0.2 < quick.miss_share(3) == pytest.approx(real.miss_share(3), rel=0.02)


def test_ray_is_tuned_until_it_meets_the_target():
    setting = Setting(Hardware(slots=4, step_ms=100, startup_s=5), BOUNDS, slo_s=3, quick=True)
    trace = [Arrival(60 * math.sqrt(number / 30), 1, 100) for number in range(120)]

    settings, score = setting.tuned_ray(trace)

    looser = replace(settings, target_share=settings.target_share + 0.01)
    assert score.miss_share <= 0.05 < setting.score(setting.run_ray(trace, looser)).miss_share


def test_the_ablation_takes_out_every_rule_and_moves_every_constant(trace_file):
    trace_file.write_text(trace_file.read_text() + "8,50,200\n" * 40 + "20,50,200\n")

    result = CliRunner().invoke(ablation.app, [str(trace_file), "--miss-share", "0.05", "--startup-s", "1"])

    assert result.exit_code == 0, result.output
    bills = {line[:46].strip(): line[46:53].strip() for line in result.output.splitlines()}
    assert {f"without {rule}" for rule in ablation.RULES} | {"RECENT_S = 60", "GAIN = 6"} <= bills.keys()
    assert bills["without orders for a backlog"] != bills["the whole policy"]


@pytest.fixture
def trace_file(tmp_path):
    path = tmp_path / "mine.csv"
    path.write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(f"{n / 2},50,200\n" for n in range(16))
    )
    return path


def test_the_command_runs_a_users_trace_and_settings_and_keeps_the_grid(trace_file, tmp_path):
    def run(*options):
        arguments = [str(trace_file), "--grid", "--decisions", "--no-plots", "--out", str(tmp_path), *options]
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, result.output
        return result.output, json.loads((tmp_path / "scaling.json").read_text())["runs"][0]

    output, first = run("--slots", "8", "--startup-s", "8")
    _, again = run("--slots", "8", "--startup-s", "8")
    _, roomy = run("--slots", "64")

    assert "Each replica holds 8." in output
    assert roomy["fixed"] == {"replicas": 1, **roomy["forebay"]}
    assert len(first["grid"]) == len(GRID) == 48
    assert again == first
    assert first["forebay"]["miss_share"] > 0 == roomy["forebay"]["miss_share"]
    assert len(list((tmp_path / "ray-grid").iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["waves"], "neither a file nor one of wave"),
        (["--min-replicas", "17"], "is above --max-replicas"),
        (["--idle-s", "inf"], "must be a finite number"),
        (["mine.csv", "--runs", "3"], "need one of"),
        (["wave", "--day-hours", "2"], "need a file"),
        (["--quick", "--kv-tokens", "9000"], "--quick knows only slots"),
        (["--sizes", "absent.csv"], "Cannot read"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, cause):
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})

    assert result.exit_code != 0
    assert cause in result.output


@pytest.mark.parametrize(
    ("values", "shown"),
    [("HEADROOM=9, GAIN=3", "HEADROOM = 9, GAIN = 3"), ("HEADROOM", "NAME=NUMBER"), ("AIM=1", "one of ")],
)
def test_the_ablation_tries_given_constants_and_refuses_others(trace_file, values, shown):
    result = CliRunner().invoke(ablation.app, [str(trace_file), "--set", values], env={"COLUMNS": "200"})

    assert shown in result.output
    assert (result.exit_code == 0) == (" = " in shown)
