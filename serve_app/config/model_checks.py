"""The settings of a model that are each valid, but cannot work together."""

from typing import TYPE_CHECKING

from serve_app.config.engines import ENGINE_FOR_GPUS

if TYPE_CHECKING:
    from serve_app.config.model import ModelSettings


def check_together(model: "ModelSettings") -> None:
    """Raises `ValueError` for the first clash."""
    for check in (_keeps_running_adapters, _has_one_tier, _can_span_nodes, _engine_can_serve):
        check(model)


def _keeps_running_adapters(model: "ModelSettings") -> None:
    if model.kept_adapters < model.max_loras:
        raise ValueError(f"max_cpu_loras ({model.max_cpu_loras}) is below max_loras ({model.max_loras}).")


def _has_one_tier(model: "ModelSettings") -> None:
    if (folder := model.shared_cache) is not None and not folder.startswith("/"):
        raise ValueError(f"'shared_cache' takes a folder's absolute path, such as /mnt/kv, not '{folder}'.")
    if not folder and model.shared_cache_gib != type(model).model_fields["shared_cache_gib"].default:
        raise ValueError("'shared_cache_gib' needs a folder in 'shared_cache'. Name one, or remove it.")
    tiers = {
        "host_cache_gib": model.host_cache_gib,
        "shared_cache": model.shared_cache,
        "vllm.kv_transfer_config": model.vllm_arguments.get("kv_transfer_config"),
    }
    if len(given := [name for name, value in tiers.items() if value]) > 1:
        raise ValueError(f"'{given[0]}' and '{given[1]}' each set a cache beyond the GPU. Keep one.")
    if given and not model.spec.cache_tiers:
        raise ValueError(
            f"the {model.engine} engine has only its own KV cache. Remove '{given[0]}', "
            f"or use 'engine: {ENGINE_FOR_GPUS}'."
        )
    if model.tier_bytes and model.task != "generate":
        raise ValueError(f"'{given[0]}' is for models that generate. Remove it.")


def _can_span_nodes(model: "ModelSettings") -> None:
    if model.nodes == 1 or isinstance(model.gpu, list):  # each type is checked by itself
        return
    if not model.spec.spans_nodes:
        raise ValueError(f"the {model.engine} engine runs on one node. Use 'engine: {ENGINE_FOR_GPUS}'.")
    if model.gpus % model.nodes:
        raise ValueError(
            f"{model.gpus} GPUs do not spread evenly over {model.nodes} nodes. "
            "Change 'gpus_per_replica' or 'nodes_per_replica'."
        )
    for name in ("lora", "host_cache_gib", "shared_cache"):
        if getattr(model, name):
            raise ValueError(f"'{name}' needs a replica on one node, not on {model.nodes}. Remove it.")


def _engine_can_serve(model: "ModelSettings") -> None:
    spec, other = model.spec, f"use 'engine: {ENGINE_FOR_GPUS}'"
    if model.task not in spec.tasks:
        raise ValueError(f"the {model.engine} engine cannot {model.task}. Change 'task', or {other}.")
    if model.lora and not spec.adapters:
        raise ValueError(f"the {model.engine} engine runs no adapters. Remove 'lora', or {other}.")
    if model.gpus > 1 and spec.loads_weights and not spec.uses_gpus:
        raise ValueError(
            f"the {model.engine} engine runs on one GPU at most. Lower 'gpus_per_replica', or {other}."
        )
    types = [each.gpu for each in model.variants]
    if twice := [gpu for gpu in types if types.count(gpu) > 1]:
        raise ValueError(f"'gpu' names the {twice[0]} twice. Keep one.")
    if model.spot and not model.gpus:
        raise ValueError("'spot' is for models on GPUs. Remove it, or set 'gpu'.")
    if model.gpu and not model.gpus:
        raise ValueError(f"'gpu: {model.gpu}' needs a 'gpus_per_replica' of at least 1.")
