"""The other places where a model's settings may be written: under vLLM's names, and for one GPU type."""

import math
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from serve_app.config.live import Scaling

if TYPE_CHECKING:
    from serve_app.config.model import ModelSettings

# vLLM's names for the settings that every engine shares. Either spelling may be used.
SHARED_WITH_VLLM = {
    "max_model_len": "context_tokens",
    "max_num_seqs": "slots",
    "max_num_batched_tokens": "prefill_tokens",
    "max_logprobs": "max_logprobs",
    "revision": "revision",
    "tokenizer": "tokenizer",
    "tokenizer_revision": "tokenizer_revision",
    "trust_remote_code": "trust_remote_code",
    "tensor_parallel_size": "gpus_per_replica",
    "nnodes": "nodes_per_replica",
    "enable_lora": "lora",
    "max_loras": "max_loras",
    "max_cpu_loras": "max_cpu_loras",
    "max_lora_rank": "max_lora_rank",
    "kv_offloading_size": "host_cache_gib",
}
OTHER_PARALLEL_SIZES = ("pipeline_parallel_size", "prefill_context_parallel_size")

# What may differ between a model's GPU types. The rest is promised to clients, whichever replica answers.
_BLOCKS = ("vllm", "transformers", "simulated")
_OF_A_TYPE = ["gpus_per_replica", "slots", "prefill_tokens", "spare_prefill_tokens", "host_cache_gib"]
_OF_A_TYPE += ["nodes_per_replica", "max_loras", "max_cpu_loras", *_BLOCKS]
# These arguments of vLLM's choose the weights, or tell the gateway what a prompt may be.
_OF_THE_MODEL = ["hf_overrides", "model_weights", "tokenizer_mode", "config_format", "disable_sliding_window"]
_OF_THE_MODEL += ["language_model_only", "limit_mm_per_prompt", "mm_processor_kwargs"]


def in_our_names(data: dict[str, Any]) -> dict[str, Any]:
    """Moves the settings that every engine shares out of the `vllm` block."""
    if isinstance(data.get("vllm"), dict):
        data["vllm"] = {str(key).replace("-", "_"): value for key, value in data["vllm"].items()}
        for theirs, ours in SHARED_WITH_VLLM.items():
            if (value := data["vllm"].pop(theirs, None)) is None:
                continue
            if theirs == "tensor_parallel_size" and isinstance(value, int):
                others = (data["vllm"].get(key) for key in OTHER_PARALLEL_SIZES)
                value *= math.prod(each for each in others if isinstance(each, int) and each > 0)
            if data.get(ours) not in (None, value):
                raise ValueError(f"'{ours}' and 'vllm.{theirs}' are one setting and differ. Keep one.")
            data[ours] = value
    return data


def on_type(model: "ModelSettings", entry: str | dict[str, Any]) -> "ModelSettings":
    """The settings under one entry of `gpu`."""
    own = {"type": entry} if isinstance(entry, str) else dict(entry)
    if not isinstance(gpu := own.pop("type", None), str):
        raise ValueError("each entry of 'gpu' is a GPU type, or a block that names one in 'type'.")
    takes = f"A type takes: {', '.join(_OF_A_TYPE)}."
    for key in own:
        if key == "gpu" or key in Scaling.model_fields:
            raise ValueError(f"gpu {gpu}: '{key}' cannot be set for one type. {takes}")
    data = {name: getattr(model, name) for name in model.model_fields_set} | own | {"gpu": gpu}
    for name in _BLOCKS:
        if isinstance(block := own.get(name), dict):
            data[name] = model.model_dump(include={name}, exclude_unset=True).get(name, {}) | block
    for key in own["vllm"] if isinstance(own.get("vllm"), dict) else ():
        if (ours := SHARED_WITH_VLLM.get(str(key).replace("-", "_"), "")) not in own:
            data.pop(ours, None)
    try:
        checked = model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"] if part != "gpu")
        raise ValueError(f"gpu {gpu}: {where}{first['msg'].removeprefix('Value error, ')}") from None
    changed = {name: value for name, value in checked if value != getattr(model, name)}
    shared = [f"vllm.{key}" for key in _OF_THE_MODEL if checked.vllm.get(key) != model.vllm.get(key)]
    if shared := shared or sorted(changed.keys() - {"gpu", *_OF_A_TYPE}):
        raise ValueError(
            f"gpu {gpu}: '{shared[0]}' must be the same on every type, so that any replica can take any "
            f"request. Set it on the model. {takes}"
        )
    return model.model_copy(update=changed)
