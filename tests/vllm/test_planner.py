"""`forebay plan` and `forebay check`, against vLLM's own code. No weights are loaded."""

import pytest
import torch
import yaml
from transformers import AutoConfig
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import ModelRegistry
from vllm.platforms.interface import Platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core import kv_cache_utils

from serve_app.cli.check import check
from serve_app.config.gpus import GPU_TYPES
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError
from serve_app.engines.vllm.arguments import typed_arguments
from serve_app.sizing.memory import GIB, Setup, budget
from tests.support.architectures import (
    DEEPSEEK_V3,
    GPT_OSS_20B,
    LLAMA2_7B,
    PHI3,
    QWEN3_NEXT,
    decoder,
    model_folder,
)
from tests.support.real_models import ON_GPU
from tests.support.server import load_config

IS_0_32 = hasattr(kv_cache_utils, "get_kv_cache_configs")
CACHE_BYTES, PREFILL_TOKENS = 8 * GIB, 512
GEMMA3 = decoder("gemma3_text", 34, 2560, 8, 4, 10240, 262208, 131072, head_dim=256, sliding_window=1024)
GRANITE = {
    **decoder("granitemoehybrid", 20, 2048, 32, 8, 8192, 100352, 131072, num_local_experts=0),
    "layer_types": (["mamba"] * 9 + ["attention"]) * 2,
    "mamba_n_heads": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "mamba_expand": 2,
    "mamba_d_conv": 4,
}
MODELS = {
    "Phi3ForCausalLM": PHI3,
    "Gemma3ForCausalLM": GEMMA3,
    "GptOssForCausalLM": GPT_OSS_20B,
    "Qwen3NextForCausalLM": QWEN3_NEXT,
    "GraniteMoeHybridForCausalLM": GRANITE,
    "DeepseekV3ForCausalLM": DEEPSEEK_V3,
}


def vllms_concurrency(config, folder):
    """What vLLM logs as its maximum concurrency, from its own layers, built with no memory."""
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()
        try:
            with torch.device("meta"):
                initialize_model(config)
            layers = config.compilation_config.static_forward_context
            if config.model_config.is_hybrid:
                backend = next(layer.attn_backend for layer in layers.values() if hasattr(layer, "attn_type"))
                Platform._align_hybrid_block_size(config, backend)
            config.cache_config.kv_cache_layout = "LBNHC"
            return kv_cache_utils.get_kv_cache_capacity(config, cache_layout(config, layers))[1]
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


def cache_layout(config, layers):
    if IS_0_32:
        cached = {name: layer for name, layer in layers.items() if hasattr(layer, "get_kv_cache_spec")}
        specs = {name: layer.get_kv_cache_spec(config) for name, layer in cached.items()}
        return kv_cache_utils.get_kv_cache_configs(config, [specs], [CACHE_BYTES])[0]
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    by_worker = [get_kv_cache_layer_configs(config)]
    return plan_kv_cache(config, by_worker, [CACHE_BYTES], get_global_kv_cache_groups(config, by_worker))[0]


@pytest.mark.skipif(ON_GPU, reason="the layers are built for the CPU")
@pytest.mark.parametrize("architecture", MODELS)
def test_the_planner_fits_as_many_contexts_as_vllm(architecture, tmp_path, monkeypatch):
    # On CPUs with these, vLLM lays out some caches otherwise than on a GPU.
    for feature in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        monkeypatch.setattr(torch.cpu, feature, lambda: False)
    if architecture == "Qwen3NextForCausalLM" and IS_0_32:  # which keeps no checkpoint for it
        monkeypatch.setattr("serve_app.sizing.kv_cache._CACHED_STATE_BLOCKS", 2)
    stored = {key: value for key, value in MODELS[architecture].items() if key != "quantization_config"}
    context = min(16384, stored["max_position_embeddings"])
    AutoConfig.for_model(**stored, architectures=[architecture], dtype="bfloat16").save_pretrained(tmp_path)
    # Or vLLM would import the class in a new process, which takes ten seconds.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    model = ModelSettings(
        model=str(tmp_path),
        gpus_per_replica=0,
        context_tokens=context,
        prefill_tokens=PREFILL_TOKENS,
        slots=16,
        vllm={"enforce_eager": True, "skip_tokenizer_init": True, "block_size": 16},
    )
    config = AsyncEngineArgs(**typed_arguments(model)).create_engine_config()
    config.scheduler_config.async_scheduling = True  # as on a GPU

    setup = Setup(gpu=GPU_TYPES["H100"], prefill_tokens=PREFILL_TOKENS, kv_cache_memory_bytes=CACHE_BYTES)

    theirs = vllms_concurrency(config, tmp_path)
    assert budget(stored, setup).requests_of(context) == pytest.approx(theirs, rel=0.02)


def test_check_gives_vllms_verdict_for_the_gpu_type_on_a_machine_without_it(tmp_path, capsys):
    folder = model_folder(tmp_path, {**LLAMA2_7B, "architectures": ["LlamaForCausalLM"]})
    document = load_config("l4.yaml")
    (application,) = document["applications"]
    good = {"model": folder, "name": "good", "gpu": "L4", "gpus_per_replica": 2, "context_tokens": 2048}
    good["vllm"] = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    application["args"]["models"] = [good, good | {"name": "bad", "slots": 512, "prefill_tokens": 64}]
    del application["deployments"]
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(document))

    with pytest.raises(
        ConfigError, match=r"'bad': vLLM refuses it: max_num_batched_tokens \(64\)"
    ) as refusal:
        check(path)

    assert len(str(refusal.value)) < 400
    verdict, skipped = capsys.readouterr().out.splitlines()
    assert (
        verdict == "good: vllm, 1 to 1 replicas" and "tool format" in skipped
    )  # the folder has no tokenizer
