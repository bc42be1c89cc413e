"""The engines that a config may name, and the settings that only one of them has."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from serve_app.config.base import Section, any_case
from serve_app.core.engine import TASKS, EngineSpec

_EVERYTHING: dict[str, Any] = {"tasks": TASKS, "constraints": True, "images": True, "adapters": True}
_EVERYTHING |= {"sleeps": True}

ENGINES = {
    "vllm": EngineSpec(
        "vllm.engine:VllmEngine",
        **_EVERYTHING,
        libraries=("vllm",),
        uses_gpus=True,
        unloads=False,
        preload=("serve_app.engines.vllm.hooks.preload",),
        prepare="vllm.hooks.head_start:copy_as_fork_server",
        own_process=True,
        usual_slots=256,
        takes_vllm_arguments=True,
        cache_tiers=True,
        spans_nodes=True,
        check_settings="vllm.validation:check_settings",
    ),
    "transformers": EngineSpec(
        "transformers.engine:TransformersEngine",
        **_EVERYTHING,
        libraries=("transformers", "torch"),
        preload=("serve_app.engines.transformers.preload",),
        check_memory="transformers.engine:check_memory",
    ),
    "simulated": EngineSpec(
        "simulated:SimulatedEngine", **_EVERYTHING, loads_weights=False, cache_tiers=True, spans_nodes=True
    ),
}
ENGINE_FOR_GPUS, ENGINE_FOR_CPUS = "vllm", "transformers"


class SimulatedSettings(Section):
    """The timing and size of the `simulated` engine."""

    step_ms: NonNegativeFloat = 20
    """The time of one step, which gives each running request one token."""
    step_ms_per_request: NonNegativeFloat = 0
    """What each running request adds to a step."""
    prefill_ms_per_token: NonNegativeFloat = 0
    """What each uncached prompt token adds to a step."""
    load_ms_per_token: NonNegativeFloat = 0
    """What each prompt token that comes from `host_cache_gib` or `shared_cache` adds to a step."""
    adapter_load_ms: NonNegativeFloat = 0
    """How long an adapter takes to load."""
    startup_s: NonNegativeFloat = 0
    """How long a replica takes to start."""
    sleep_s: NonNegativeFloat = 0
    """How long a replica takes to go to sleep."""
    wake_s: NonNegativeFloat = 0
    """How long a replica takes to wake."""
    gpu_share: float = Field(1, gt=0, le=1)
    """How much of each of its GPUs a replica fills while it is awake. It fails if that much is not free."""
    weights_gib: NonNegativeFloat = 0
    """The host memory that a sleeping replica's weights are counted to take."""
    start_error: str | None = None
    """Fail every start with this message, to rehearse a bad rollout."""
    wake_error: str | None = None
    """Fail every wake with this message, so that each becomes a cold start."""
    kv_tokens: PositiveInt = 1_000_000
    """The size of the KV cache."""
    prefix_cache: bool = True
    """Whether prompts reuse cached prefixes."""
    reply_tokens: PositiveInt | None = None
    """End each reply after this many tokens. By default it runs to `max_tokens`."""
    takes_images: bool = False
    """Take images, at a token for each square of 32 pixels and at most 256 tokens each."""


class TransformersSettings(Section):
    """The settings of the `transformers` engine."""

    dtype: Annotated[Literal["float32", "bfloat16", "float16"], any_case] = "float32"
    """The type of the weights."""
    threads: PositiveInt | None = None
    """CPU threads for one replica. By default, all cores but one."""
    kv_tokens: PositiveInt | None = None
    """The size of the KV cache. By default, twice the context."""
