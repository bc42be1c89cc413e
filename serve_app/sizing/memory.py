"""Where a GPU's memory goes: weights, working memory, and the KV cache in what is left."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass as checked_dataclass

from serve_app.config.base import any_case
from serve_app.config.gpus import GpuType
from serve_app.sizing import precision
from serve_app.sizing.kv_cache import KvLayout, kv_layout
from serve_app.sizing.layers import adapter_values_per_rank
from serve_app.sizing.shape import Shape, encoder_values, read_shape

GIB = 2**30

# Allowances, not measurements. vLLM profiles the real figure when it starts.
_RUNTIME_BYTES = GIB // 4
_CUDA_GRAPH_BYTES = GIB // 2
_LOGIT_COPIES = 4


@checked_dataclass(frozen=True, kw_only=True)
class VllmArguments:
    """Those that bear on memory, with vLLM's defaults."""

    dtype: Annotated[str, any_case] = "auto"
    kv_cache_dtype: Annotated[str, any_case] = "auto"
    quantization: str | None = None
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.92
    pipeline_parallel_size: PositiveInt = 1
    enforce_eager: bool = False
    enable_prefix_caching: bool = True
    cpu_offload_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    kv_cache_memory_bytes: PositiveInt | None = None


@checked_dataclass(frozen=True, kw_only=True)
class Setup(VllmArguments):
    """One replica's settings."""

    gpu: GpuType
    gpus: int = 1
    context_tokens: int | None = None
    slots: int = 256
    prefill_tokens: int = 2048
    adapter_slots: int = 0
    adapter_rank: int = 16
    image_tokens: int | None = None  # of the largest image, if that is known; 0 leaves the vision encoder out
    allow_working_memory: bool = True  # False refuses only what is sure not to fit

    @property
    def tensor_gpus(self) -> int:
        return max(1, self.gpus // self.pipeline_parallel_size)


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    """Bytes are for each GPU of the replica, and tokens for the whole replica."""

    shape: Shape
    layout: KvLayout
    usable_bytes: int
    weight_bytes: int
    adapter_bytes: int
    image_bytes: int  # the part of `working_bytes` that encoding images takes
    working_bytes: int
    cache_bytes: int

    @property
    def holds_weights(self) -> bool:
        return self.weight_bytes + self.adapter_bytes + self.working_bytes < self.usable_bytes

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layout.bytes_per_token

    @property
    def kv_tokens(self) -> int:
        block_bytes = self.layout.block_tokens * self.kv_bytes_per_token
        return self.cache_bytes // block_bytes * self.layout.block_tokens if block_bytes else 0

    @property
    def longest_context_tokens(self) -> int:
        """The longest context that the cache holds, up to the model's own."""
        lengths = range(1, self.shape.longest_context_tokens + 1)
        return bisect_right(lengths, self.cache_bytes, key=self.layout.request_bytes)

    def requests_of(self, tokens: int) -> float:
        """How many the cache holds at once. At the whole context, vLLM logs it as "maximum concurrency"."""
        return self.cache_bytes / self.layout.request_bytes(tokens)


def budget(config: Mapping[str, Any], setup: Setup) -> MemoryBudget:
    """Raises `BeyondFormula` for a model that it cannot size."""
    if setup.image_tokens == 0:
        config = {key: value for key, value in config.items() if key != "vision_config"}
    shape = read_shape(config)
    value_bytes = precision.value_bytes(config, setup.gpu, setup.dtype)
    expert_bits = precision.quantised_bits(config, setup.quantization) or 8 * value_bytes
    only_experts = shape.expert_parameters and precision.quantises_only_experts(config)
    all_weights = (
        shape.expert_parameters * expert_bits / 8
        + shape.layer_parameters * (value_bytes if only_experts else expert_bits / 8)
        + shape.unquantised_parameters * value_bytes
    )
    weights = max(0, int(all_weights / setup.gpus - setup.cpu_offload_gb * GIB))
    adapters = setup.adapter_slots * setup.adapter_rank * value_bytes
    if adapters:
        adapters *= adapter_values_per_rank(config, setup.tensor_gpus) // setup.pipeline_parallel_size

    step_values = setup.prefill_tokens * (4 * shape.hidden + 3 * shape.mlp_width // setup.tensor_gpus)
    logits = _LOGIT_COPIES * 4 * setup.slots * shape.vocab if shape.cached_layers else 0
    graphs = 0 if setup.enforce_eager else _CUDA_GRAPH_BYTES
    # A step encodes as many tokens of images as it prefills, or one image if that has more.
    image_tokens = max(setup.prefill_tokens, setup.image_tokens or 0)
    images = value_bytes * encoder_values(config, image_tokens, shape.hidden, setup.tensor_gpus)
    allowance = _RUNTIME_BYTES + step_values * value_bytes + logits + graphs + images
    working = allowance if setup.allow_working_memory else 0

    usable = int(setup.gpu.memory_gib * GIB * setup.gpu_memory_utilization)
    cache = max(0, usable - weights - adapters - working)
    if setup.kv_cache_memory_bytes:
        # vLLM then neither profiles nor heeds gpu_memory_utilization.
        usable, working, cache = int(setup.gpu.memory_gib * GIB), 0, setup.kv_cache_memory_bytes
    layout = kv_layout(
        shape.cached_layers,
        tensor_gpus=setup.tensor_gpus,
        stages=setup.pipeline_parallel_size,
        kv_value_bytes=precision.kv_value_bytes(config, setup.kv_cache_dtype, value_bytes),
        value_bytes=value_bytes,
        prefill_tokens=setup.prefill_tokens,
        prefix_cache=setup.enable_prefix_caching,
    )
    return MemoryBudget(
        shape=shape,
        layout=layout,
        usable_bytes=usable,
        weight_bytes=weights,
        adapter_bytes=adapters,
        image_bytes=min(images, working),
        working_bytes=working,
        cache_bytes=cache,
    )
