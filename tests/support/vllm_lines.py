"""`vllm serve` lines as people run them, and what Forebay makes of one."""

import shlex

from serve_app.cli.serve.command_line import read_command_line, split_models
from serve_app.cli.serve.translate import translate

SMALL = (
    "HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 8000 --dtype half --max-model-len 1024 "
    "--max-num-batched-tokens 1024 --max-num-seqs 1 --gpu-memory-utilization 0.50 --enforce-eager"
)
# The first two are from guides in public repositories, and the rest from vllm-project/recipes.
PUBLIC_LINES = [
    SMALL,
    "NousResearch/Meta-Llama-3-8B-Instruct --dtype auto --api-key token-abc123",
    "microsoft/Phi-4-mini-instruct --host 0.0.0.0 --max-model-len 4000",
    "LiquidAI/LFM2.5-1.2B-Instruct --optimization-level 3",
    "Qwen/Qwen3-Coder-480B-A35B-Instruct --max-model-len 32000 --enable-expert-parallel "
    "--tensor-parallel-size 8 --enable-auto-tool-choice --tool-call-parser qwen3_coder",
    "Qwen/Qwen3.6-35B-A3B --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3 "
    """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""",
    "zai-org/GLM-5.1-FP8 --tensor-parallel-size 8 --speculative-config.method mtp "
    "--speculative-config.num_speculative_tokens 3 --tool-call-parser glm47 --reasoning-parser glm45 "
    "--enable-auto-tool-choice --chat-template-content-format=string --served-model-name glm-5.1-fp8",
    "openai/gpt-oss-120b --tensor-parallel-size=8 --attention-backend ROCM_AITER_UNIFIED_ATTN "
    "-cc.pass_config.fuse_rope_kvcache=True -cc.use_inductor_graph_partition=True "
    "--gpu-memory-utilization 0.95 --block-size=64",
    "mistralai/Ministral-3-14B-Instruct-2512 --tokenizer_mode mistral --config_format mistral "
    "--load_format mistral --enable-auto-tool-choice --tool-call-parser mistral",
    "XiaomiMiMo/MiMo-V2-Flash --host 0.0.0.0 --port 9001 --seed 1024 --served-model-name mimo_v2_flash "
    "--tensor-parallel-size 4 --trust-remote-code --gpu-memory-utilization 0.9 --generation-config vllm",
    "baidu/ERNIE-4.5-VL-424B-A47B-PT --trust-remote-code --tensor-parallel-size 8 --quantization fp8 "
    "--cpu-offload-gb 50",
    "zai-org/Glyph --no-enable-prefix-caching --mm-processor-cache-gb 0 --reasoning-parser glm45 "
    "--limit-mm-per-prompt.video 0",
]
SPELLINGS = [
    "m --max-model-len=32k --max_num_seqs 4 -tp 2 -pp=2 --max-num-batched-tokens 8K -q awq -O3",
    "--model m --max-model-l 1.5k --gpu-mem 0.5 --device-memory-utilization .6 -O 1 --quantization None",
    "m -cc.cudagraph_capture_sizes '[1, 2]' -cc.custom_ops+ +rms_norm -cc.custom_ops+=-silu,+gelu -O=0",
    """m --hf_overrides.rope_parameters.factor 4.0 --hf-overrides.max_position_embeddings=128K""",
    """m --eplb-config '{"window_size": 1k}' --moe-backend Flashinfer-TRTLLM --kv-cache-memory-bytes 2G""",
    "m -tp 2 -pcp 2 -dcp 2",
    "m --ignore-patterns a b --no-enforce-eager --enforce_eager --no_enable_chunked_prefill --seed -1",
]


def translated(line, engine="vllm"):
    translation = translate(read_command_line(split_models(shlex.split(line))[1]))
    translation.use_engine(engine)
    return translation
