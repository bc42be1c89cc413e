"""Settings against the real vLLM's argument classes, and starts that fail before any weights load."""

from pathlib import Path

import pytest
import torch
from vllm.config import StructuredOutputsConfig

from serve_app.config.file import read_config
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError, StartFailed
from serve_app.engines import create_engine
from serve_app.engines.vllm.arguments import check_arguments, typed_arguments
from serve_app.engines.vllm.hooks.scheduler import hooked_scheduler
from serve_app.engines.vllm.loading import build_config
from tests.support.real_models import SMOL, vllm_model

CONFIGS = Path(__file__).parents[2] / "configs"
SHIPPED = [
    pytest.param(model, id=f"{path.stem}-{model.task}")
    for path in sorted(CONFIGS.rglob("*.yaml"))
    for model in read_config(path).settings.models
    if model.engine == "vllm"
]


@pytest.mark.parametrize("model", SHIPPED)
def test_every_shipped_config_has_valid_arguments(model):
    assert isinstance(typed_arguments(model)["structured_outputs_config"], StructuredOutputsConfig)


def test_the_t4_arguments_build_an_engine_config():
    (t4,) = read_config(CONFIGS / "t4.yaml").settings.models

    config = build_config(t4.model_copy(update={"model": SMOL}))  # the small model spares a download

    scheduler = config.scheduler_config
    assert (scheduler.max_num_seqs, scheduler.max_num_batched_tokens) == (16, 512)
    assert (config.model_config.dtype, config.model_config.max_model_len) == (torch.float16, 4096)
    assert config.model_config.enforce_eager
    assert config.cache_config.gpu_memory_utilization == 0.85
    assert scheduler.get_scheduler_cls() is hooked_scheduler


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"enforce_eagre": True}, "Did you mean 'enforce_eager'"),
        ({"max_num_seq": 4}, "Did you mean 'max_num_seqs'"),
        ({"zzzz": 1}, "not a vLLM engine argument"),
        ({"dtype": "float61"}, "vllm.dtype .* 'float16'"),
        ({"gpu_memory_utilization": "most"}, "vllm.gpu_memory_utilization .* number"),
        ({"compilation_config": {"moed": 0}}, "vllm.compilation_config.moed"),
    ],
)
def test_a_wrong_argument_is_named(block, message):
    with pytest.raises(ConfigError, match=message):
        check_arguments(ModelSettings(model=SMOL, vllm=block))


@pytest.mark.parametrize(
    "block",
    [
        {"quantization": "awq", "kv_cache_dtype": "fp8", "cpu_offload_gb": 4, "max_logprobs": -1},
        {"compilation_config": {"mode": 0}, "attention_backend": "TRITON_ATTN"},
        {"hf_overrides": {"rope_parameters": {"rope_type": "yarn"}}, "limit_mm_per_prompt": {"image": 0}},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"pooler_config": {"pooling_type": "CLS"}, "download_dir": "/models"},
    ],
)
def test_other_arguments_pass_through(block):
    assert typed_arguments(ModelSettings(model=SMOL, vllm=block)).keys() >= block.keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpus_per_replica": 64, "nodes_per_replica": 1}, "needs 64 GPU.*gpus_per_replica"),
        ({"model": "/no/such/folder"}, "/no/such/folder"),
        ({"context_tokens": 100_000}, "'context_tokens: 8192' or less"),
    ],
)
async def test_a_failed_start_names_its_cause(settings, message):
    with pytest.raises(StartFailed, match=message):
        await create_engine(ModelSettings(**vllm_model(**settings))).start()
