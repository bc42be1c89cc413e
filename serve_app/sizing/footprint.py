"""How much of a GPU a replica takes when models share GPUs."""

from collections.abc import Iterable
from dataclasses import replace

from serve_app.config.file import ConfigFile
from serve_app.config.gpus import GPU_TYPES, GpuType
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ForebayError, StartFailed
from serve_app.core.gpus import SLEEPER_BYTES, Footprint, share_beside_sleepers
from serve_app.models.description import describe_model, overridden
from serve_app.models.hub import weights_bytes
from serve_app.sizing.families import BeyondFormula
from serve_app.sizing.fit import check_formula, largest_image_tokens, read_model_config, setup_of
from serve_app.sizing.memory import GIB, MemoryBudget, Setup, budget

# Allowances, not measurements.
_CONTEXT_BYTES = GIB * 7 // 8  # CUDA's own and its libraries', which no engine counts
_USABLE = Setup.gpu_memory_utilization
_UNSIZED_WORKING_BYTES = 4 * GIB
# A small generator's cache holds so many usual requests, or one whole context if that takes more.
_REQUESTS, _REQUEST_TOKENS = 32, 1024
_SLEEPERS_A_NEIGHBOUR = 2  # so that a small embedder can stay awake in the room that is left for it
_LOGICAL_ENCODER_SHARE = 0.25
_FULL = 1 + 1e-6


def footprint(model: ModelSettings, gpu_bytes: int | None, neighbours: int) -> Footprint:
    """Blocks, and may fetch config.json. A model that cannot be read gets an answer, and fails its start.

    `gpu_bytes` is the size of one GPU, or None for a logical one. `neighbours` is how many other models
    may come to sleep on its GPUs: 0 where there are GPUs for all, and it then takes them whole.
    """
    spec = model.spec
    if not spec.loads_weights:
        weight_bytes = int(model.simulated.weights_gib * GIB)
        return Footprint(share=model.simulated.gpu_share, weight_bytes=weight_bytes, sleeps=spec.sleeps)
    if not (neighbours and model.gpus):
        return Footprint()
    if gpu_bytes is None:  # the weights are in host memory already, so a sleep always drops them
        return Footprint(share=1 if model.task == "generate" else _LOGICAL_ENCODER_SHARE, sleeps=spec.sleeps)
    try:
        return _on_gpu(model, gpu_bytes, neighbours)
    except (ForebayError, OSError):
        return Footprint()


def large_share(gpu_bytes: float, neighbours: int) -> float:
    """What a model gets that could use the whole GPU."""
    return share_beside_sleepers(SLEEPER_BYTES / gpu_bytes, _SLEEPERS_A_NEIGHBOUR * neighbours)


def hosts_needed(models: Iterable[tuple[Footprint, int]], *, taking_turns: bool = False) -> int:
    """For so many replicas of each. The largest go first, and a model's replicas go to different hosts."""

    def fit(together: list[Footprint]) -> bool:
        if not taking_turns:
            return sum(each.share for each in together) <= _FULL
        asleep = sum(each.asleep_share for each in together)
        return all(asleep - each.asleep_share + each.share <= _FULL for each in together)

    hosts: list[list[Footprint]] = []
    for need, replicas in sorted(models, key=lambda each: -each[0].share):
        chosen = [host for host in hosts if fit([*host, need])][:replicas]
        for host in chosen:
            host.append(need)
        hosts += ([need] for _ in range(replicas - len(chosen)))
    return len(hosts)


def require_room(config: ConfigFile, gpus: int, gpu_bytes: int | None, whose: str) -> None:
    """Raise `StartFailed` unless the GPUs hold the replicas that are always awake, and the largest one."""
    models = [model for model in config.settings.models if model.gpus]
    awake = [(model, count) for model in models if (count := config.live.scaling_of(model.name).min_replicas)]
    total: float = sum(model.gpus * count for model, count in awake)
    if total > gpus:
        by_size: dict[int, list[tuple[Footprint, int]]] = {}  # only these can share a host
        for model, count in awake:
            by_size.setdefault(model.gpus, []).append((footprint(model, gpu_bytes, len(models) - 1), count))
        total = sum(size * need.share * count for size, needs in by_size.items() for need, count in needs)
        if round(total, 6) <= gpus:  # the sum fits, but a replica cannot be split
            total = sum(size * hosts_needed(needs) for size, needs in by_size.items())
    if round(needed := max([total, *(model.gpus for model in models)]), 6) > gpus:
        raise StartFailed(
            f"Serving this needs {needed:.4g} GPUs, and {whose} {gpus}. Lower min_replicas, which are always "
            "awake, or the GPUs of one replica (gpus_per_replica, or --tensor-parallel-size)."
        )


def _on_gpu(model: ModelSettings, gpu_bytes: int, neighbours: int) -> Footprint:
    def share_for(usable_bytes: float) -> float:
        return min(1, max(usable_bytes / _USABLE, usable_bytes + _CONTEXT_BYTES) / gpu_bytes)

    asleep = SLEEPER_BYTES / gpu_bytes
    large = large_share(gpu_bytes, neighbours)
    fixed_bytes, chosen = None, model.vllm_arguments
    try:
        sized, setup = _budget(model, _gpu_of(model, gpu_bytes))
    except BeyondFormula:
        weight_bytes = weights_bytes(model)
        # Its cache is of an unknown size, so a generator shares only if as much again as its weights is left.
        least = (weight_bytes or gpu_bytes) / model.gpus * 2 + _UNSIZED_WORKING_BYTES
        ample = gpu_bytes if model.task == "generate" else least
    else:
        weight_bytes = sized.weight_bytes * model.gpus
        fixed_bytes = sized.weight_bytes + sized.adapter_bytes + sized.working_bytes
        context_tokens = setup.context_tokens or describe_model(model).context_tokens
        # A tenth more, since vLLM refuses a cache that is a block short of one context.
        least_cache = setup.kv_cache_memory_bytes or 1.1 * sized.layout.request_bytes(context_tokens)
        usual = sized.layout.request_bytes(min(context_tokens, _REQUEST_TOKENS)) * min(setup.slots, _REQUESTS)
        least_cache += sized.layout.state_bytes * setup.slots  # vLLM wants a recurrent state for each slot
        least, ample = fixed_bytes + least_cache, fixed_bytes + max(least_cache, usual)

    if utilization := chosen.get("gpu_memory_utilization"):
        share = share_for(setup_of(model, _gpu_of(model, gpu_bytes)).gpu_memory_utilization * gpu_bytes)
    elif chosen.get("kv_cache_memory_bytes") and fixed_bytes:
        share = share_for(least)
    elif share_for(ample) <= large / 2:
        share = share_for(ample)
    else:
        share = max(large, share_for(least))
    usable_bytes = min(share * gpu_bytes * _USABLE, share * gpu_bytes - _CONTEXT_BYTES)
    planned = fixed_bytes and share < 1 and not utilization
    return Footprint(
        share=share,
        asleep_share=min(asleep, share),
        weight_bytes=weight_bytes,
        sleeps=model.spec.sleeps,
        usable_share=usable_bytes / gpu_bytes if share < 1 else 0,
        kv_bytes=max(1, round(usable_bytes - fixed_bytes)) if fixed_bytes and planned else 0,
    )


def _gpu_of(model: ModelSettings, gpu_bytes: int) -> GpuType:
    nearest = min(GPU_TYPES.values(), key=lambda gpu: abs(gpu.memory_gib * GIB - gpu_bytes))
    return replace(GPU_TYPES.get(model.gpu_type or "", nearest), memory_gib=gpu_bytes / GIB)


def _budget(model: ModelSettings, gpu: GpuType) -> tuple[MemoryBudget, Setup]:
    config = overridden(read_model_config(model.model, model.revision, download=True), model)
    if model.spec.takes_vllm_arguments:
        check_formula(model)
        if model.vllm.get("speculative_config"):
            raise BeyondFormula("a draft model is beyond the formula")
        setup = setup_of(model, gpu)
    else:
        # The Transformers engine's cache grows as it is used, by an eighth at a time.
        kv_tokens = model.transformers.kv_tokens or 2 * describe_model(model).context_tokens
        setup = Setup(
            gpu=gpu,
            dtype=model.transformers.dtype,
            slots=model.slots or model.spec.usual_slots,
            prefill_tokens=max(model.prefill_tokens or 0, 4096),
            context_tokens=kv_tokens * 9 // 8,
        )
    setup = replace(setup, image_tokens=largest_image_tokens(model, config, download=True))
    return budget(config, replace(setup, kv_cache_memory_bytes=None)), setup
