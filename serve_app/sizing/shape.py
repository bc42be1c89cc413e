"""A model's dimensions, read from its `config.json`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from serve_app.models.description import context_lengths
from serve_app.sizing.families import BeyondFormula, Dimensions, text_model
from serve_app.sizing.layers import Attention, Recurrence, layer_kinds, mixer, mlp

# Each says how many patches, along one side, become one token.
_MERGE_KEYS = ("spatial_merge_size", "pooling_kernel_size", "scale_factor")


@dataclass(frozen=True, kw_only=True)
class Shape:
    hidden: int
    heads: int
    mlp_width: int  # what one token passes through
    vocab: int
    context_tokens: int  # when none is set
    longest_context_tokens: int
    expert_parameters: int
    layer_parameters: int  # the rest of the part that quantising shrinks
    unquantised_parameters: int  # the embeddings and a vision tower
    vision_parameters: int
    cached_layers: Mapping[Attention | Recurrence, int]  # how many of each kind; none in an encoder

    @property
    def parameters(self) -> int:
        return self.expert_parameters + self.layer_parameters + self.unquantised_parameters

    @property
    def kv_heads(self) -> set[int]:
        return {layer.kv_heads for layer in self.cached_layers if isinstance(layer, Attention)}


def read_shape(config: Mapping[str, Any]) -> Shape:
    try:
        return _read_shape(config)
    except (AttributeError, TypeError) as error:
        raise BeyondFormula(f"a value of an unusual type is beyond the formula ({error})") from None


def _read_shape(config: Mapping[str, Any]) -> Shape:
    family, size = text_model(config)
    hidden, vocab = size("hidden_size", "n_embd"), size("vocab_size")
    kinds = layer_kinds(family, size)
    mixers = [mixer(kind, family, size) for kind in kinds]
    mlps = [mlp(index, kind, family, size) for index, kind in enumerate(kinds)]

    tied = family.encoder or size.config.get("tie_word_embeddings", family.tied)
    rows = vocab * (1 if tied else 2)
    if family.learnt_positions:
        rows += size("max_position_embeddings", "n_positions")
    size("max_position_embeddings", default=0)  # refuses what is not a number
    usual, longest = context_lengths(config)
    vision = _vision_parameters(config.get("vision_config"))
    return Shape(
        hidden=hidden,
        heads=size("num_attention_heads", "n_head"),
        mlp_width=max(each.width for each in mlps),
        vocab=vocab,
        context_tokens=usual,
        longest_context_tokens=longest or size("max_position_embeddings"),
        expert_parameters=sum(each.expert_parameters for each in mlps),
        layer_parameters=sum(each.dense_parameters for each in mlps) + sum(count for count, _ in mixers),
        unquantised_parameters=rows * hidden + vision,
        vision_parameters=vision,
        cached_layers=Counter(kept for _, kept in mixers if kept),
    )


def _vision_parameters(config: Any) -> int:
    if not isinstance(config, dict):
        return 0
    size = Dimensions(config)
    hidden = size("hidden_size")
    layers = size("num_hidden_layers", "depth") * hidden * (4 * hidden + 2 * size("intermediate_size"))
    # Of the parts that join a tower to the language model, only Qwen's are large.
    merged = hidden * size("spatial_merge_size", default=0) ** 2
    mergers = 1 + len(config.get("deepstack_visual_indexes") or ())
    return layers + mergers * merged * (merged + size("out_hidden_size", default=0))


def encoder_values(config: Mapping[str, Any], tokens: int, text_hidden: int, tensor_gpus: int) -> int:
    """On each GPU: the features of so many tokens of images, and one layer's activations for them."""
    if not isinstance(vision := config.get("vision_config"), dict):
        return 0
    size = Dimensions(vision)
    merge = next((each[key] for key in _MERGE_KEYS for each in (vision, config) if each.get(key)), 1)
    patches = tokens * merge**2
    if pooled := config.get("mm_tokens_per_image"):
        patches = tokens * (size("image_size") // size("patch_size")) ** 2 // pooled
    activations = patches * (4 * size("hidden_size") + 3 * size("intermediate_size") // tensor_gpus)
    return int(activations + tokens * text_hidden * (1 + len(vision.get("deepstack_visual_indexes") or ())))
