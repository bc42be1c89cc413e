"""The engine arguments of vLLM that cannot work under Forebay, in a config and on a command line alike."""

from typing import Any


def each(names: str, text: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), text)


# With what to do instead.
REFUSED = {
    **each(
        "node_rank master_addr master_port",
        "Forebay picks a replica's nodes, and starts vLLM on each. Remove it, and join the other machines "
        "to the Ray cluster with 'ray start --address'.",
    ),
    **each(
        "data_parallel_rank data_parallel_start_rank "
        "data_parallel_size_local data_parallel_address data_parallel_rpc_port data_parallel_backend "
        "data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb "
        "enable_elastic_ep elastic_ep_max_dp_size",
        "Forebay balances the replicas itself. Remove it, and run more replicas.",
    ),
    **each(
        "distributed_executor_backend ray_workers_use_nsight",
        "A replica holds its GPUs already, and runs on them with 'mp', also across nodes. Remove it.",
    ),
    **each(
        "default_mm_loras enable_mixed_moe_lora_format max_lora_cls_labels",
        "An adapter serves text generation, in its model's own layout, to clients that name it. Remove it.",
    ),
    **each("video_pruning_rate video_pruning_method", "No model is shown video. Remove it."),
    **each(
        "media_io_kwargs enable_mm_embeds interleave_mm_strings mm_tensor_ipc mm_ipc_gpu_memory_gb",
        "The gateway reads each image, and counts its tokens by the server's settings. Remove it.",
    ),
    **each(
        "mm_encoder_only ec_transfer_config ec_manager_config ec_events_config",
        "Each replica runs its own vision encoder. Remove it.",
    ),
    **each(
        "tokens_only enable_prompt_embeds io_processor_plugin enable_return_routed_experts "
        "return_sampling_mask weight_transfer_config",
        "It changes a part of vLLM's API that Forebay does not have. Remove it.",
    ),
    "enable_sleep_mode": "Forebay puts models to sleep by itself when they share GPUs. Remove it.",
    "kv_offloading_backend": "Name LMCacheMPConnector in 'kv_transfer_config', with no size, or remove it.",
    "reasoning_parser_plugin": "Forebay parses replies itself. Remove it, and name a built-in parser.",
    "allowed_local_media_path": "Files on the server are never read. Have clients send data URLs.",
    "device_ids": "Ray gives each replica its GPUs. Choose among them with CUDA_VISIBLE_DEVICES.",
    "scheduling_policy": "Requests wait in Forebay's queue. Give keys a priority in a config's 'shares'.",
    "scheduler_cls": "Forebay's scheduler is what lets a request migrate. Remove it.",
}

# Values of those that ask for what Forebay does anyway. So does turning any of them off.
AS_IT_IS: dict[str, list[Any]] = {
    "data_parallel_backend": ["mp"],
    "data_parallel_size_local": [1],
    "distributed_executor_backend": ["mp", "uni"],
    "kv_offloading_backend": ["native"],
    "mm_tensor_ipc": ["direct_rpc"],
    "node_rank": [0],
    "scheduling_policy": ["fcfs"],
}

# These keep a replica's own KV cache in another tier, by keys that depend on the request's `cache_salt`.
_OFFLOADING_CONNECTORS = (
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "LMCacheMPConnector",
    "MooncakeStoreConnector",
    "UMBPStoreConnector",
    "HiSparseConnector",
)
# vLLM's code for these never reads the salt. Its others serve one half of a request.
_UNSALTED_CONNECTORS = ("ExampleConnector", "FlexKVConnectorV1", "HF3FSKVConnector", "LMCacheConnectorV1")


def refusal_of(name: str, value: Any) -> str | None:
    """Why the argument cannot have this value, with the remedy."""
    if name == "kv_transfer_config":
        return _refusal_of_connector(value)
    return None if value is False or value in AS_IT_IS.get(name, ()) else REFUSED.get(name)


def _refusal_of_connector(block: Any) -> str | None:
    if not isinstance(block, dict):
        return "It must be a mapping, with 'kv_connector' and 'kv_role'."
    whole = "A replica does both the prefill and the decoding of a request"
    if (role := block.get("kv_role")) in ("kv_producer", "kv_consumer"):
        return f"{whole}, so it cannot be a {role}. Use 'kv_both' with a connector that offloads."
    name, extra = block.get("kv_connector"), block.get("kv_connector_extra_config")
    extra = extra if isinstance(extra, dict) else {}
    if name == "MultiConnector":
        return next(filter(None, map(_refusal_of_connector, _listed(extra, "connectors"))), None)
    if name in _UNSALTED_CONNECTORS:
        return (
            f"{name} finds blocks without their 'cache_salt', so one key or model version could get "
            "another's. Use 'host_cache_gib', 'shared_cache' or LMCacheMPConnector."
        )
    tiers = [tier.get("type") for tier in _listed(extra, "secondary_tiers") if isinstance(tier, dict)]
    if "fs" in tiers or extra.get("spec_name") == "FSOffloadingSpec":
        return "vLLM's folder tier grows until the disk is full. Use 'shared_cache'."
    if name is None or name in _OFFLOADING_CONNECTORS or block.get("kv_connector_module_path"):
        return None
    return f"{whole}, so {name} cannot serve it. Use one that offloads: {', '.join(_OFFLOADING_CONNECTORS)}."


def _listed(block: dict[str, Any], key: str) -> list[Any]:
    return found if isinstance(found := block.get(key), list) else []
