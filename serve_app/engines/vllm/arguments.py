"""From a model's settings to vLLM's engine arguments. Importing this module does not import vLLM."""

from dataclasses import fields
from difflib import get_close_matches
from enum import EnumMeta
from typing import Any, get_args

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from serve_app.config.model import ModelSettings
from serve_app.config.variants import OTHER_PARALLEL_SIZES
from serve_app.core.errors import ConfigError
from serve_app.engines.vllm.refusals import refusal_of
from serve_app.engines.vllm.tiers import connector_of
from serve_app.models.hub import tokenizer_revision

WORKER_EXTENSION = "serve_app.engines.vllm.worker.InputEmbeddings"
# Left to itself, the CPU build takes most of the host's memory for each replica.
_CPU_KV_BYTES = 2 * 2**30
_SPEECH_STEP_TOKENS = (2048, 8192)  # on a CPU and on a GPU; a piece of sound takes 1,500 of them at once

# vLLM's own server acts on these and its engine does not, so each has a setting of Forebay's instead.
_SET_ELSEWHERE = {
    "model": "the model's own 'model' key",
    "served_model_name": "the model's 'name' and 'aliases'",
    "generation_config": "the model's own 'generation_config' key",
    "override_generation_config": "the model's 'sampling_defaults'",
    "allowed_media_domains": "'http.image_hosts'",
    "max_num_queued_reqs": "'limits.queue_requests'",
    "max_num_queued_tokens": "'limits.queue_tokens'",
}


def engine_arguments(model: ModelSettings) -> dict[str, Any]:
    """The keyword arguments of `AsyncEngineArgs`. The `vllm` block overrides Forebay's defaults."""
    given = {key: value for key, value in model.vllm.items() if value is not None}
    for key, value in given.items():
        if remedy := f"Use {_SET_ELSEWHERE[key]}." if key in _SET_ELSEWHERE else refusal_of(key, value):
            raise ConfigError(f"vllm.{key} of '{model.name}' is refused. {remedy}")
    if given.get("data_parallel_size", 1) != 1:
        raise ConfigError(
            f"vllm.data_parallel_size of '{model.name}' would need GPUs that its replica does not hold. "
            "Remove it, and set min_replicas to that number: replicas are Forebay's data parallelism."
        )
    defaults: dict[str, Any] = {
        "model": model.model,
        "revision": model.revision,
        "tokenizer": model.tokenizer,
        "tokenizer_revision": tokenizer_revision(model),
        "tokenizer_mode": "hf",  # the gateway's ids come from the Hugging Face tokenizer
        "trust_remote_code": model.trust_remote_code,
        "max_model_len": model.context_tokens,
        "max_num_seqs": model.slots,
        "max_num_batched_tokens": model.prefill_tokens,
        "max_logprobs": model.max_logprobs,
        "runner": "generate" if model.generates else "pooling",
        "tensor_parallel_size": _tensor_parallel_size(model, given),
        # Inside a Ray actor vLLM would ask Ray for more GPUs, and the replica already holds them.
        "distributed_executor_backend": "mp" if max(model.gpus, model.nodes) > 1 else None,
        "nnodes": model.nodes,
        "worker_extension_cls": WORKER_EXTENSION,
        "enable_log_requests": False,
        "disable_log_stats": True,
    }
    if model.task == "transcribe":
        defaults["max_num_batched_tokens"] = model.prefill_tokens or _SPEECH_STEP_TOKENS[bool(model.gpus)]
    elif model.max_images == 0 and "limit_mm_per_prompt" not in given:
        defaults["language_model_only"] = True
    if model.image_processor:
        given["mm_processor_kwargs"] = given.get("mm_processor_kwargs", {}) | model.image_processor
    if model.lora:
        defaults |= {
            "enable_lora": True,
            "max_loras": model.max_loras,
            "max_cpu_loras": model.kept_adapters,
            "max_lora_rank": model.reserved_rank,
        }
    if not model.gpus and "gpu_memory_utilization" not in given:
        defaults["kv_cache_memory_bytes"] = _CPU_KV_BYTES
    arguments = {key: value for key, value in defaults.items() if value is not None} | given
    if connector := connector_of(model):
        arguments["kv_transfer_config"] = connector
    return arguments | {"structured_outputs_config": _structured_outputs(model, given)}


def check_arguments(model: ModelSettings) -> None:
    """Raise `ConfigError` for an argument that vLLM lacks or a value of the wrong type. Imports vLLM."""
    typed_arguments(model)


def typed_arguments(model: ModelSettings) -> dict[str, Any]:
    """`engine_arguments`, with nested blocks turned into the classes that vLLM expects."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    types = {field.name: field.type for field in fields(AsyncEngineArgs)}
    typed = {}
    for key, value in engine_arguments(model).items():
        if key not in types:
            nearest = get_close_matches(key.lower(), types, n=1)
            advice = f"Did you mean '{nearest[0]}'?" if nearest else "See vLLM's list of engine arguments."
            raise ConfigError(f"vllm.{key} of '{model.name}' is not a vLLM engine argument. {advice}")
        try:
            typed[key] = _as_type(value, types[key])
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(str(part) for part in (key, *problem["loc"]) if str(part).isidentifier())
            raise ConfigError(
                f"vllm.{where} of '{model.name}' cannot be {problem['input']!r}: {problem['msg']}."
            ) from None
    return typed


def _as_type(value: Any, annotation: Any) -> Any:
    for option in (annotation, *get_args(annotation)):
        # vLLM's command line takes an enum's names, where pydantic wants its values.
        if isinstance(option, EnumMeta) and str(value).upper() in option.__members__:
            return option[str(value).upper()]
    try:
        # The tuple lets one config apply to every annotation, also to a dataclass with its own.
        adapter = TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))
        return adapter.validate_python((value,))[0]
    except PydanticUserError:  # a type that vLLM names only for type checkers
        return value


def _tensor_parallel_size(model: ModelSettings, given: dict[str, Any]) -> int:
    gpus = model.gpus or model.nodes  # on the CPU, each node runs one rank
    for key in OTHER_PARALLEL_SIZES:
        ways = given.get(key, 1)
        if not isinstance(ways, int) or ways < 1 or gpus % ways:
            raise ConfigError(
                f"vllm.{key} of '{model.name}' ({ways}) must divide gpus_per_replica ({model.gpus})."
            )
        gpus //= ways
    return max(1, gpus)


def _structured_outputs(model: ModelSettings, given: dict[str, Any]) -> dict[str, Any]:
    block = given.get("structured_outputs_config", {})
    if not isinstance(block, dict) or block.get("backend", "guidance") != "guidance":
        raise ConfigError(
            f"vllm.structured_outputs_config of '{model.name}' must be a mapping whose backend is "
            "'guidance', which is what the gateway compiles constraints for."
        )
    if block.get("reasoning_parser") or given.get("reasoning_parser"):
        raise ConfigError(
            f"vLLM's reasoning_parser would suspend the constraints of '{model.name}'. "
            "Use 'reasoning_format'."
        )
    return block | {"backend": "guidance"}
