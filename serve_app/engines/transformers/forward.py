"""Running one step's chunks through a language model."""

import logging
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from serve_app.engines.transformers.generation import Forward, StepChunk
from serve_app.engines.transformers.sampler import Logits

logger = logging.getLogger("forebay")

_PACKED_ATTENTION = "forebay_packed"
_HEADROOM_TOKENS = 64


def choose_forward(network: Any, context_tokens: int) -> Forward:
    """Pack requests into one pass if the model then answers as it does by itself."""
    separate, packed = partial(_separate_forward, network), partial(_packed_forward, network)
    own_attention = network.config.get_text_config()._attn_implementation
    expected = _probe(separate)
    try:
        _check_rope(network.config.get_text_config(), context_tokens)
        _set_attention(network, _PACKED_ATTENTION)
        tolerance = max(1e-3, 8 * torch.finfo(network.dtype).eps) * np.abs(expected).max()
        if np.abs(_probe(packed) - expected).max() <= tolerance:
            return partial(_mixed_forward, network, own_attention)
        reason = "its output differs in a batch"
    except Exception as error:  # a model's own code may fail in any way
        reason = str(error)
    logger.warning("This model's requests take turns in each step, which is slower: %s", reason)
    _set_attention(network, own_attention)
    return separate


def _set_attention(network: Any, name: str) -> None:
    """A vision encoder keeps its own."""
    nested = "vision_config" in network.config.sub_configs
    network.set_attn_implementation({"text_config": name} if nested else name)


def _probe(forward: Forward) -> Logits:
    first: dict[Any, Any] = {}
    second: dict[Any, Any] = {}
    forward([StepChunk([11, 12, 13], 0, first), StepChunk([21, 22], 0, second)])
    return np.concatenate(forward([StepChunk([14], 3, first), StepChunk([23, 24], 2, second)]))


def _check_rope(config: Any, context_tokens: int) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    short_tokens = rope.get("original_max_position_embeddings", 0)
    if rope.get("rope_type") == "longrope" and context_tokens > short_tokens:
        raise NotImplementedError("one long request would change the position encoding of the others")


def _mixed_forward(network: Any, own_attention: str, chunks: list[StepChunk]) -> list[Logits]:
    """Text is packed. A request with images needs the model's own masks and positions, so it goes alone."""

    def alone(chunk: StepChunk) -> Logits:
        config = network.config.get_text_config()
        config._attn_implementation = own_attention
        try:
            return _forward_one(network, chunk)
        finally:
            config._attn_implementation = _PACKED_ATTENTION

    plain = [chunk for chunk in chunks if chunk.image_arguments is None]
    packed = iter(_packed_forward(network, plain) if plain else ())
    return [next(packed) if chunk.image_arguments is None else alone(chunk) for chunk in chunks]


def _packed_forward(network: Any, chunks: list[StepChunk]) -> list[Logits]:
    """All chunks as one row with no padding. Only attention tells the sequences apart."""
    ends = accumulate(len(chunk.token_ids) for chunk in chunks)
    rows = [
        row for chunk, end in zip(chunks, ends, strict=True) for row in range(end - chunk.logit_rows, end)
    ]
    positions = [chunk.start + offset for chunk in chunks for offset in range(len(chunk.token_ids))]
    tensor = partial(torch.tensor, device=network.device)
    with torch.inference_mode():
        output = network(
            input_ids=tensor([[token_id for chunk in chunks for token_id in chunk.token_ids]]),
            position_ids=tensor([positions]),
            logits_to_keep=tensor(rows),
            use_cache=False,
            packed_chunks=chunks,
        )
        logits = output.logits[0].float().cpu()
        return [part.numpy() for part in logits.split([chunk.logit_rows for chunk in chunks])]


def _separate_forward(network: Any, chunks: list[StepChunk]) -> list[Logits]:
    """One pass for each chunk, with the model's own cache: for recurrent layers and custom attention."""
    return [_forward_one(network, chunk) for chunk in chunks]


def _forward_one(network: Any, chunk: StepChunk) -> Logits:
    given = chunk.cache
    if chunk.image_arguments is not None:
        given = given | chunk.image_arguments | {"logits_to_keep": chunk.logit_rows}
    with torch.inference_mode():
        ids = torch.tensor([chunk.token_ids], device=network.device)
        output = network(input_ids=ids, use_cache=True, **given)
    chunk.cache.update({name: output[name] for name in ("past_key_values", "cache_params") if name in output})
    if not chunk.cache:
        raise NotImplementedError("it keeps no cache between tokens. For an encoder, set 'task: embed'.")
    logits: Logits = output.logits[0, -chunk.logit_rows :].float().cpu().numpy()
    return logits


def _packed_attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    *,
    packed_chunks: list[StepChunk],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Any, None]:
    """Tensors are [1, heads, tokens, width]. Each sequence attends to its own cache, in place."""
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention is not plain softmax attention")
    sizes = [len(chunk.token_ids) for chunk in packed_chunks]
    parts = zip(packed_chunks, query.split(sizes, 2), torch.cat([key, value]).split(sizes, 2), strict=True)
    outputs = []
    for chunk, queries, new in parts:
        keys, values = _extend(chunk, module, new).chunk(2)
        mask = _causal_mask(chunk, sliding_window, query.device)
        outputs.append(
            scaled_dot_product_attention(queries, keys, values, mask, scale=scaling, enable_gqa=True)
        )
    return torch.cat(outputs, 2).transpose(1, 2), None


def _extend(chunk: StepChunk, layer: Any, new: Any) -> Any:
    """Append a layer's keys and values, and return all that the sequence has."""
    end = chunk.start + len(chunk.token_ids)
    held = chunk.cache.get(layer)
    if held is None or held.shape[2] < end:
        grown = new.new_empty(2, new.shape[1], end + end // 8 + _HEADROOM_TOKENS, new.shape[3])
        if held is not None:
            grown[:, :, : chunk.start] = held[:, :, : chunk.start]
        held = chunk.cache[layer] = grown
    held.narrow(2, chunk.start, end - chunk.start).copy_(new)
    return held.narrow(2, 0, end)


def _causal_mask(chunk: StepChunk, window: int | None, device: Any) -> Any:
    end = chunk.start + len(chunk.token_ids)
    window = window or end
    if len(chunk.token_ids) == 1 and end <= window:
        return None
    distance = torch.arange(chunk.start, end, device=device)[:, None] - torch.arange(end, device=device)
    return (distance >= 0) & (distance < window)


AttentionInterface.register(_PACKED_ATTENTION, _packed_attention)
