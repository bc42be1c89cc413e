"""Refusing what cannot work, with what would."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from serve_app.config.gpus import GPU_TYPES
from serve_app.core.errors import ConfigError
from serve_app.sizing import precision
from serve_app.sizing.families import BeyondFormula
from serve_app.sizing.memory import GIB, MemoryBudget, Setup, budget
from serve_app.sizing.shape import Shape, read_shape

_USEFUL_CONTEXT_TOKENS = 4096
_MOST_NODES = 16
_FOUR_BIT = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}


def fit(config: Mapping[str, Any], setup: Setup) -> MemoryBudget:
    """Raises `ConfigError`, or `BeyondFormula` once the rules that need no sizes have passed."""
    precision.check_gpu_formats(setup.gpu, setup.dtype, setup.kv_cache_dtype)
    precision.check_model_formats(config, setup.gpu, setup.dtype, setup.quantization)
    sized = budget(config, setup)
    shape = sized.shape
    context = setup.context_tokens or shape.context_tokens
    where = f"one {setup.gpu.name}" if setup.gpus == 1 else f"each of {setup.gpus} {setup.gpu.name}s"

    if not _splits(shape, setup.tensor_gpus):
        stages = setup.pipeline_parallel_size
        counts = ", ".join(str(gpus * stages) for gpus in range(1, 9) if _splits(shape, gpus))
        raise ConfigError(
            f"{shape.heads} attention heads and {max(shape.kv_heads, default=0)} KV heads do not split over "
            f"{setup.tensor_gpus} GPUs. Set 'gpus_per_replica' to one of: {counts}."
        )
    if context > shape.longest_context_tokens:
        raise ConfigError(
            f"A context of {context:,} tokens is beyond the model's own. "
            f"Set 'context_tokens: {shape.longest_context_tokens}' or less."
        )
    if not sized.holds_weights or not sized.longest_context_tokens:
        ways = _ways_to_fit(config, setup, setup.context_tokens or min(context, _USEFUL_CONTEXT_TOKENS))
        adapters = f", adapters ({sized.adapter_bytes / GIB:.1f} GiB)" if sized.adapter_bytes else ""
        raise ConfigError(
            f"The weights ({sized.weight_bytes / GIB:.1f} GiB){adapters} and working memory "
            f"({sized.working_bytes / GIB:.1f} GiB) leave no KV cache in the "
            f"{sized.usable_bytes / GIB:.1f} GiB usable on {where}. "
            f"What would fit: {'; '.join(ways) or 'a smaller model'}."
        )
    if context > sized.longest_context_tokens:
        shorter = f"'context_tokens: {sized.longest_context_tokens}' or less"
        ways = [shorter, *_ways_to_fit(config, setup, context)]
        raise ConfigError(
            f"A context of {context:,} tokens is beyond the KV cache on {where}. "
            f"What would fit: {'; '.join(ways)}."
        )
    return sized


def spread(config: Mapping[str, Any], setup: Setup, gpus: int | None, node_gpus: int) -> tuple[int, int, int]:
    """A replica's GPUs, nodes and pipeline stages. Tensor parallelism stays within a node's fast links.

    With no `gpus`, a model that no one node holds gets the fewest whole nodes, and any other gets one GPU.
    """

    def over(gpus: int) -> tuple[int, int, int]:
        nodes = next(nodes for nodes in range(1, gpus + 1) if gpus % nodes == 0 and gpus <= nodes * node_gpus)
        tensor = gpus // nodes
        with suppress(BeyondFormula):
            shape = read_shape(config)
            tensor = max(size for size in range(1, tensor + 1) if tensor % size == 0 and _splits(shape, size))
        return gpus, nodes, gpus // tensor if nodes > 1 else 1

    def holds(gpus: int, nodes: int, stages: int) -> bool:
        sized = budget(config, replace(setup, gpus=gpus, pipeline_parallel_size=stages, slots=16))
        context = setup.context_tokens or _USEFUL_CONTEXT_TOKENS
        return sized.holds_weights and sized.longest_context_tokens >= min(
            context, sized.shape.context_tokens
        )

    if gpus is not None:
        return over(gpus)
    with suppress(BeyondFormula):
        layouts = (over(nodes * node_gpus) for nodes in range(1, _MOST_NODES + 1))
        if (least := next((each for each in layouts if holds(*each)), None)) and least[1] > 1:
            return least
    return over(1)


def _splits(shape: Shape, gpus: int) -> bool:
    return shape.heads % gpus == 0 and all(kv % gpus == 0 or gpus % kv == 0 for kv in shape.kv_heads)


def _ways_to_fit(config: Mapping[str, Any], setup: Setup, context: int) -> list[str]:
    """Single changes, each of which is enough."""

    def works(model: Mapping[str, Any] = config, **changes: Any) -> bool:
        changed = replace(setup, **changes)
        sized = budget(model, changed)
        holds = sized.holds_weights and sized.longest_context_tokens >= context
        return holds and _splits(sized.shape, changed.tensor_gpus)

    ways = []
    if config.get("vision_config") and setup.image_tokens != 0:
        if (setup.image_tokens or 0) > setup.prefill_tokens and works(image_tokens=None):
            ways.append("smaller images, by the model's 'image_processor'")
        if works(image_tokens=0):
            ways.append("'max_images: 0', for text alone")
    if slots := next((n for n in (8, 4, 2, 1) if n < setup.adapter_slots and works(adapter_slots=n)), None):
        ways.append(f"'max_loras: {slots}'")
    if setup.gpu_memory_utilization < 0.92 and works(gpu_memory_utilization=0.92):
        ways.append("'vllm.gpu_memory_utilization: 0.92'")
    if setup.gpu.has_bfloat16 and works(kv_cache_dtype="fp8"):
        ways.append("'vllm.kv_cache_dtype: fp8'")
    if works({**config, **_FOUR_BIT}):
        ways.append("a 4-bit copy of the model (AWQ or GPTQ)")
    if gpus := next((gpus for gpus in (2, 4, 8, 16, 32) if gpus > setup.gpus and works(gpus=gpus)), None):
        ways.append(f"'gpus_per_replica: {gpus}'")
    by_size = sorted(GPU_TYPES.values(), key=lambda gpu: gpu.memory_gib)
    if gpu := next((gpu for gpu in by_size if works(gpu=gpu)), None):
        ways.append(f"'gpu: {gpu.name}'")
    return ways
