"""`python -m load.scaling FILE --gpus N`, and the costs that its simulated cluster charges."""

import json

import pytest
from typer.testing import CliRunner

from load.scaling import servegen
from load.scaling.__main__ import app
from load.scaling.comparison import Setting
from load.scaling.pool.cluster import Machines
from load.scaling.pool.simulation import Simulation
from load.scaling.replica import Hardware
from load.trace import Arrival, read_models
from serve_app.policy.pool.decide import decide
from serve_app.policy.scaling import Bounds

CSV = "TIMESTAMP,ContextTokens,GeneratedTokens,Model\n0,20000,500,a\n10,100,10,b\n100,100,10,c\n"


def rehearse(tmp_path, text, *options):
    (path := tmp_path / "trace").write_text(text)
    arguments = [
        str(path),
        "--out",
        str(tmp_path),
        "--no-plots",
        "--startup-s",
        "60",
        "--slo-s",
        "5",
        *options,
    ]
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})
    return json.loads((tmp_path / "scaling.json").read_text())["runs"][0] if not result.exit_code else result


def longest_waits_s(run, policy):
    return [round(model[policy]["longest_wait_s"]) for model in run["models"].values()]


def test_the_report_has_the_whole_pool_each_model_and_the_baselines(tmp_path):
    run = rehearse(tmp_path, CSV, "--gpus", "1", "--wake-s", "2")

    assert {"trace", "seed", "requests", "forebay", "ray", "fixed", "grid", "beaten_by", "decisions"} < set(
        run
    )
    assert (run["forebay"]["replica_seconds"], run["fixed"]["replica_seconds"]) == (100, 300)
    assert [round(3 * run[key]["miss_share"]) for key in ("forebay", "lru", "scale_to_zero")] == [0, 1, 3]
    assert longest_waits_s(run, "forebay") == [4, 4, 4]
    assert longest_waits_s(run, "lru")[1] > 20  # until the reply of a has ended
    assert longest_waits_s(run, "scale_to_zero")[1] > 300
    # Two swaps, the short reply between them, and a second to compute the prompt again.
    assert run["models"]["a"]["forebay"]["mean_pause_s"] == pytest.approx(4 + 1 + 4 + 1, abs=0.6)


def test_models_with_sizes_share_a_gpu_and_sleepers_need_host_memory(tmp_path):
    shared = rehearse(tmp_path, CSV, "--gpus", "1", "--model-gb", "15", "--model-gb", "a=60")
    assert shared["forebay"]["paused_share"] == shared["forebay"]["miss_share"] == 0

    assert longest_waits_s(rehearse(tmp_path, CSV, "--gpus", "1", "--host-gb", "12"), "forebay")[2] == 12


def test_with_a_gpu_for_each_model_the_pool_is_scale_to_zero(tmp_path):
    run = rehearse(tmp_path, CSV + "1000,100,10,a\n", "--gpus", "3")

    assert longest_waits_s(run, "forebay") == longest_waits_s(run, "scale_to_zero")
    assert run["forebay"]["replica_seconds"] == pytest.approx(
        run["scale_to_zero"]["replica_seconds"], rel=0.05
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffModel;Timestamp;Request tokens;Response tokens\r\nb;12,5;9;4\r\na;10;7;4\r\n",
        '{"time": "2026-01-01T00:00:10Z", "model": "a", "prompt_tokens": 7, "generated_tokens": 4}\n'
        '{"time": "2026-01-01T00:00:11Z", "prompt_tokens": 0, "generated_tokens": 0}\n'
        '{"time": "2026-01-01T00:00:12.5Z", "model": "b", "prompt_tokens": 9, "generated_tokens": 4}\n',
    ],
)
def test_all_models_are_timed_from_the_files_first_request(tmp_path, text):
    (path := tmp_path / "trace").write_text(text)

    assert read_models(path) == {"a": [Arrival(0, 7, 4)], "b": [Arrival(2.5, 9, 4)]}


def test_servegens_busiest_clients_become_models(tmp_path):
    for number, per_second in enumerate([1, 3, 0.1]):
        (tmp_path / f"chunk-{number}-trace.csv").write_text(f"0,{per_second},1,Gamma,1,1\n")

    made = CliRunner().invoke(servegen.app, [str(tmp_path), "--hours", "1", "--rate", "0.1", "--models", "2"])

    (path := tmp_path / "made").write_text(made.stdout)
    assert {name[-7:]: len(trace) for name, trace in read_models(path).items()} == {
        "chunk-0": 90,
        "chunk-1": 270,
    }


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n0,1,1\n", "--gpus 2", "needs a Model column"),
        (CSV + "200,1,1,\n", "--gpus 2", "line 5: this request names no model"),
        (CSV, "--wake-s 2", "--wake-s needs --gpus"),
        (CSV, "--gpus 2 --grid", "--grid does not go with --gpus"),
        (CSV, "--gpus 2 --min-replicas 1", "keeps 3 GPUs for 3 models"),
        (CSV, "--gpus 2 --model-gb d=1", "no request is for that model"),
        (CSV, "--gpus 2 --model-gb a=big", "takes GB or NAME=GB"),
        (CSV, "--gpus 2 --model-gb a=200", "a needs 4 GPUs"),
        (CSV, "--model d", "has requests for a, b, c"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, text, options, cause):
    assert cause in rehearse(tmp_path, text, *options.split()).output


def test_prompts_that_take_longer_than_a_turn_are_not_paused_for_ever():
    traces = {name: [Arrival(0, 100_000, 10)] for name in "ab"}  # each takes 50 s, ten times the guess
    setting = Setting(Hardware(prefill_ms_per_token=0.5), Bounds(0, 1, None, True, 300, 5), 5)

    def bounded(snapshot):
        assert snapshot.now_s < 1000
        return decide(snapshot)

    outcome = Simulation(traces, setting, Machines(1, wake_s=1, sleep_s=1)).deploy().play(bounded)
    assert max(outcome.first_tokens_s("a", "b")) < 300
