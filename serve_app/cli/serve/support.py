"""The flags of `vllm serve` that do not simply become a setting. The manual has a table of them."""

from typing import Any

from serve_app.engines.vllm.refusals import each

# With what to do instead. `engines.vllm.refusals` has the engine's flags, which a config refuses too.
REFUSED = {
    "headless": "Forebay starts vLLM on a replica's other nodes. Join this machine to the Ray cluster with "
    "'ray start --address', and deploy the leader's --print-config there.",
    **each(
        "data_parallel_supervisor_port dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s "
        "dp_supervisor_probe_failure_threshold headless_client_handshake_address",
        "Forebay balances the replicas itself. Use --min-replicas and --max-replicas.",
    ),
    **each(
        "ssl_ca_certs ssl_cert_reqs ssl_ciphers enable_ssl_refresh",
        "Ray Serve takes only a key and a certificate. For more, end TLS in a proxy in front of Forebay.",
    ),
    **each(
        "allow_credentials allowed_methods allowed_headers",
        "A page from --allowed-origins may use every method and header, and sends a key, not cookies. "
        "Remove it.",
    ),
    **each(
        "middleware h11_max_incomplete_event_size h11_max_header_count uds",
        "Ray Serve owns the listener. Use --host and --port, and do this in a proxy in front of Forebay.",
    ),
    **each("grpc grpc_port", "Forebay speaks HTTP only. Remove it."),
    **each(
        "skip_tokenizer_init enable_scale_out response_role enable_per_request_metrics fingerprint_mode "
        "fingerprint_value trust_request_chat_template exclude_tools_when_tool_choice_none tool_strict_level "
        "cohere_format cohere_is_reasoning_model anthropic_disabled_thinking_effort trust_request_mm_kwargs "
        "enable_prompt_token_ids max_tokenize_tokens mm_tensor_refs_config reasoning_effort_map",
        "It changes a part of vLLM's API that Forebay does not have. Remove it.",
    ),
    "tool_parser_plugin": "Forebay parses replies itself. Remove it, and name a built-in parser.",
    "tool_server": "Forebay runs no tools. Remove it, and run them in the client.",
    "enable_log_outputs": "Forebay never logs a prompt or a reply. Remove it.",
    "chat_template_content_format": "A template gets each message's text as a string. Remove it.",
}

# Values of those flags that ask for what Forebay does anyway. So does turning any of them off.
AS_IT_IS: dict[str, list[Any]] = {
    "allowed_headers": [["*"]],
    "allowed_methods": [["*"]],
    "chat_template_content_format": ["auto", "string"],
    "cohere_is_reasoning_model": [True],
    "response_role": ["assistant"],
    "ssl_cert_reqs": [0],
    "tool_strict_level": ["auto"],
}

# Flags that change no reply, with the reason why they have no effect.
IGNORED = {
    **each(
        "uvicorn_log_level disable_access_log_for_endpoints max_log_len enable_log_deltas log_error_stack",
        "Forebay has a log of its own",
    ),
    **each("disable_fastapi_docs enable_offline_docs", "there is no /docs page, only /openapi.json"),
    **each("disable_frontend_multiprocessing enable_reasoning swap_space", "vLLM no longer has it"),
    **each("master_addr master_port", "a replica's nodes meet on whichever of them Ray picks to lead it"),
    "enable_flash_late_interaction": "Forebay serves no late-interaction models",
    "endpoint_plugin_stop_timeout": "Forebay loads no endpoint plugins",
    "shutdown_timeout": "a stop lets open requests finish, for up to 600 s",
}

# Flags that ask for what Forebay always does.
ALWAYS = (
    "enable_auto_tool_choice",
    "enable_prompt_tokens_details",
    "enable_request_id_headers",
    "enable_server_load_tracking",
    "disable_uvicorn_access_log",
    "disable_log_requests",
)

# Engine flags that tune only vLLM's speed, memory or log, so that another engine may pass over them.
TUNING = frozenset(
    """async_scheduling attention_backend attention_config block_size compilation_config cpu_offload_gb
    cudagraph_capture_sizes disable_cascade_attn disable_custom_all_reduce disable_log_stats
    distributed_executor_backend enable_chunked_prefill enable_prefix_caching enforce_eager
    gpu_memory_utilization kv_cache_memory_bytes language_model_only limit_mm_per_prompt log_level
    long_prefill_token_threshold max_cudagraph_capture_size mm_processor_cache_gb optimization_level
    performance_mode prefix_caching_hash_algo scheduling_policy seed spec_method spec_model spec_tokens
    speculative_config stream_interval use_tqdm_on_load node_rank disable_chunked_mm_input
    mm_encoder_attn_backend mm_encoder_tp_mode mm_hasher_algorithm mm_processor_cache_type mm_processor_device
    mm_shm_cache_max_object_size_mb mm_tensor_ipc skip_mm_profiling
    max_parallel_loading_workers async_scheduling_depth encoder_cache_size
    release_weight_page_cache""".split()  # noqa: SIM905
)

# Flags of older vLLMs, with what took their place.
REMOVED = {
    "task": "Use --runner pooling for an embedding or reranking model, or remove it.",
    "rope_scaling": """Use --hf-overrides '{"rope_parameters": {...}}'.""",
    "rope_theta": """Use --hf-overrides '{"rope_parameters": {...}}'.""",
    "override_pooler_config": "Use --pooler-config.",
    "guided_decoding_backend": "Remove it: Forebay always uses llguidance.",
    "max_seq_len_to_capture": "Remove it.",
    "num_scheduler_steps": "Remove it.",
    "device": "Remove it, or choose with --engine.",
    **each("speculative_model num_speculative_tokens", "Use --speculative-config."),
}
