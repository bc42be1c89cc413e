"""`forebay serve`, up to the point where Ray would start."""

import json
import os
import re
import shlex

import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli.main import app
from serve_app.cli.serve import support
from serve_app.cli.serve.flags import flag, known_flags
from serve_app.config.file import parse_config
from serve_app.config.live import LiveSettings
from serve_app.core.errors import ConfigError
from serve_app.gateway.frontend.keys import Keyring
from tests.support.programs import ROOT
from tests.support.vllm_lines import PUBLIC_LINES, SMALL, SPELLINGS, translated


def model_of(line, engine="vllm"):
    return translated(line, engine).config().settings.models[0]


@pytest.fixture
def printed(monkeypatch, tmp_path):
    """Prints the config for a model folder, on a machine with no GPU."""
    monkeypatch.setattr(os, "environ", {**os.environ, "PATH": str(tmp_path)})

    def print_config(flags="", architecture="LlamaForCausalLM"):
        (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
        words = ["serve", str(tmp_path), *shlex.split(flags), "--print-config"]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        return parse_config(yaml.safe_load(result.stdout)), result

    return print_config


@pytest.mark.parametrize("line", PUBLIC_LINES + SPELLINGS)
def test_a_line_is_read_without_vllm(line):
    assert model_of(line).model in line.split()[:2]


def test_the_switches_of_vllms_api_become_settings():
    line = (
        "m --max-logprobs 64 --enable-force-include-usage --return-tokens-as-token-ids "
        "--enable-tokenizer-info-endpoint --enable-server-load-tracking"
    )

    config = translated(line, "transformers").config()

    http = config.live.http
    assert http.force_include_usage and http.return_tokens_as_token_ids and http.tokenizer_info
    assert config.settings.models[0].max_logprobs == 64


@pytest.mark.parametrize(("kept", "running"), [(2, 2), (64, 8)])
def test_a_line_that_keeps_few_adapters_runs_no_more_than_it_keeps(kept, running):
    model = model_of(f"m --enable-lora --max-cpu-loras {kept}")

    assert (model.kept_adapters, model.max_loras) == (kept, running)


def test_lora_modules_become_live_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sql").mkdir()
    line = """m --enable-lora --max-lora-rank 64 --lora-modules a=sql '{"name": "b", "path": "org/b"}'"""

    config = translated(line, "transformers").config()

    assert (config.settings.models[0].lora, config.settings.models[0].max_lora_rank) == (True, 64)
    paths = {name: adapter.path for name, adapter in config.live.adapters.items()}
    assert paths == {"a": str(tmp_path / "sql"), "b": "org/b"}


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_the_flags_for_images_become_settings(engine):
    line = (
        "m --limit-mm-per-prompt.image 1999 --mm-processor-kwargs.max_pixels 9 --allowed-media-domains a.test"
    )

    config = translated(line, engine).config()

    model, live = config.settings.models[0], config.live
    assert (model.max_images, model.image_processor) == (1999, {"max_pixels": 9})
    assert (live.limits.images, live.http.image_hosts) == (1999, ["a.test"])
    assert model_of("m --language-model-only", engine).max_images == 0


def test_a_switch_is_turned_off_by_its_opposite():
    model = model_of("m --disable-prefix-caching --enable-sliding-window --disable-log-requests")

    assert model.vllm == {"enable_prefix_caching": False, "disable_sliding_window": False}


def test_every_spelling_of_a_value_is_read():
    model = model_of(
        "m --max-model-len=32k --max_num_seqs 4 -tp 2 -pp 2 --max-num-batched 8K -sc.a.b+ x,y -O3"
    )

    assert (model.context_tokens, model.slots, model.gpus, model.prefill_tokens) == (32000, 4, 4, 8192)
    assert model.vllm["speculative_config"] == {"a": {"b": ["x", "y"]}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_wins_over_a_config_file(tmp_path, encoding):
    text = (
        "model: m\r\nmax_model_len: 4k\r\nport: 9000\r\nserved-model-name: [a, b]\r\nenforce-eager: false\r\n"
    )
    (tmp_path / "c.yaml").write_text(text + "allowed-origins: ['*']\r\n", encoding)

    config = translated(f"--port 9001 --config={tmp_path / 'c.yaml'}").config()

    model = config.settings.models[0]
    assert (model.names, model.context_tokens, model.vllm) == (["a", "b"], 4000, {"enforce_eager": False})
    assert (config.document["http_options"]["port"], config.live.http.allowed_origins) == (9001, ["*"])


def test_the_servers_flags_become_settings():
    config = translated(
        "m --served-model-name a b --chat-template t.jinja --tool-call-parser hermes "
        "--enable-auto-tool-choice --reasoning-parser qwen3 -asc 2 "
        "--default-chat-template-kwargs.enable_thinking false "
        "--override-generation-config.temperature 0.5 --ssl-keyfile k --ssl-certfile c --host :: "
        "--min-replicas 0 --max-replicas 3 --enable-log-requests --max-num-queued-reqs 7"
    ).config()

    model, scaling = config.settings.models[0], config.live.scaling_of("a")
    assert (model.names, model.chat_template, model.vllm) == (["a", "b"], "t.jinja", {})
    assert (model.tool_format, model.reasoning_format) == ("hermes", "qwen3")
    assert (model.generation_config, model.sampling_defaults.temperature) == ("auto", 0.5)
    assert model.chat_template_kwargs == {"enable_thinking": False}
    assert (scaling.min_replicas, scaling.max_replicas, config.gateways) == (0, 3, 2)
    assert (config.live.http.access_log, config.live.limits.queue_requests) == ("-", 7)
    assert config.document["http_options"] == dict(host="::", port=8000, ssl_keyfile="k", ssl_certfile="c")  # noqa: C408


@pytest.mark.parametrize(
    "flags",
    ["--nnodes 2 --node-rank 0 --master-addr head --master-port 29501", "--distributed-executor-backend ray"],
)
def test_both_of_vllms_ways_across_machines_become_one_replica_on_two_nodes(flags):
    (model,) = translated(f"m -tp 8 -pp 2 {flags}").config().settings.models

    assert (model.gpus, model.nodes, model.vllm["pipeline_parallel_size"]) == (16, 2, 2)


def test_data_parallelism_becomes_replicas_and_vllms_defaults_mean_none():
    config = translated("m -dp 3 --generation-config vllm").config()

    assert config.live.scaling_of("m").min_replicas == 3
    assert config.settings.models[0].generation_config == "none"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --lora-modules a=b", "--lora-modules needs --enable-lora"),
        ("m --enable-lora --lora-modules a", "--lora-modules: expected NAME=PATH"),
        ("m --enable-lora --lora-modules a=b a=c", "'a' is given twice"),
        ("m --limit-mm-per-prompt.video 1", "--limit-mm-per-prompt: .*no video"),
        ("m --allowed-local-media-path /pictures", "--allowed-local-media-path: .*never read"),
        ("m --allowed-media-domains https://a.test", "--allowed-media-domains.*is not a host"),
        ("m --distributed-executor-backend external_launcher", "--distributed-executor-backend: .*Remove it"),
        ("m -tp 16 --nnodes 2 --node-rank 1 --headless", "--node-rank: .*ray start"),
        ("m -tp 8 --nnodes 3", "8 GPUs do not spread evenly over 3 nodes"),
        ("m -dp 8 -ep", "--data-parallel-size with --enable-expert-parallel"),
        ("m --ssl-cert-reqs 2", "--ssl-cert-reqs: .*proxy"),
        ("m --max-model-lem 5", "Did you mean --max-model-len"),
        ("m --rope-scaling {}", "--rope-scaling: .*--hf-overrides"),
        ("m --max-model-len 1.5K", "--max-model-len: expected a whole number"),
        ("m --max-num-seqs 0", "--max-num-seqs: .*greater than 0"),
        ("m --dtype fp16", "--dtype: expected one of"),
        ("m --hf-overrides {a}", "--hf-overrides: expected JSON"),
        ("m --tool-call-parser hermis", "--tool-call-parser: .*Did you mean 'hermes'"),
        ("m --structured-outputs-config.backend xgrammar", "--structured-outputs-config .*guidance"),
        ("m --min-replicas 3 --max-replicas 2", "--min-replicas"),
        ("m -tp 0", "--tensor-parallel-size: expected 1 or more"),
        ("m -cc.mode", "expected one argument"),
        ("m --api-key ''", "--api-key: a key cannot be empty"),
        ("m --enforce-eager true", "belong to no flag"),
        ("--port 1", "Name a model"),
    ],
)
def test_a_refusal_names_the_flag_and_the_remedy(line, message):
    with pytest.raises(ConfigError, match=message):
        model_of(line)


def test_no_flag_of_vllms_server_is_passed_over_in_silence():
    samples = {"bool": "", "true": "", "int": "3", "float": "3", "json": '{"a":1}'}
    plain = translated("m")
    for name, entry in known_flags().items():
        if not entry.get("server") or name in (*support.ALWAYS, "config", "engine", "gpus", "print_config"):
            continue
        value = entry["choices"][1] if "choices" in entry else samples.get(entry["type"], "x")
        if [value] == support.AS_IT_IS.get(name) or name == "cohere_is_reasoning_model":
            continue
        try:
            assert translated(f"m {flag(name)} {shlex.quote(value) if value else ''}") != plain, name
        except ConfigError as error:
            assert flag(name) in str(error) and "no such setting" not in str(error)


def test_the_tables_name_only_flags_that_exist():
    assert {*support.REFUSED, *support.IGNORED, *support.ALWAYS, *support.TUNING} <= known_flags().keys()


def test_transformers_honours_what_it_can_and_names_the_rest():
    line = translated(f"{SMALL} -tp 1 --kv-cache-dtype auto", "transformers")

    model = line.config().settings.models[0]
    assert (model.transformers.dtype, model.context_tokens, model.slots) == ("float16", 1024, 1)
    assert "Ignoring --gpu-memory-utilization, --enforce-eager" in line.notes[0]
    with pytest.raises(ConfigError, match="--quantization, --tensor-parallel-size: the transformers engine"):
        translated("m -q awq -tp 2", "transformers")


@pytest.mark.parametrize(
    "line",
    ["m --api-kee=hush", "m --api-kee hush", "m --api=hush", "m --api-key hush,", "m --enforce-eager hush"],
)
def test_a_mistyped_line_does_not_echo_its_key(line):
    with pytest.raises(ConfigError) as refusal:
        translated(line)
    assert "hush" not in str(refusal.value)


def test_keys_go_to_the_environment_and_never_to_the_config(printed):
    os.environ["FOREBAY_API_KEYS"] = "ann:hush-0"

    _, result = printed("--api-key hush-1 hush:2 '#hush-3' --hf-token hush-4")

    assert "hush" not in result.stdout + result.stderr
    assert "Set FOREBAY_API_KEYS" in result.stderr and os.environ["HF_TOKEN"] == "hush-4"
    keyring = Keyring(LiveSettings)
    assert len({keyring.identify(key) for key in (b"hush-0", b"hush-1", b"hush:2", b"#hush-3")}) == 4


def test_vllms_variable_for_a_key_closes_the_server_too(printed):
    os.environ["VLLM_API_KEY"] = "hush"
    printed()
    assert Keyring(LiveSettings).identify(b"hush").startswith("key-")


@pytest.mark.parametrize(
    ("flags", "architecture", "engine", "task"),
    [
        ("", "LlamaForCausalLM", "transformers", "generate"),
        ("-tp 2", "LlamaForCausalLM", "vllm", "generate"),
        ("--engine vllm --runner pooling", "LlamaForCausalLM", "vllm", "embed"),
        ("", "BertForSequenceClassification", "transformers", "rerank"),
    ],
)
def test_a_printed_config_has_its_engine_and_task(printed, flags, architecture, engine, task):
    model = printed(flags, architecture)[0].settings.models[0]
    assert (model.engine, model.task) == (engine, task)


def test_the_manuals_lines_and_config_work():
    page = (ROOT / "docs/from-vllm.md").read_text()
    lines = re.findall(r"^forebay serve (.*?)(?: --engine.*)?$", page, re.MULTILINE)

    assert [model_of(line).context_tokens for line in lines] == [32000, 16000, 32000]
    assert parse_config(yaml.safe_load(re.search("```yaml(.*?)```", page, re.DOTALL)[1])).live.scaling
