"""One start of real vLLM serves every test here. The last test kills it."""

import asyncio

import pytest
import pytest_asyncio

from serve_app.config.gpus import GPU_TYPES
from serve_app.core.errors import InvalidRequest
from serve_app.sizing.memory import Setup, budget
from tests.support.constraint_contract import ConstraintContract
from tests.support.engine_contract import RealModelContract, assert_death_reaches_everyone
from tests.support.real_models import started, vllm_model
from tests.support.reference_contract import ReferenceContract
from tests.support.server import gone, wait_for

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def model():
    probe = {"worker_extension_cls": "tests.support.vllm_probe.MemoryProbe"}
    return vllm_model(context_tokens=1024, prefill_tokens=128, vllm=probe)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def subject(model):
    async with started(model) as subject:
        yield subject


class TestVllm(RealModelContract, ReferenceContract, ConstraintContract):
    pass


async def test_prefix_cache_hits_are_counted(subject):
    request = subject.request("A pool ahead of the turbines. " * 20, max_tokens=1)
    await subject.ids(request)
    before = subject.engine.stats()

    await subject.ids(request)
    await subject.idle()

    after = subject.engine.stats()
    assert subject.capacity.prefix_cache
    assert after.prefix_queried_tokens - before.prefix_queried_tokens == len(request.prompt_ids)
    assert after.prefix_hit_tokens - before.prefix_hit_tokens >= 128


@pytest.mark.parametrize(
    "sampling",
    [
        {"logit_bias": dict.fromkeys(range(1025), 1.0)},
        {"stop_token_ids": tuple(range(129)), "min_tokens": 1},
        {"logprobs": 21},
        {"bad_word_ids": tuple((token_id,) for token_id in range(129))},
    ],
    ids=lambda sampling: next(iter(sampling)),
)
async def test_what_vllm_cannot_hold_is_refused_by_name(subject, sampling):
    with pytest.raises(InvalidRequest, match=next(iter(sampling)).removesuffix("_ids")):
        await subject.ids(subject.request(**sampling))


async def test_the_planner_agrees_with_vllm(subject):
    (report,) = await subject.engine.llm.collective_rpc("memory_report")
    kv_bytes_per_token = report["kv_bytes"] / subject.capacity.kv_tokens
    config = subject.engine.llm.model_config.hf_config.to_dict()

    planned = budget(config, Setup(gpu=GPU_TYPES["T4"], dtype="float32"))

    print(
        f"vLLM: {report['weight_bytes']} weight bytes, {kv_bytes_per_token:.0f} KV bytes a token. {planned}"
    )
    assert planned.weight_bytes == pytest.approx(report["weight_bytes"], rel=0.05)
    assert planned.kv_bytes_per_token == pytest.approx(kv_bytes_per_token, rel=0.05)


async def test_sigterm_to_the_engine_core_lets_its_streams_migrate_and_leaves_no_process(subject):
    (core,) = subject.engine.vllm.processes
    family = [core, *core.children(recursive=True)]

    async def kill():
        core.terminate()

    await assert_death_reaches_everyone(subject, kill)
    await subject.engine.close()

    assert await asyncio.to_thread(wait_for, lambda: all(map(gone, family)), 30)
