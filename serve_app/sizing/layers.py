"""What each kind of layer weighs, and what it keeps for a request. Norms and biases are left out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from serve_app.sizing.families import Architecture, BeyondFormula, Dimensions, text_model

_PATTERN = {"M": "mamba", "*": "full_attention", "-": "mlp", "E": "moe"}
_SHARED_WIDTH_KEYS = "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"
_MOST_LAYERS = 10_000


@dataclass(frozen=True, kw_only=True)
class Attention:
    kv_heads: int  # 1 for latent attention, so each GPU keeps the whole vector
    head_values: int  # the key and the value, for one token
    window_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A state of a fixed size, however long the request."""

    convolution_values: int
    state_values: int
    float32_state: bool


@dataclass(frozen=True, kw_only=True)
class Mlp:
    dense_parameters: int = 0
    expert_parameters: int = 0
    width: int = 0  # what one token passes through


def layer_kinds(family: Architecture, size: Dimensions) -> list[str]:
    config = size.config
    if listed := config.get("layer_types") or config.get("layers_block_type"):
        return [str(kind) for kind in listed]
    if pattern := config.get("hybrid_override_pattern"):
        return [_PATTERN.get(letter, letter) for letter in str(pattern)]
    if (count := size("num_hidden_layers", "n_layer")) > _MOST_LAYERS:
        raise BeyondFormula(f"its {count} layers are beyond the formula")
    other = "full_attention"
    if size("linear_num_key_heads", default=0):
        other = "linear_attention"
    elif size("attention_chunk_size", default=0):
        other = "chunked_attention"
    elif config.get("use_sliding_window", True) and size("sliding_window", default=0):
        other = "sliding_attention"
    every = size("sliding_window_pattern", "full_attention_interval", default=family.full_every)
    first = size("max_window_layers", default=0) if other == "sliding_attention" else 0
    full = [index < first or (every and (index + 1) % every == 0) for index in range(count)]
    return ["full_attention" if is_full else other for is_full in full]


def mixer(kind: str, family: Architecture, size: Dimensions) -> tuple[int, Attention | Recurrence | None]:
    """The parameters of the part of a layer that looks at earlier tokens, and what it keeps of them."""
    if kind in ("mlp", "moe"):
        return 0, None
    if kind in ("mamba", "linear_attention"):
        return _delta_net(size) if size("linear_num_key_heads", default=0) else _mamba(size)
    if kind not in ("attention", "full_attention", "sliding_attention", "chunked_attention"):
        raise BeyondFormula(f"a layer of the kind '{kind}' is beyond the formula")
    return _latent_attention(size) if size("kv_lora_rank", default=0) else _attention(kind, family, size)


def mlp(index: int, kind: str, family: Architecture, size: Dimensions) -> Mlp:
    config, hidden = size.config, size("hidden_size", "n_embd")
    name = config["model_type"]
    if name == "nemotron_h" and kind not in ("mlp", "moe"):  # its layers have one part each
        return Mlp()
    width = size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    experts = size("num_local_experts", "num_experts", "n_routed_experts", default=0)
    if (
        not experts
        or kind == "mlp"
        or (config.get("mlp_layer_types") or ())[index : index + 1] == ["dense"]
        or index < size("first_k_dense_replace", default=0)
        or index in (config.get("mlp_only_layers") or ())
        or (index + 1) % size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    ):
        width = size("intermediate_size_mlp", "shared_intermediate_size", default=width)
        return Mlp(dense_parameters=family.mlp_matrices * hidden * width, width=width)
    expert = size("moe_intermediate_size", default=width)
    always = width if name in ("llama4_text", "gemma4_text") else size("n_shared_experts", default=0) * expert
    shared = size(*_SHARED_WIDTH_KEYS, "shared_intermediate_size", default=always)
    latent = size("moe_latent_size", default=0)
    return Mlp(
        dense_parameters=hidden * (family.mlp_matrices * shared + experts + 2 * latent),
        expert_parameters=family.mlp_matrices * (latent or hidden) * experts * expert,
        width=size("num_experts_per_tok", "top_k_experts", default=1) * expert + shared,
    )


def _attention(kind: str, family: Architecture, size: Dimensions) -> tuple[int, Attention | None]:
    hidden, heads = size("hidden_size", "n_embd"), size("num_attention_heads", "n_head")
    kv_heads = size("num_key_value_heads", default=heads)
    head = size("head_dim", default=hidden // heads)
    kv_matrices, window = 2, 0
    if kind == "full_attention":  # Gemma 4 gives these layers sizes of their own
        head = size("global_head_dim", default=head)
        if size.config.get("attention_k_eq_v"):
            kv_heads, kv_matrices = size("num_global_key_value_heads", default=kv_heads), 1
    elif kind != "attention":
        window = size("attention_chunk_size" if kind == "chunked_attention" else "sliding_window")
    parameters = hidden * head * ((2 + family.gated_attention) * heads + kv_matrices * kv_heads)
    kept = Attention(kv_heads=kv_heads, head_values=2 * head, window_tokens=window)
    return parameters, None if family.encoder else kept


def _latent_attention(size: Dimensions) -> tuple[int, Attention]:
    hidden, heads, latent = size("hidden_size"), size("num_attention_heads"), size("kv_lora_rank")
    rotary, key, value = size("qk_rope_head_dim"), size("qk_nope_head_dim"), size("v_head_dim")
    query_rank = size("q_lora_rank", default=0)
    query = hidden * query_rank + (query_rank or hidden) * heads * (key + rotary)
    rest = hidden * (latent + rotary) + latent * heads * (key + value) + heads * value * hidden
    return query + rest, Attention(kv_heads=1, head_values=latent + rotary)


def _delta_net(size: Dimensions) -> tuple[int, Recurrence]:
    key, heads = size("linear_key_head_dim"), size("linear_num_value_heads")
    values = heads * size("linear_value_head_dim")
    mixed = 2 * size("linear_num_key_heads") * key + values
    return size("hidden_size") * (mixed + 2 * values + 2 * heads), Recurrence(
        convolution_values=mixed * (size("linear_conv_kernel_dim") - 1),
        state_values=values * key,
        float32_state=size.config.get("mamba_ssm_dtype") == "float32",
    )


def _mamba(size: Dimensions) -> tuple[int, Recurrence]:
    hidden, heads = size("hidden_size"), size("mamba_n_heads", "mamba_num_heads")
    inner = heads * size("mamba_head_dim", default=0) or size("mamba_expand") * hidden
    state = size("mamba_d_state", "ssm_state_size")
    mixed = inner + 2 * size("mamba_n_groups", "n_groups") * state
    return hidden * (mixed + 2 * inner + heads), Recurrence(
        convolution_values=mixed * (size("mamba_d_conv", "conv_kernel") - 1),
        state_values=inner * state,
        float32_state=size.config.get("mamba_ssm_cache_dtype") == "float32",
    )


def adapter_values_per_rank(config: Mapping[str, Any], tensor_gpus: int) -> int:
    """What vLLM sets aside for one adapter slot, on each GPU of a replica with one pipeline stage.

    A matrix has the model's width on one side. An update keeps a vector for each side, and tensor
    parallelism splits only the other one.
    """
    family, size = text_model(config)
    hidden, vocab = size("hidden_size", "n_embd"), size("vocab_size")
    matrices = parameters = 0
    for index, kind in enumerate(layer_kinds(family, size)):
        mixed, fed = mixer(kind, family, size)[0], mlp(index, kind, family, size)
        matrices += 4 * bool(mixed) + family.mlp_matrices * bool(fed.dense_parameters)
        if fed.expert_parameters:
            width = size("moe_intermediate_size", "intermediate_size")
            matrices += fed.expert_parameters // (hidden * width)
        parameters += mixed + fed.dense_parameters + fed.expert_parameters
    embeddings = 2 * hidden + vocab + vocab // tensor_gpus
    return matrices * hidden + parameters // hidden // tensor_gpus + embeddings
