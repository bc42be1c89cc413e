"""Choosing the settings that the user left open."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from serve_app.config.base import suggest
from serve_app.config.gpus import GPU_TYPES, GpuType
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError
from serve_app.policy.gateways import gateways_for_traffic
from serve_app.sizing.families import BeyondFormula
from serve_app.sizing.fit import read_model_config, setup_of
from serve_app.sizing.images import largest_image_tokens
from serve_app.sizing.memory import Budget, Setup, budget
from serve_app.sizing.precision import best_dtype, check_gpu_formats
from serve_app.sizing.rules import fit

_MIN_SLOTS, _MAX_SLOTS = 16, 256
_STREAM_TOKENS_PER_S = 40
_REPLY_SHARE = 0.25  # of a request's tokens


@dataclass(frozen=True)
class GatewayPlan:
    replica_tokens_per_s: int
    least: int  # for the fewest replicas, all of them full
    most: int

    @property
    def bound(self) -> int:
        """The sizing rests on guesses, and a gateway that is never needed is never started."""
        return 2 * self.most


@dataclass(frozen=True, kw_only=True)
class Wishes:
    model: str
    revision: str | None
    gpu: str
    memory_gib: float | None
    gpus_per_replica: int
    context_tokens: int | None
    request_tokens: int
    slots: int | None
    images: dict[str, Any]  # the model's settings for images
    lora: dict[str, Any]  # the model's settings for adapters
    vllm: dict[str, Any]
    tokens_per_second: int | None
    min_replicas: int
    max_replicas: int


@dataclass(frozen=True)
class Proposal:
    model: str
    setup: Setup
    budget: Budget | BeyondFormula
    gateways: GatewayPlan
    document: dict[str, Any]  # a Serve config


def propose(wishes: Wishes) -> Proposal:
    if not wishes.model.strip():
        raise ConfigError("Name a model: a Hugging Face id or a folder.")
    if wishes.min_replicas > wishes.max_replicas:
        raise ConfigError(
            f"--min-replicas ({wishes.min_replicas}) is above --max-replicas ({wishes.max_replicas})."
        )
    gpu = _gpu_type(wishes)
    check_gpu_formats(gpu, wishes.vllm.get("dtype", "auto"), wishes.vllm.get("kv_cache_dtype", "auto"))
    config = read_model_config(wishes.model, wishes.revision, download=True)
    entry = _entry(wishes, gpu, config)
    image_tokens = largest_image_tokens(ModelSettings.model_validate(entry), config, download=True)
    if "image_processor" in entry and not image_tokens:
        raise ConfigError("--image-processor needs a model that takes images. Remove it.")

    def setup() -> Setup:
        return replace(setup_of(ModelSettings.model_validate(entry), gpu), image_tokens=image_tokens)

    sized: Budget | BeyondFormula
    try:
        _fill_in(entry, config, setup(), wishes.request_tokens)
    except BeyondFormula:
        entry["slots"] = entry["slots"] or _MIN_SLOTS
    try:
        sized = fit(config, setup())
    except BeyondFormula as reason:
        sized = reason
    gateways = _plan_gateways(
        wishes.min_replicas,
        wishes.max_replicas,
        entry["slots"] or _MIN_SLOTS,
        wishes.request_tokens,
        wishes.tokens_per_second,
    )
    return Proposal(wishes.model, setup(), sized, gateways, _document(entry, wishes, gateways))


def _gpu_type(wishes: Wishes) -> GpuType:
    name = wishes.gpu.strip().upper()
    if name not in GPU_TYPES:
        raise ConfigError(f"The GPU type '{wishes.gpu}' is unknown. {suggest(name, list(GPU_TYPES))}")
    gpu = GPU_TYPES[name]
    if wishes.memory_gib is None:
        return gpu
    # The figure on the box, up to a tenth more than CUDA can use, is taken to mean that GPU.
    for usable_gib in (gpu.memory_gib, gpu.largest_gib):
        if wishes.memory_gib <= 1.1 * usable_gib:
            return replace(gpu, memory_gib=min(wishes.memory_gib, usable_gib))
    raise ConfigError(f"No {name} has more than {gpu.largest_gib} GiB to use. Lower --memory-gib.")


def _entry(wishes: Wishes, gpu: GpuType, config: dict[str, Any]) -> dict[str, Any]:
    vllm, prefill_tokens = wishes.vllm, 8192 if gpu.capability >= 9 else 2048
    if not gpu.has_bfloat16:
        # Memory is short, and a long prefill on so slow a GPU would stall the other streams.
        lean = {"dtype": best_dtype(config, gpu), "enforce_eager": True, "gpu_memory_utilization": 0.85}
        vllm, prefill_tokens = lean | vllm, 512
    folder = Path(wishes.model).expanduser()
    return {
        # Replicas do not start in the folder that this command ran in.
        "model": str(folder.resolve()) if folder.is_dir() else wishes.model,
        "name": folder.resolve().name if folder.is_dir() else None,
        "revision": wishes.revision,
        "engine": "vllm",
        "task": None,
        "gpu": gpu.name,
        "gpus_per_replica": wishes.gpus_per_replica if wishes.gpus_per_replica > 1 else None,
        "context_tokens": wishes.context_tokens,
        "slots": wishes.slots,
        "prefill_tokens": prefill_tokens,
        **wishes.images,
        **wishes.lora,
        "vllm": vllm or None,
    }


def _fill_in(entry: dict[str, Any], config: dict[str, Any], setup: Setup, request_tokens: int) -> None:
    sized = budget(config, replace(setup, slots=entry["slots"] or _MIN_SLOTS))
    if not sized.shape.cached_layers:
        # An encoder reads its input in one step, and its usable context is the engine's to tell.
        entry.update(task="embed", prefill_tokens=None)
        return
    if entry["slots"] is None:
        # Rounded up: a spare slot costs little, and the gateway holds back what the cache cannot take.
        context = setup.context_tokens or sized.shape.context_tokens
        requests = int(sized.requests_of(min(request_tokens, context)))
        slots = min(_MAX_SLOTS, max(_MIN_SLOTS, 1 << max(0, requests - 1).bit_length()))
        if sized.layout.state_bytes:  # vLLM refuses more slots than it has recurrent states
            slots = max(1, min(slots, int(sized.requests_of(1))))
        entry["slots"] = slots
    entry["prefill_tokens"] = max(entry["prefill_tokens"], entry["slots"])  # vLLM insists
    if entry["context_tokens"] is None:
        sized = budget(config, replace(setup, slots=entry["slots"], prefill_tokens=entry["prefill_tokens"]))
        # A tenth is held back, as the working memory is an estimate.
        longest = replace(sized, cache_bytes=int(0.9 * sized.cache_bytes)).longest_context_tokens
        if longest >= sized.shape.context_tokens:
            entry["context_tokens"] = sized.shape.context_tokens
        elif longest:
            entry["context_tokens"] = 1 << (longest.bit_length() - 1)


def _document(entry: dict[str, Any], wishes: Wishes, gateways: GatewayPlan) -> dict[str, Any]:
    bounds = {"min_replicas": wishes.min_replicas, "max_replicas": wishes.max_replicas}
    scaling = {entry["name"] or entry["model"]: bounds}
    application = {
        "name": "forebay",
        "import_path": "serve_app:build",
        "args": {"models": [{key: value for key, value in entry.items() if value is not None}]},
        "deployments": [
            {
                "name": "Gateway",
                **scaling_keys(gateways.least, gateways.bound),
                "user_config": {"scaling": scaling},
            }
        ],
    }
    return {"http_options": {"host": "127.0.0.1", "port": 8000}, "applications": [application]}


def _plan_gateways(
    min_replicas: int, max_replicas: int, slots: int, request_tokens: int, replica_tokens_per_s: int | None
) -> GatewayPlan:
    rate, reply_tokens = replica_tokens_per_s or slots * _STREAM_TOKENS_PER_S, _REPLY_SHARE * request_tokens
    least, most = (
        gateways_for_traffic(each * rate, max(reply_tokens, 1)) for each in (min_replicas, max_replicas)
    )
    return GatewayPlan(rate, least, most)


def scaling_keys(least: int, most: int) -> dict[str, Any]:
    """For the Gateway's entry in `deployments`."""
    return {
        "num_replicas": "auto",
        "autoscaling_config": {
            "min_replicas": least,
            "max_replicas": most,
            "upscale_delay_s": 5,
            "downscale_delay_s": 600,
            "policy": {"policy_function": "serve_app:GatewayScaling"},
        },
    }
