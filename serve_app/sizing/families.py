"""The model families that can be sized. A config cannot show what an unknown one does differently."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from serve_app.core.errors import ForebayError


class BeyondFormula(ForebayError):
    """The model may well run, but its size cannot be worked out here."""

    code = "beyond_formula"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    mlp_matrices: int = 3  # a gated MLP has three
    tied: bool = False  # whether the output layer is the embedding table, unless the config says
    encoder: bool = False
    learnt_positions: bool = False
    gated_attention: bool = False
    full_every: int = 0  # which layers attend to everything, where the config does not list them
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what its configs may leave out


_ENCODER = Architecture(mlp_matrices=2, tied=True, encoder=True, learnt_positions=True)
_GEMMA3 = {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}

FAMILIES = {
    **dict.fromkeys(
        ["llama", "mistral", "ministral", "ministral3", "mixtral", "phi3", "granite"], Architecture()
    ),
    **dict.fromkeys(
        ["qwen2", "qwen2_moe", "qwen2_5_vl", "qwen2_5_vl_text", "qwen3", "qwen3_moe"], Architecture()
    ),
    **dict.fromkeys(["qwen3_vl_text", "qwen3_vl_moe_text", "olmo2", "olmoe", "minimax_m2"], Architecture()),
    **dict.fromkeys(
        ["glm4", "glm4_moe", "glm4_moe_lite", "deepseek_v2", "deepseek_v3", "kimi_k2"], Architecture()
    ),
    **dict.fromkeys(
        ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], Architecture(gated_attention=True, full_every=4)
    ),
    **dict.fromkeys(["gemma", "smollm3"], Architecture(tied=True)),
    "gemma2": Architecture(tied=True, full_every=2),
    "gemma3_text": Architecture(tied=True, full_every=6, defaults=_GEMMA3 | {"sliding_window": 4096}),
    "gemma4_text": Architecture(tied=True, full_every=6, defaults={"global_head_dim": 512}),
    "cohere2": Architecture(tied=True, full_every=4),
    "olmo3": Architecture(full_every=4),
    "gpt_oss": Architecture(full_every=2),
    "llama4_text": Architecture(full_every=4),
    "granitemoehybrid": Architecture(),
    "nemotron_h": Architecture(mlp_matrices=2, defaults={"mamba_ssm_cache_dtype": "float32"}),
    **dict.fromkeys(["gpt_neox", "phi"], Architecture(mlp_matrices=2)),
    **dict.fromkeys(["gpt2", "opt"], Architecture(mlp_matrices=2, tied=True, learnt_positions=True)),
    "starcoder2": Architecture(mlp_matrices=2, tied=True),
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "mpnet"], _ENCODER),
}

_UNSIZABLE_FEATURES = {
    "audio_config": "it has an audio tower",
    "is_encoder_decoder": "it is an encoder-decoder",
    "index_head_dim": "its sparse attention keeps an index",
    "hidden_size_per_layer_input": "each layer has embeddings of its own",
    "num_kv_shared_layers": "its layers share their KV cache",
}


class Dimensions:
    """The numbers of one config, under any of the names that families give them."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    def __call__(self, *keys: str, default: int | None = None) -> int:
        for key in keys:
            if value := self.config.get(key):
                if not isinstance(value, int) or not 0 < value < 2**40:
                    raise BeyondFormula(f"its '{key}' is beyond the formula: it is not a usable number")
                return value
        if default is None:
            raise BeyondFormula(f"its config.json is beyond the formula: it has no '{keys[0]}'")
        return default


def text_model(config: Mapping[str, Any]) -> tuple[Architecture, Dimensions]:
    """The language model, which may be nested beside a vision tower."""
    nested = config.get("text_config")
    text = {**config, **nested} if isinstance(nested, dict) else config
    name = str(text.get("model_type"))
    for key, reason in _UNSIZABLE_FEATURES.items():
        if text.get(key):
            raise BeyondFormula(f"'{name}' is beyond the formula: {reason}")
    if name not in FAMILIES:
        raise BeyondFormula(f"'{name}' is beyond the formula: its layers are not known to it")
    return FAMILIES[name], Dimensions({**FAMILIES[name].defaults, **text})
