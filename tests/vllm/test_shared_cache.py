"""Two real replicas and one folder."""

import asyncio
import random
import shutil
from contextlib import AsyncExitStack, aclosing

import pytest
import pytest_asyncio
from msgspec.structs import replace

from serve_app.core.request import Sampling
from tests.support.real_models import greedy_ids, reference, started
from tests.support.tiny_model import tiny_settings

pytestmark = pytest.mark.asyncio(loop_scope="module")
BLOCK_TOKENS, PROMPT_TOKENS, REPLY_TOKENS = 32, 400, 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kv")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def replicas(tiny_model, folder):
    # The KV cache holds three prompts.
    vllm = {"block_size": BLOCK_TOKENS, "num_gpu_blocks_override": 40}
    settings = tiny_settings(tiny_model, vllm, shared_cache=str(folder))
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(started(settings)) for _ in range(2)]


def long_request(subject, seed, max_tokens=REPLY_TOKENS):
    prompt_ids = random.Random(seed).choices(range(256), k=PROMPT_TOKENS)
    return replace(subject.request(max_tokens=max_tokens, logprobs=0), prompt_ids=prompt_ids, cache_salt="a")


def blocks_in(folder):
    return {path for path in folder.glob("*/??/*") if not path.suffix}


async def saved(subject, request, folder):
    """The reply's events, and the files that its prompt made."""
    before, events = blocks_in(folder), await subject.events(request)
    async with asyncio.timeout(60):
        while len(files := blocks_in(folder) - before) < PROMPT_TOKENS // BLOCK_TOKENS:
            await asyncio.sleep(0.01)
    return events, files


async def loading(subject, request):
    """The reply's events, and how many of its prompt's tokens were found in the folder."""
    before = subject.engine.stats().loaded_tokens
    return await subject.events(request), subject.engine.stats().loaded_tokens - before


def ids_of(events):
    return [token_id for event in events for token_id in event.token_ids]


def logprobs_of(events):
    return [each.logprob for event in events for each in event.logprobs]


async def test_a_migrated_stream_loads_its_prompt_and_goes_on_unchanged(replicas, folder, tiny_model):
    first, second = replicas
    whole, _ = await saved(first, request := long_request(first, 1), folder)
    assert ids_of(whole) == greedy_ids(reference(tiny_model), request.prompt_ids, REPLY_TOKENS)

    rest, loaded_tokens = await loading(second, replace(request, delivered_ids=ids_of(whole)[:3]))

    assert ids_of(rest) == ids_of(whole)[3:]
    assert logprobs_of(rest) == pytest.approx(logprobs_of(whole)[3:], abs=1e-4)
    assert PROMPT_TOKENS + 3 - loaded_tokens < PROMPT_TOKENS / 10
    assert first.capacity.shared_tokens == 100 * 2**30 // (2 * 64 * 4)


async def test_a_block_reaches_only_its_own_key_and_version(replicas, folder, monkeypatch):
    first, second = replicas
    await saved(first, request := long_request(first, 2), folder)

    assert (await loading(second, replace(request, cache_salt="b")))[1] == 0
    assert (await loading(second, replace(request, cache_salt=None)))[1] == 0
    with monkeypatch.context() as patch:
        patch.setattr(second.engine, "_version", "another")
        assert (await loading(second, request))[1] == 0
    events, loaded_tokens = await loading(second, request)
    assert loaded_tokens == events[0].cached_tokens == 384


async def test_a_prompt_that_is_scored_is_computed_whole(replicas, folder):
    first, second = replicas
    await saved(first, request := long_request(first, 9), folder)

    events, loaded_tokens = await loading(second, replace(request, sampling=Sampling(prompt_logprobs=0)))

    assert (len(events[0].prompt_logprobs), loaded_tokens) == (PROMPT_TOKENS - 1, 0)


@pytest.mark.parametrize("damaged", [slice(1), slice(None)])
async def test_a_damaged_block_is_computed(replicas, folder, damaged):
    first, second = replicas
    whole, files = await saved(first, request := long_request(first, str(damaged)), folder)
    for path in sorted(files)[damaged]:
        path.write_bytes(bytes(path.stat().st_size))

    events, loaded_tokens = await loading(second, request)

    assert loaded_tokens and ids_of(events) == ids_of(whole)
    assert logprobs_of(events) == pytest.approx(logprobs_of(whole), abs=1e-4)


async def test_a_replica_that_has_slept_loads_what_it_had(replicas, folder):
    first, _ = replicas
    whole, _ = await saved(first, request := long_request(first, 3), folder)
    async with aclosing(first.engine.generate(long_request(first, 4, 300))) as abandoned:
        await anext(abandoned)

    await first.engine.sleep(keep_weights=True)
    await first.engine.wake()

    events, loaded_tokens = await loading(first, request)
    assert (ids_of(events), loaded_tokens) == (ids_of(whole), 384)


async def test_vllms_own_preemptions_are_counted_and_change_no_reply(replicas, tiny_model):
    first, _ = replicas
    requests = [long_request(first, seed, 24) for seed in (5, 6, 7)]

    replies = await first.all_ids(*requests)

    assert replies == [greedy_ids(reference(tiny_model), each.prompt_ids, 24) for each in requests]
    assert first.engine.stats().preemptions > 0


async def test_replies_go_on_when_the_folder_is_lost(replicas, folder):
    first, second = replicas
    whole, _ = await saved(first, request := long_request(first, 8), folder)
    shutil.move(folder, folder.with_name("lost"))
    folder.touch()

    events, loaded_tokens = await loading(second, request)

    assert (ids_of(events), loaded_tokens) == (ids_of(whole), 0)
