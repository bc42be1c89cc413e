import asyncio
import json

import pytest
from llguidance import LLMatcher

from serve_app.core.errors import QueueTimeout, Unavailable
from serve_app.core.request import EmbedRequest, Sampling
from serve_app.core.simulated import TOKEN_BYTES
from serve_app.protocol.heartbeats import REMOVED, ModelSummary, Summary
from tests.support.fleet import Bench, make_request
from tests.support.local import until

SCHEMA = {
    "type": "object",
    "properties": {"river": {"type": "string", "minLength": 12, "maxLength": 20}},
    "required": ["river"],
    "additionalProperties": False,
}
REQUESTS = {
    "plain": make_request(max_tokens=30),
    "min_tokens": make_request(max_tokens=40, sampling=Sampling(min_tokens=25, logit_bias={256: 50})),
    "schema": make_request(max_tokens=99, grammar=LLMatcher.grammar_from_json_schema(SCHEMA)),
}


@pytest.mark.parametrize("tokens_before_loss", [0, 1, 7])
@pytest.mark.parametrize("kind", REQUESTS)
async def test_losing_a_replica_neither_drops_nor_repeats_tokens(kind, tokens_before_loss):
    bench = await Bench().add("a")
    task, ids = bench.start(REQUESTS[kind])
    await until(lambda: bench.running("a") and len(ids) >= tokens_before_loss)
    bench.kill("a")
    await bench.add("b")

    assert await task == await bench.undisturbed(REQUESTS[kind])
    assert bench.resumes("died") == 1
    if kind == "schema":
        assert list(json.loads(b"".join(TOKEN_BYTES[id] for id in ids[:-1]))) == ["river"]


async def test_a_dead_engine_hands_over_its_streams_and_gets_no_more():
    bench, request = await Bench().add("a"), make_request(max_tokens=40)
    task, ids = bench.start(request)
    await until(lambda: ids)
    await bench.engines["a"].close()
    await until(lambda: bench.demand().queued == 1)
    await bench.pass_time(5)
    assert bench.demand().queued == 1

    await bench.add("b")
    assert await task == await bench.undisturbed(request)


async def test_an_embedding_migrates_too():
    bench = await Bench(step_ms=20).add("a")
    request = EmbedRequest(model="sim", prompt_ids=[5, 6], method="input_mean")
    task = asyncio.create_task(bench.gateway.embed(request))
    await until(lambda: bench.running("a"))
    bench.kill("a")
    await bench.add("b")
    assert await task == await bench.engines["b"].embed(request)


async def test_a_silent_replica_is_left_and_its_late_tokens_are_dropped():
    bench, request = await Bench().add("a"), make_request(max_tokens=80)
    task, ids = bench.start(request)
    await until(lambda: ids)
    await bench.add("b")
    bench.muted.add("a")
    await bench.pass_time(3.5)
    assert bench.resumes("frozen") == 0
    await bench.pass_time(1)
    assert list(bench.pool().usable) == ["b"]
    bench.muted.clear()

    assert await task == await bench.undisturbed(request)
    assert bench.resumes("frozen") == 1
    await bench.pass_time(2)
    assert sorted(bench.gateway.heartbeat().models["sim"].ready) == ["a", "b"]


async def test_a_stalled_gateway_evicts_nobody():
    bench = await Bench().add("a")
    bench.now_s += 120
    bench.gateway.tick()
    assert bench.gateway.heartbeat().models["sim"].ready == ["a"]


async def test_a_link_that_ends_and_is_made_again_leaves_no_gap():
    bench, request = await Bench().add("a"), make_request(max_tokens=60)
    task, ids = bench.start(request)
    await until(lambda: ids)
    steps = bench.engines["a"].stats().steps
    bench.muted.add("a")
    await until(lambda: bench.engines["a"].stats().steps > steps + 3)
    bench.gateway.lose("a")
    bench.runners["a"].disconnect("0")
    bench.runners["a"].connect("0", bench.gateway.hear)
    await bench.pass_time(2)
    assert await task == await bench.undisturbed(request)
    assert bench.resumes("died") == 1


async def test_a_replica_that_must_go_hands_over_after_its_grace():
    bench, request = await Bench().add("a"), make_request(max_tokens=100)
    task, ids = bench.start(request)
    await until(lambda: ids)
    await bench.add("b")
    bench.list({"b"})
    await bench.pass_time(2)
    assert bench.pool().state("a") == "draining"
    assert bench.resumes("drained") == 0
    await bench.pass_time(2)
    await until(lambda: bench.running("a") == 0)
    assert bench.resumes("drained") == 1
    assert await task == await bench.undisturbed(request)


@pytest.mark.parametrize("same_model", [True, False])
async def test_the_last_replica_hands_over_only_if_its_model_comes_back(same_model):
    bench = await Bench().add("a")
    task, ids = bench.start(make_request(max_tokens=5000))
    await until(lambda: ids)
    fingerprint = bench.model.fingerprint if same_model else "another"
    bench.gateway.take_summary(Summary({"sim": ModelSummary(fingerprint=fingerprint)}))
    bench.list(set())
    await bench.pass_time(5)
    assert bench.demand().queued == int(same_model)
    task.cancel()


async def test_a_stream_with_nowhere_to_go_ends_with_an_error():
    bench = await Bench({"limits": {"startup_wait_s": 10}}).add("a")
    task, ids = bench.start(make_request(max_tokens=5000))
    await until(lambda: ids)
    bench.kill("a")
    await until(lambda: bench.demand().queued)
    await bench.pass_time(11)
    with pytest.raises(QueueTimeout, match="startup_wait_s"):
        await task


@pytest.mark.parametrize("fingerprint", ["another", REMOVED])
async def test_a_request_that_waits_for_a_model_that_was_replaced_is_told_so(fingerprint):
    bench = await Bench(slots=1).add("a")
    (running, ids), (queued, _) = bench.start(make_request(max_tokens=5000)), bench.start(make_request())
    await until(lambda: ids)
    bench.gateway.take_summary(Summary({"sim": ModelSummary(fingerprint=fingerprint)}))
    bench.list(set())
    await bench.pass_time(11)
    with pytest.raises(Unavailable, match="An update has changed or removed 'sim'"):
        await queued
    assert not running.done()
    running.cancel()


async def test_losing_a_node_with_many_replicas_loses_no_stream():
    bench = await Bench().add(*"abcdefg")
    requests = [make_request([n], max_tokens=100) for n in range(14)]
    streams = [bench.start(request) for request in requests]
    await until(lambda: all(ids for _, ids in streams))
    bench.muted.update("abcdefg")
    await bench.pass_time(5)
    await bench.add("h")
    await bench.pass_time(0.25)
    expected = await asyncio.gather(*map(bench.undisturbed, requests))
    assert [await task for task, _ in streams] == expected
    assert bench.resumes("frozen") == 14


async def test_a_loss_is_an_event_and_a_replica_that_has_drained_is_none():
    bench = await Bench().add("a")
    _, ids = bench.start(make_request(max_tokens=5000))
    await until(lambda: ids)
    await bench.add("b", "c")
    bench.runners["c"].set_state("asleep")  # as before it stops
    bench.kill("c")
    bench.kill("a")
    await bench.pass_time(20)
    events = [(event.kind, event.replica, event.requests) for event in bench.gateway.heartbeat().events]
    assert events == [("replica_lost", "a", 0), ("requests_migrated", "a", 1)]


async def test_a_stream_stays_on_a_draining_replica_if_the_new_context_is_too_short_for_it():
    bench = await Bench().add("a")
    replies = [bench.start(make_request(max_tokens=tokens))[1] for tokens in (2000, 5000)]
    await until(lambda: all(replies))
    await bench.add("b")
    summary = ModelSummary(fingerprint=bench.model.fingerprint, context_tokens=4096)
    bench.gateway.take_summary(Summary({"sim": summary}))
    bench.list({"b"})
    await bench.pass_time(5)
    await until(lambda: bench.running("a") == bench.running("b") == 1)


async def test_a_reply_ends_at_the_context_of_its_replica():
    bench = await Bench(context_tokens=10).add("a")
    events = [event async for event in bench.gateway.generate(make_request([1, 2, 3], 50))]
    assert (sum(len(event.token_ids) for event in events), events[-1].finish) == (7, "length")
