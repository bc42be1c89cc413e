"""Capacity against vLLM's own cache manager, for layouts of models that are too large to start here."""

from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from serve_app.engines.vllm.capacity import capacity_of

CONTEXT_TOKENS, STEP_TOKENS, BLOCKS = 65_536, 512, 3000
HEADS = {"num_kv_heads": 1, "head_size": 8, "dtype": torch.float16}
STATE = {"shapes": ((8,),), "dtypes": (torch.float16,)}
# For each kind: its spec in vLLM 0.32, and its manager, which later releases name apart from the spec.
KINDS = {
    "full": ("FullAttentionSpec", managers.FullAttentionManager),
    "window": ("SlidingWindowSpec", managers.SlidingWindowManager),
    "ring": ("CircularBufferSpec", managers.CircularBufferManager),
    "mamba": ("MambaSpec", managers.MambaManager),
}


def group(kind, block_size, **policy):
    (spec_name, manager), layout = KINDS[kind], STATE if kind == "mamba" else HEADS
    if not hasattr(specs, "ManagerConfig"):
        return specs.KVCacheGroupSpec(["layer"], getattr(specs, spec_name)(block_size, **layout, **policy))
    spec = (specs.MambaSpec if kind == "mamba" else specs.AttentionSpec)(block_size, **layout)
    return specs.KVCacheGroup(
        {"layer": spec}, specs.ManagerConfig(manager, manager.Params(**policy)), block_size
    )


class Cache:
    def __init__(self, groups, draft_tokens=0):
        layout = specs.KVCacheConfig(BLOCKS, [], groups)
        config = SimpleNamespace(
            cache_config=SimpleNamespace(
                num_gpu_blocks=BLOCKS,
                enable_prefix_caching=False,
                mamba_cache_mode="none",
                use_replayssm=False,
            ),
            scheduler_config=SimpleNamespace(max_num_seqs=1024, max_num_batched_tokens=STEP_TOKENS),
            model_config=SimpleNamespace(max_model_len=CONTEXT_TOKENS),
            parallel_config=SimpleNamespace(decode_context_parallel_size=1),
            max_in_flight_tokens=STEP_TOKENS,
            num_speculative_tokens=draft_tokens,
        )
        config.cache_config.kv_cache_max_concurrency = get_max_concurrency_for_kv_cache_config(config, layout)
        self._manager = KVCacheManager(
            layout,
            max_model_len=CONTEXT_TOKENS,
            scheduler_block_size=CONTEXT_TOKENS,
            hash_block_size=4,
            max_in_flight_tokens=STEP_TOKENS,
            enable_caching=False,
        )
        core = EngineCore.__new__(EngineCore)  # with no model
        core.scheduler = SimpleNamespace(kv_cache_config=layout, kv_cache_manager=self._manager)
        self.capacity = capacity_of(config, core.get_kv_cache_group_metadata())

    def holds(self, prompt_tokens):
        """How many requests get through their prefill and into decoding, before one finds no block."""
        for count in range(BLOCKS):
            request = Request(str(count), [0] * prompt_tokens, SamplingParams(), None)
            while request.num_computed_tokens <= prompt_tokens:
                if not (tokens := min(STEP_TOKENS, prompt_tokens - request.num_computed_tokens)):
                    request.append_output_token_ids(tokens := 1)
                if self._manager.allocate_slots(request, tokens) is None:
                    return count
                request.num_computed_tokens += tokens
        raise AssertionError("The pool never filled.")


def deepseek_v4():
    windows = [(64, 128), (64, 128), (4, 8), (8, 128)]
    return [group("full", 256), *(group("window", size, sliding_window=window) for size, window in windows)]


def with_rings():
    return [group("full", 256), group("window", 64, sliding_window=128), group("ring", 8), group("ring", 128)]


@pytest.mark.parametrize("groups", [deepseek_v4, with_rings])
def test_short_windows_and_rings_do_not_shrink_the_room_for_long_prompts(groups):
    cache = Cache(groups())

    assert cache.capacity.kv_tokens / 60_000 == pytest.approx(cache.holds(60_000), rel=0.2)


@pytest.mark.parametrize("groups", [deepseek_v4, with_rings])
def test_they_bound_the_slots_instead(groups):
    cache = Cache(groups())

    assert 0.8 <= cache.capacity.slots / cache.holds(200) <= 1


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_each_draft_token_takes_a_recurrent_state(draft_tokens):
    states = [group("mamba", CONTEXT_TOKENS, num_speculative_blocks=draft_tokens) for _ in range(3)]
    cache = Cache([group("full", 256), *states], draft_tokens)

    assert cache.capacity.slots == cache.holds(200)
