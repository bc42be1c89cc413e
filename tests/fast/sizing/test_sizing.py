import json
import re

import pytest

from serve_app.config.gpus import GPU_TYPES
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError
from serve_app.sizing.families import BeyondFormula
from serve_app.sizing.fit import check_fit
from serve_app.sizing.memory import GIB, Setup, budget
from serve_app.sizing.rules import fit
from tests.support.architectures import (
    AWQ,
    DEEPSEEK_V3,
    GPT_OSS_20B,
    LLAMA2_7B,
    PHI3,
    QWEN3_8B,
    QWEN3_32B,
    QWEN3_NEXT,
    model_folder,
)

GEMMA2 = {**QWEN3_8B, "model_type": "gemma2", "num_hidden_layers": 8}


def on(gpu, **settings):
    return Setup(gpu=GPU_TYPES[gpu], **{"slots": 16, **settings})


def test_phi3_on_a_t4_holds_three_contexts_and_not_sixteen():
    sized = fit(PHI3, on("T4", gpu_memory_utilization=0.85, enforce_eager=True, prefill_tokens=512))

    assert sized.weight_bytes / GIB == pytest.approx(7.1, abs=0.05)
    assert sized.kv_bytes_per_token == 384 * 1024
    assert 13_000 < sized.kv_tokens < 15_000


@pytest.mark.parametrize(
    ("settings", "kib"),
    [
        ({}, 144),  # 8 KV heads, not the 32 attention heads
        ({"kv_cache_dtype": "fp8"}, 72),
        ({"dtype": "float32"}, 288),
        ({"gpus": 4}, 36),
        ({"gpus": 16}, 18),  # a head is copied, never halved
    ],
)
def test_kv_bytes_follow_the_kv_heads_and_their_type(settings, kib):
    assert budget(QWEN3_8B, on("H100", **settings)).kv_bytes_per_token == kib * 1024


@pytest.mark.parametrize(
    ("stored", "argument", "gib"),
    [
        (None, None, 12.55),
        (AWQ["quantization_config"], None, 3.62),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, None, 6.52),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8}}}},
            None,
            6.52,
        ),
        (None, "fp8", 6.52),
    ],
)
def test_quantising_shrinks_the_layers_but_not_the_embeddings(stored, argument, gib):
    sized = budget({**LLAMA2_7B, "quantization_config": stored}, on("L4", quantization=argument))

    assert sized.weight_bytes / GIB == pytest.approx(gib, abs=0.01)


@pytest.mark.parametrize(
    ("config", "setup", "remedy"),
    [
        (PHI3, on("T4", dtype="bfloat16"), "'vllm.dtype: float16'"),
        (PHI3, on("T4", kv_cache_dtype="fp8_e5m2"), "Remove 'vllm.kv_cache_dtype'"),
        (GEMMA2, on("T4", dtype="float16"), "'vllm.dtype: float32'"),
        (PHI3, on("L4", quantization="awq"), "quantised copy"),
        (PHI3, on("L4", context_tokens=8192), "'context_tokens: 4096'"),
        (PHI3, on("L4", gpus=3), "one of: 1, 2, 4, 8"),
        (QWEN3_8B, on("T4"), "a 4-bit copy of the model (AWQ or GPTQ); 'gpus_per_replica: 2'; 'gpu: L4'"),
        (QWEN3_8B, on("L4"), "'vllm.kv_cache_dtype: fp8'"),
        ({**QWEN3_32B, "num_hidden_layers": 4000}, on("T4"), "a smaller model"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(config, setup, remedy):
    with pytest.raises(ConfigError, match=re.escape(remedy)):
        fit(config, setup)


def test_the_context_that_a_refusal_offers_is_the_longest_that_fits():
    with pytest.raises(ConfigError, match="beyond the KV cache") as refusal:
        fit(QWEN3_8B, on("L4"))
    offered = int(re.search(r"context_tokens: (\d+)", str(refusal.value))[1])

    assert fit(QWEN3_8B, on("L4", context_tokens=offered)).kv_tokens == offered
    with pytest.raises(ConfigError):
        fit(QWEN3_8B, on("L4", context_tokens=offered + 1))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({"sliding_window": 4096}, {}),
        ({}, {"cpu_offload_gb": 4}),
        ({}, {"kv_cache_memory_bytes": 6 * GIB}),
        (
            {"max_position_embeddings": 131072, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
            {"gpus": 2, "context_tokens": 131072},
        ),
    ],
)
def test_a_context_that_vllm_can_hold_is_not_refused(model, settings):
    assert fit({**QWEN3_8B, **model}, on("L4", **settings)).longest_context_tokens >= 40960


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "deepseek_v3", "index_head_dim": 128}, "sparse attention"),
        ({"layer_types": 3}, "unusual type"),
        ({"layer_types": ["conv"]}, "'conv'"),
        ({"audio_config": {"depth": 2}}, "audio"),
        ({"model_type": "novel"}, "'novel'"),
        ({"hidden_size": None}, "no 'hidden_size'"),
        ({"intermediate_size": [1, 2]}, "'intermediate_size'"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "'aqlm'"),
        ({"quantization_config": {"quant_method": "awq"}}, "this form of 'awq'"),
    ],
)
def test_an_architecture_beyond_the_formula_gets_no_figure(change, reason):
    with pytest.raises(BeyondFormula, match=reason):
        fit({**QWEN3_8B, **change}, on("H100"))


def test_check_applies_the_gpu_types_rules_without_the_model(tmp_path):
    absent = str(tmp_path / "absent")

    (skipped,) = check_fit(ModelSettings(model=absent, gpu="T4"), download=False)
    assert "config.json" in skipped
    with pytest.raises(ConfigError, match="no bfloat16"):
        check_fit(ModelSettings(model=absent, gpu="T4", vllm={"dtype": "bfloat16"}), download=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_check_sizes_the_model_for_the_gpu_at_hand(tmp_path, encoding):
    model = ModelSettings(model=model_folder(tmp_path, QWEN3_32B, encoding))

    assert "names no 'gpu'" in check_fit(model, download=False)[0]
    assert "does not know" in check_fit(model, download=False, gpu="B200")[0]
    assert check_fit(model, download=False, gpu="A100") == []  # it may be the 80 GB one
    with pytest.raises(ConfigError, match="The weights"):
        check_fit(model, download=False, gpu="L4")


def test_check_names_an_argument_of_the_wrong_type():
    model = ModelSettings(model="any", gpu="T4", vllm={"gpu_memory_utilization": "85%"})

    with pytest.raises(ConfigError, match=r"vllm\.gpu_memory_utilization"):
        check_fit(model, download=False)


def test_other_engines_have_nothing_to_fit():
    model = ModelSettings(model="any", engine="simulated", gpu="T4", vllm={"dtype": "bfloat16"})

    assert check_fit(model, download=False) == []


def test_latent_attention_keeps_one_vector_that_more_gpus_do_not_split():
    sized = fit(DEEPSEEK_V3, on("H200", gpus=8))

    assert sized.shape.parameters / 1e9 == pytest.approx(671, abs=0.5)
    assert sized.kv_bytes_per_token == 61 * (512 + 64) * 2


def test_mxfp4_shrinks_only_the_experts_and_a_window_halves_a_long_request():
    sized = fit(GPT_OSS_20B, on("L4", context_tokens=131072))

    assert sized.weight_bytes / GIB == pytest.approx(12.8, abs=0.05)
    assert sized.requests_of(131072) == pytest.approx(2 * sized.kv_tokens / 131072, rel=0.04)


def test_a_recurrent_state_costs_a_short_request_more_than_its_tokens():
    sized = fit(QWEN3_NEXT, on("H200", gpus=2))

    assert sized.kv_bytes_per_token == 12 * 2 * 256 * 2
    # One block of tokens, and three states in each of three groups.
    assert sized.requests_of(100) == pytest.approx(sized.kv_tokens / ((1 + 3 * 3) * 544), rel=0.01)


def test_a_pipeline_needs_only_its_tensor_parallel_part_to_divide_the_heads():
    assert fit(QWEN3_32B, on("L40S", gpus=3, pipeline_parallel_size=3)).kv_bytes_per_token == 22 * 4096


def test_quantisation_is_also_read_from_a_file_beside_the_config(tmp_path):
    model = ModelSettings(model=model_folder(tmp_path, QWEN3_32B), gpu="L40S", context_tokens=4096)
    with pytest.raises(ConfigError, match="The weights"):
        check_fit(model, download=False)

    (tmp_path / "model/hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))

    assert check_fit(model, download=False) == []


def test_a_start_leaves_a_close_call_to_vllms_own_measurement(tmp_path):
    model = ModelSettings(model=model_folder(tmp_path, QWEN3_8B), gpu="L4", context_tokens=32768)

    with pytest.raises(ConfigError, match="beyond the KV cache"):
        check_fit(model, download=False)
    assert check_fit(model, download=True) == []
