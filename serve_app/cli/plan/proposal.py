"""Choosing the settings that the user left open."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from serve_app.config.file import document_of
from serve_app.config.gpus import GPU_TYPES, NODE_GPUS, GpuType, suggest_gpu
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError, StartFailed
from serve_app.models.description import is_speech_model
from serve_app.models.hub import model_file
from serve_app.policy.gateways import gateways_for_traffic
from serve_app.sizing.families import BeyondFormula
from serve_app.sizing.fit import largest_image_tokens, read_model_config, setup_of
from serve_app.sizing.footprint import large_share
from serve_app.sizing.memory import GIB, MemoryBudget, Setup, budget
from serve_app.sizing.precision import best_dtype, check_gpu_formats
from serve_app.sizing.rules import fit, spread

_MIN_SLOTS, _MAX_SLOTS = 16, 256
_STREAM_TOKENS_PER_S = 40
_REPLY_SHARE = 0.25  # of a request's tokens


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    entry: dict[str, Any]  # for `args.models`, with None for what the user left open
    memory_gib: float | None
    request_tokens: int
    tokens_per_second: int | None
    min_replicas: int
    max_replicas: int
    gpus: int | None = None  # of a replica
    node_gpus: int = NODE_GPUS
    neighbours: int = 0  # the other models that are planned with it


@dataclass(frozen=True)
class Proposal:
    setup: Setup
    budget: MemoryBudget | BeyondFormula
    replica_tokens_per_s: int
    gateways: int  # for the most replicas, all of them full
    least_gateways: int
    entry: dict[str, Any]  # for `args.models`


def propose(source: str, options: PlanOptions) -> Proposal:
    try:
        return _propose(options.entry | {"model": source}, options)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}" if options.neighbours else str(error)) from None


def _propose(entry: dict[str, Any], options: PlanOptions) -> Proposal:
    if options.neighbours and entry["revision"]:
        raise ConfigError("--revision is for one model. Set 'revision' in the config instead.")
    if not entry["model"].strip():
        raise ConfigError("Name a model: a Hugging Face id or a folder.")
    if options.min_replicas > options.max_replicas:
        raise ConfigError(
            f"--min-replicas ({options.min_replicas}) is above --max-replicas ({options.max_replicas})."
        )
    gpu = _gpu_type(entry["gpu"], options.memory_gib)
    check_gpu_formats(gpu, entry["vllm"].get("dtype", "auto"), entry["vllm"].get("kv_cache_dtype", "auto"))
    config = read_model_config(entry["model"], entry["revision"], download=True)
    if (folder := Path(entry["model"]).expanduser()).is_dir():
        # Replicas do not start in the folder that this command ran in.
        entry.update(model=str(folder.resolve()), name=folder.resolve().name)
    entry.update(gpu=gpu.name, prefill_tokens=8192 if gpu.capability >= 9 else 2048)
    if not gpu.has_bfloat16:
        # Memory is short, and a long prefill on so slow a GPU would stall the other streams.
        lean = {"dtype": best_dtype(config, gpu), "enforce_eager": True, "gpu_memory_utilization": 0.85}
        if options.neighbours:  # the pool then gives each its share
            del lean["gpu_memory_utilization"]
        entry.update(vllm=lean | entry["vllm"], prefill_tokens=512)
    image_tokens = largest_image_tokens(ModelSettings.model_validate(entry), config, download=True)
    if entry["image_processor"] is not None and not image_tokens:
        raise ConfigError("--image-processor needs a model that takes images. Remove it.")

    def setup() -> Setup:
        return replace(setup_of(ModelSettings.model_validate(entry), gpu), image_tokens=image_tokens)

    sized: MemoryBudget | BeyondFormula
    if is_speech_model(config):  # its encoder takes a whole piece of sound in one step
        entry.update(task="transcribe", prefill_tokens=None)
    elif any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        entry["task"] = "rerank"
    else:  # the file that marks an embedder, which may be a decoder
        with suppress(StartFailed):
            marks = model_file(ModelSettings.model_validate(entry), "modules.json")
            entry["task"] = "embed" if marks else None
    gpus, nodes, stages = spread(config, setup(), options.gpus, options.node_gpus)
    entry["gpus_per_replica"] = gpus if gpus > 1 else None
    entry["nodes_per_replica"] = nodes if nodes > 1 or gpus > NODE_GPUS else None
    if nodes > 1:
        if entry["lora"]:
            raise ConfigError(f"A replica across {nodes} nodes takes no adapters. Remove --lora.")
        entry["vllm"] = entry["vllm"] | {"pipeline_parallel_size": stages}
    # Its context must leave room for the others to sleep.
    room = replace(gpu, memory_gib=gpu.memory_gib * large_share(gpu.memory_gib * GIB, options.neighbours))
    try:
        _fill_in(entry, config, replace(setup(), gpu=room), options.request_tokens)
    except BeyondFormula:
        entry["slots"] = entry["slots"] or _MIN_SLOTS
    try:
        sized = fit(config, setup())
    except BeyondFormula as reason:
        sized = reason
    rate = options.tokens_per_second or (entry["slots"] or _MIN_SLOTS) * _STREAM_TOKENS_PER_S
    reply_tokens = max(_REPLY_SHARE * options.request_tokens, 1)
    bounds = options.min_replicas, options.max_replicas
    least, most = (gateways_for_traffic(replicas * rate, reply_tokens) for replicas in bounds)
    model = {key: value for key, value in entry.items() if value not in (None, {})}
    return Proposal(setup(), sized, rate, most, least, model)


def serve_config_of(proposals: Sequence[Proposal], options: PlanOptions) -> dict[str, Any]:
    entries = [each.entry for each in proposals]
    bounds = {"min_replicas": options.min_replicas, "max_replicas": options.max_replicas}
    scaling = {entry.get("name", entry["model"]): bounds for entry in entries}
    if len(scaling) < len(entries):
        raise ConfigError("Two of the models have the same name. Name each once, or rename a folder.")
    # The bound is doubled: the sizing rests on guesses, and a gateway that is not needed is never started.
    least, most = max(each.least_gateways for each in proposals), 2 * max(each.gateways for each in proposals)
    document = document_of(entries[0], {"scaling": scaling}, scaling_keys(least, most))
    document["applications"][0]["args"]["models"] = entries
    return {"http_options": {"host": "127.0.0.1", "port": 8000}, **document}


def _gpu_type(given: str, memory_gib: float | None) -> GpuType:
    name = given.strip().upper()
    if name not in GPU_TYPES:
        raise ConfigError(f"The GPU type '{given}' is unknown. {suggest_gpu(name)}")
    gpu = GPU_TYPES[name]
    if memory_gib is None:
        return gpu
    # The figure on the box, up to a tenth more than CUDA can use, is taken to mean that GPU.
    for usable_gib in (gpu.memory_gib, gpu.largest_gib):
        if memory_gib <= 1.1 * usable_gib:
            return replace(gpu, memory_gib=min(memory_gib, usable_gib))
    raise ConfigError(f"No {name} has more than {gpu.largest_gib} GiB to use. Lower --memory-gib.")


def _fill_in(entry: dict[str, Any], config: dict[str, Any], setup: Setup, request_tokens: int) -> None:
    sized = budget(config, replace(setup, slots=entry["slots"] or _MIN_SLOTS))
    if not sized.shape.cached_layers:
        # An encoder reads its input in one step, and its usable context is the engine's to tell.
        entry.update(task=entry["task"] or "embed", prefill_tokens=None)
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
