"""KV cache beyond the GPU: which connector vLLM gets, and whose blocks it may find there.

Importing this module does not import vLLM.
"""

import asyncio
import json
import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Engine
from serve_app.core.errors import ConfigError, StartFailed
from serve_app.core.request import Request, Sampling
from serve_app.engines.vllm.capacity import groups_of
from serve_app.models.files import local_folder

logger = logging.getLogger("forebay")

_TRIES, _TRY_EVERY_S, _TOLERANCE = 20, 0.25, 0.03
_WEIGHTS, _READERS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"), 4
_FOLDER = {
    "kv_connector": "FolderConnector",
    "kv_connector_module_path": f"{__package__}.hooks.folder_connector",
}
# These change no block, and an operator may well tune them.
_SIZES = ("gpu_memory_utilization", "kv_cache_memory_bytes", "kv_transfer_config", "num_gpu_blocks_override")


def connector_of(model: ModelSettings) -> dict[str, Any] | None:
    """vLLM's `kv_transfer_config`. The settings allow at most one of the three."""
    block = model.vllm.get("kv_transfer_config")
    if model.host_cache_gib:
        if not model.gpus:
            raise ConfigError(
                f"'{model.name}' runs on the CPU, so its KV cache is in host memory already. "
                "Remove 'host_cache_gib', and raise 'vllm.kv_cache_memory_bytes'."
            )
        extra: dict[str, Any] = {"cpu_bytes_to_use": model.tier_bytes}
        block = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    elif model.shared_cache:
        if any(
            model.vllm.get(f"{phase}_context_parallel_size") not in (None, 1)
            for phase in ("decode", "prefill")
        ):
            raise ConfigError(f"'shared_cache' of '{model.name}' cannot go with context parallelism.")
        extra = {"folder": model.shared_cache, "limit_bytes": model.tier_bytes}
        block = _FOLDER | {"kv_connector_extra_config": extra}
    # By default, vLLM fails a request whose block has gone since it was looked up.
    return {"kv_role": "kv_both", "kv_load_failure_policy": "recompute", **block} if block else None


def check_layers(model: ModelSettings, config: Any, groups: Sequence[Any] | None = None) -> None:
    """After a failed load, vLLM goes on from the last good block, and so needs all those before it.

    `config` is vLLM's, and `groups` is what its engine core says of its KV cache once it has started.
    """
    kinds = [group.kind for group in groups_of(groups or [])]
    is_full = groups is None or kinds in (["full_attention"], ["mla_attention"])
    if model.shared_cache and (config.model_config.is_hybrid or not is_full):
        raise ConfigError(
            f"'shared_cache' needs full attention, and '{model.name}' has a recurrent state or only windows. "
            "Use 'host_cache_gib' instead."
        )


async def try_shared_cache(engine: Engine, llm: Any) -> None:
    """A prompt must give from the folder what it gives from the GPU. A wrong copy would answer wrongly."""
    tokens = min(2 * llm.vllm_config.cache_config.block_size + 1, llm.model_config.max_model_len - 4)
    # The reply is forced, since a tie could turn a greedy one.
    sampling = Sampling(temperature=0, allowed_token_ids=(10,), ignore_eos=True, logprobs=0)
    prompt_ids = [10 + 7 * index % 90 for index in range(tokens)]
    request = Request(model="", id="trial", prompt_ids=prompt_ids, max_tokens=4, sampling=sampling)

    async def scores() -> list[float]:
        return [each.logprob async for event in engine.generate(request) for each in event.logprobs or ()]

    await scores()
    expected, loaded_tokens = await scores(), engine.stats().loaded_tokens
    for _ in range(_TRIES):
        await llm.reset_prefix_cache()
        if not math.dist(await scores(), expected) <= _TOLERANCE * math.hypot(1, *expected):  # or NaN
            raise StartFailed(
                "A prompt that was loaded from 'shared_cache' gave another answer. Remove that setting."
            )
        if engine.stats().loaded_tokens > loaded_tokens:
            return
        await asyncio.sleep(_TRY_EVERY_S)
    logger.warning("A test prompt was not found in 'shared_cache'. The folder may be too slow or too small.")


def token_bytes(config: Any) -> int:
    """About how much KV cache a token takes on each rank, as if every layer kept it."""
    shape, parallel = config.model_config, config.parallel_config
    numbers = shape.get_num_layers(parallel) * shape.get_num_kv_heads(parallel) * shape.get_head_size()
    size_bytes = 1 if config.cache_config.cache_dtype.startswith("fp8") else shape.dtype.itemsize
    return max(int(numbers * (1 if shape.use_mla else 2) * size_bytes), 1)


def weights_digest(model: ModelSettings) -> str:
    """The commit, or else all of a folder's weights: samples could miss what a fine-tune has changed."""
    if (commit := model.commits.get("revision")) or not (folder := local_folder(model.model)):
        return commit or ""

    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return file_digest(file, sha256).hexdigest()

    files = sorted(path for path in folder.iterdir() if path.suffix in _WEIGHTS)
    with ThreadPoolExecutor(_READERS) as threads:
        return " ".join(threads.map(digest, files))


def version_of(model: ModelSettings, config: Any, weights: str) -> str:
    """Equal for two replicas only if each can use the other's blocks. vLLM's own keys hold just a name."""
    import torch
    import vllm

    arguments = {key: value for key, value in model.vllm.items() if key not in _SIZES}
    shape = config.model_config.hf_config.to_dict() | {"_name_or_path": ""}
    # Kernels lay a block out as suits the processor.
    processor = (
        vllm.platforms.current_platform.get_device_name()
        if model.gpus
        else torch.backends.cpu.get_cpu_capability()
    )
    files = model.as_configured.model, model.revision, weights
    settings = arguments, model.image_processor, model.gpus, config.model_config.max_model_len
    whole = files, shape, settings, vllm.__version__, processor, config.cache_config.block_size
    return sha256(json.dumps(whole, sort_keys=True, default=str).encode()).hexdigest()


def salt_for(version: str, salt: str | None) -> str:
    return sha256(repr((version, salt)).encode()).hexdigest()[:32]
