"""What a request holds of the KV cache, laid out as vLLM lays it out."""

from collections.abc import Mapping
from dataclasses import dataclass

from serve_app.sizing.layers import Attention, Recurrence

_BLOCK_TOKENS = 16
_CACHED_STATE_BLOCKS = 3  # the running state, the one before it, and a checkpoint within the prompt


@dataclass(frozen=True, kw_only=True)
class KvLayout:
    """Bytes are for each GPU."""

    token_bytes: Mapping[int, int]  # for each window in tokens, where 0 is none
    state_bytes: int  # for each request
    block_tokens: int
    in_flight_tokens: int  # tokens of unfinished steps, which a sliding window cannot drop yet

    @property
    def bytes_per_token(self) -> int:
        return sum(self.token_bytes.values())

    def request_bytes(self, tokens: int) -> int:
        total = self.state_bytes
        for window, token_bytes in self.token_bytes.items():
            held = min(tokens, window - 1 + self.in_flight_tokens) if window else tokens
            blocks = _ceil_div(held, self.block_tokens) + bool(window)  # a window starts inside a block
            total += blocks * self.block_tokens * token_bytes
        return total


def kv_layout(
    layers: Mapping[Attention | Recurrence, int],
    *,
    tensor_gpus: int,
    stages: int,
    kv_value_bytes: int,
    value_bytes: int,
    prefill_tokens: int,
    prefix_cache: bool,
) -> KvLayout:
    # Layers of one kind form groups, all of one size, and the last group of a kind is padded.
    fewest, most = min(layers.values(), default=1), max(layers.values(), default=1)
    group = most if most < 1.5 * fewest else fewest
    padded = {layer: _ceil_div(_ceil_div(count, group) * group, stages) for layer, count in layers.items()}

    # With more GPUs than KV heads, each GPU keeps a copy of one.
    one_token = {
        layer: _ceil_div(layer.kv_heads, tensor_gpus) * layer.head_values * kv_value_bytes
        for layer in layers
        if isinstance(layer, Attention)
    }
    block_tokens, state_bytes = _BLOCK_TOKENS, 0
    for layer in layers:
        if isinstance(layer, Recurrence):
            state = layer.state_values * (4 if layer.float32_state else value_bytes)
            block = _ceil_div(state + layer.convolution_values * value_bytes, tensor_gpus)
            if token := max(one_token.values(), default=0):
                # All blocks have one size, so a block of tokens grows until a state fits in it.
                block_tokens = _BLOCK_TOKENS * _ceil_div(block, _BLOCK_TOKENS * token)
                block = block_tokens * token
            state_bytes += padded[layer] * block * (_CACHED_STATE_BLOCKS if prefix_cache else 1)
    token_bytes: dict[int, int] = {}
    for layer, token in one_token.items():
        token_bytes[layer.window_tokens] = token_bytes.get(layer.window_tokens, 0) + padded[layer] * token
    return KvLayout(
        token_bytes=token_bytes,
        state_bytes=state_bytes,
        block_tokens=block_tokens,
        in_flight_tokens=(stages + 1) * prefill_tokens,  # a GPU plans one step ahead
    )


def _ceil_div(whole: int, part: int) -> int:
    return -(-whole // part)
