"""What a started vLLM holds at once."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil
from typing import Any

import msgspec

from serve_app.core.engine import Capacity

_SHORT_WINDOW_TOKENS = 256  # nearly every request outgrows such a window
_SMALL_BLOCK_RATIO = 8


class _Group(msgspec.Struct, frozen=True):
    """Layers that share a block table. All groups take their blocks from one pool."""

    kind: str
    block_size: int
    sliding_window: int | None = None

    @property
    def window(self) -> int:
        return (self.sliding_window or 0) if self.kind.startswith("sliding_window") else 0


def groups_of(groups: Sequence[Any]) -> list[_Group]:
    return msgspec.convert(groups, list[_Group], from_attributes=True)


def capacity_of(config: Any, groups: Sequence[Any]) -> Capacity:
    """`groups` is the engine core's `get_kv_cache_group_metadata`.

    Groups that grow with a request give `kv_tokens`, and those of a fixed size bound `slots`. vLLM's own
    `kv_cache_size_tokens` is true only of requests that fill the context. Those outgrow a sliding window
    and spread a recurrent state thin, so shorter ones would not fit in such numbers.
    """
    cache, slots = config.cache_config, config.scheduler_config.max_num_seqs
    context_tokens = config.model_config.max_model_len
    described = groups_of(groups)
    # vLLM has no name for a ring buffer, which is one block for a request's whole life.
    rings = [group for group in described if group.kind == "unknown"]
    states = [group for group in described if group.kind == "mamba"]
    crossing = [group for group in described if group.kind == "cross_attention"]  # to all of Whisper's sound
    others = ("unknown", "mamba", "encoder_only_attention", "cross_attention")
    attending = [group for group in described if group.kind not in others]
    windows = [group for group in attending if _is_fixed(group, attending)]
    growing = [group for group in attending if group not in windows]

    blocks = (cache.num_gpu_blocks or 0) - 1  # one is never handed out
    if windows:  # they hold all the tokens of a prefill until its step is over
        blocks -= ceil(min(config.max_in_flight_tokens, context_tokens) * _blocks_a_token(windows))
    least_blocks = (
        len(growing) + len(rings) + sum(ceil(each.window / each.block_size) + 1 for each in windows)
    )
    if crossing:
        heard_tokens = config.model_config.hf_config.max_source_positions
        least_blocks += sum(ceil(heard_tokens / each.block_size) for each in crossing)
        least_blocks += ceil(context_tokens * _blocks_a_token(growing))
    if states:
        # Beside its running state, a request has one that it leaves in the cache, and one a draft token.
        drafts = 0 if cache.use_replayssm else config.num_speculative_tokens
        least_blocks += len(states) * (1 + bool(cache.enable_prefix_caching) + drafts)
    if least_blocks:
        slots = max(1, min(slots, blocks // least_blocks))
    kv_tokens, request_kv_tokens = slots * context_tokens, 0
    if growing and not crossing:  # an encoder or a purely recurrent model keeps nothing for each token
        kv_tokens = int(blocks / _blocks_a_token(growing))
        request_kv_tokens = round(kv_tokens / cache.kv_cache_max_concurrency)
    return Capacity(
        slots=slots,
        kv_tokens=kv_tokens,
        prefill_tokens=config.scheduler_config.max_num_batched_tokens,
        prefix_cache=bool(cache.enable_prefix_caching),
        request_kv_tokens=request_kv_tokens,
    )


def _is_fixed(group: _Group, groups: Sequence[_Group]) -> bool:
    """Whether to count a window as always full. To count it as growing would hide most of the pool."""
    unbounded = [each.block_size for each in groups if not each.window]
    if not (group.window and unbounded):
        return False
    return group.window <= _SHORT_WINDOW_TOKENS or group.block_size * _SMALL_BLOCK_RATIO <= min(unbounded)


def _blocks_a_token(groups: Sequence[_Group]) -> Fraction:
    return sum((Fraction(1, group.block_size) for group in groups), Fraction())
