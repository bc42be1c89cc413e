"""Real vLLM with n-gram speculation, on a model whose layers take turns with a sliding window."""

import asyncio
import re

import pytest
import pytest_asyncio
from msgspec.structs import replace

from serve_app.core.errors import InvalidRequest
from tests.support.engine_contract import PHONE, PHONE_GRAMMAR, assert_death_reaches_everyone
from tests.support.real_models import SMOL, greedy_ids, reference, started, vllm_model
from tests.support.server import gone, wait_for

pytestmark = pytest.mark.asyncio(loop_scope="module")
REPEATING = "red green blue red green blue red green blue red green"
KV_BYTES, KV_BYTES_PER_TOKEN = 2**28, 46_080


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def subject():
    # The window is longer than any text here, so the reference needs none.
    layers = {"sliding_window": 512, "layer_types": ["sliding_attention"] * 20 + ["full_attention"] * 10}
    vllm = {
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3},
        "distributed_executor_backend": "mp",
        "hf_overrides": layers,
        "kv_cache_memory_bytes": KV_BYTES,
    }
    async with started(vllm_model(context_tokens=4096, prefill_tokens=128, vllm=vllm)) as subject:
        yield subject


async def test_speculation_gives_the_models_own_text_in_fewer_steps(subject):
    request = subject.request(REPEATING, max_tokens=24, temperature=0)
    steps = subject.engine.stats().steps

    ids = await subject.ids(request)

    stats = subject.engine.stats()
    assert stats.steps - steps < 16 and 8 < stats.accepted_draft_tokens <= stats.draft_tokens
    assert ids == greedy_ids(reference(SMOL), request.prompt_ids, 24)


@pytest.mark.parametrize(("name", "value"), [("min_p", 0.1), ("logit_bias", {5: 1.0})])
async def test_what_speculation_cannot_apply_is_the_clients_error(subject, name, value):
    with pytest.raises(InvalidRequest, match=f"{name}.*speculative decoding"):
        await subject.ids(subject.request(temperature=1, **{name: value}))  # greedy ignores min_p

    assert await subject.ids(subject.request(max_tokens=1))


@pytest.mark.parametrize("prompt", [REPEATING, "Nothing here repeats"])
@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}])
async def test_sampling_options_hold_for_drafts_and_in_steps_without_any(subject, prompt, narrow):
    request = subject.request(prompt, max_tokens=8, temperature=2, **narrow)

    assert await subject.ids(request) == greedy_ids(reference(SMOL), request.prompt_ids, 8)


async def test_a_constrained_request_migrates_under_speculation(subject):
    request = subject.request("Call 555-0100. Call 555-0100. ", max_tokens=30, temperature=0)
    request = replace(request, grammar=PHONE_GRAMMAR)
    whole = await subject.ids(request)

    rest = await subject.ids(replace(request, delivered_ids=whole[:3]))

    assert re.fullmatch(PHONE, subject.decode(whole[:-1]))
    assert rest == whole[3:]


async def test_the_capacity_is_the_pool_and_not_what_full_contexts_would_add_up_to(subject):
    capacity, theirs = subject.capacity, subject.engine.llm.vllm_config.cache_config.kv_cache_size_tokens

    assert capacity.kv_tokens == pytest.approx(KV_BYTES / KV_BYTES_PER_TOKEN, rel=0.03)
    assert theirs > 2 * capacity.kv_tokens
    assert 4096 / 3 < capacity.request_kv_tokens < 4096 / 2


async def test_the_death_of_the_engine_core_ends_its_worker_too(subject):
    """It comes last, as it ends the shared engine."""
    (core,) = subject.engine.vllm.processes
    family = [core, *core.children(recursive=True)]
    assert len(family) > 1

    async def kill():
        family[0].kill()

    await assert_death_reaches_everyone(subject, kill)
    await subject.engine.close()

    assert await asyncio.to_thread(wait_for, lambda: all(map(gone, family)), 30)
