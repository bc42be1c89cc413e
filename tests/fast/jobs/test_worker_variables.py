"""Each variable of RunPod's own vLLM worker is honoured, refused, or named as ignored."""

import os

import pytest

from serve_app.cli.runpod_settings import worker_settings
from serve_app.core.errors import ConfigError
from tests.support.programs import ROOT


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """The settings for a model folder, on a machine with two GPUs."""
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA L4'\necho 'NVIDIA L4'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "config.json").write_text("{}")
    return lambda **variables: worker_settings({"MODEL_NAME": str(tmp_path), **variables})


def test_a_variable_means_what_the_flag_of_that_name_means(settings):
    worker = settings(
        MODEL_REVISION="v2",
        MAX_MODEL_LEN="8k",
        MAX_NUM_BATCHED_TOKENS="0",
        TENSOR_PARALLEL_SIZE="2",
        TRUST_REMOTE_CODE="1",
        ENABLE_PREFIX_CACHING="off",
        TOKENIZER_NAME="org/tokenizer",
        CUSTOM_CHAT_TEMPLATE="{{ messages[0].content }}",
        OPENAI_SERVED_MODEL_NAME_OVERRIDE="chat",
        ENABLE_LORA="true",
        LORA_MODULES='[{"name": "sql", "path": "org/sql"}]',
        DTYPE="bfloat16",
        VLLM_EXTRA_ARGS="--dtype half --override-generation-config '{\"temperature\": 0.5}'",
    )

    (model,) = worker.settings.models
    assert (model.name, model.revision, model.context_tokens, model.gpus) == ("chat", "v2", 8000, 2)
    assert (model.trust_remote_code, model.tokenizer, model.prefill_tokens) == (True, "org/tokenizer", None)
    assert (model.chat_template, model.sampling_defaults.temperature) == ("{{ messages[0].content }}", 0.5)
    assert model.vllm == {"dtype": "half", "enable_prefix_caching": False}
    assert (worker.live.adapters["sql"].model, worker.live.adapters["sql"].path) == ("chat", "org/sql")


def test_a_variable_overrides_a_config_and_leaves_the_rest_of_it():
    worker = worker_settings({"MAX_MODEL_LEN": "2048", "SEED": "3"}, ROOT / "configs" / "t4.yaml")

    (model,) = worker.settings.models
    assert (model.context_tokens, model.slots, model.gpu, model.gpus) == (2048, 16, "T4", 1)
    assert (model.vllm["seed"], model.vllm["dtype"]) == (3, "float16")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_MODEL_LEN", "long"),
        ("MAX_NUM_SEQS", "0"),
        ("ENFORCE_EAGER", "maybe"),
        ("DISTRIBUTED_EXECUTOR_BACKEND", "external_launcher"),
        ("OPENAI_RESPONSE_ROLE", "bot"),
        ("ROPE_SCALING", '{"factor": 2}'),
        ("DATA_PARALLEL_SIZE", "2"),
        ("VLLM_EXTRA_ARGS", "--no-such-flag"),
        ("VLLM_EXTRA_ARGS", "--dtype 'half"),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_refused_by_its_name(settings, name, value):
    with pytest.raises(ConfigError, match=name):
        settings(**{name: value})


@pytest.mark.parametrize(
    "name", ["RAW_OPENAI_OUTPUT", "SWAP_SPACE", "NUM_SPECULATIVE_TOKENS", "ROOT_PATH", "MAX_LOG_LEN"]
)
def test_a_variable_with_no_effect_is_named(settings, name):
    assert any(note.startswith(f"Ignoring {name}") for note in settings(**{name: "1"}).notes)


@pytest.mark.parametrize("has_gpu", [True, False])
def test_what_a_template_sets_by_default_starts_a_worker(settings, has_gpu):
    os.environ["CUDA_VISIBLE_DEVICES"] = "0" * has_gpu
    auto = dict.fromkeys(
        ["MAX_MODEL_LEN", "TOKENIZER_MODE", "KV_CACHE_DTYPE", "LORA_DTYPE", "DEVICE"], "auto"
    )
    off = dict.fromkeys(["SKIP_TOKENIZER_INIT", "RAY_WORKERS_USE_NSIGHT", "DISABLE_LOG_STATS"], "false")
    one = dict.fromkeys(["PIPELINE_PARALLEL_SIZE", "MAX_PARALLEL_LOADING_WORKERS", "MAX_LORAS"], "1")

    worker = settings(**auto, **off, **one, DISTRIBUTED_EXECUTOR_BACKEND="mp", GPU_MEMORY_UTILIZATION="0.95")

    assert worker.settings.models[0].gpus == has_gpu
