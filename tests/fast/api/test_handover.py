"""An update replaces a model while requests wait for it at an old gateway."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from serve_app.gateway.api.app import create_app
from serve_app.gateway.api.http import handover
from serve_app.protocol.heartbeats import ModelSummary, Summary
from tests.support.api import CHAT_STREAM, STREAMS, counted, open_api, script
from tests.support.local import serve_http, simulated_service, until

QUESTION = {"model": "sim", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50}


@asynccontextmanager
async def old_gateway(new, live=None, declines=0):
    """Its replica has gone, and `replace` tells it that none of that model will come."""

    async def successor(model, scope, body):
        old.asked += 1
        if old.asked > declines:
            async for messages in handover.answer(new.app, scope, body):
                yield messages

    async def replace(requests):
        await until(lambda: service.backend.status().models[0].queued == requests)
        await asyncio.sleep(0.02)
        service.backend.take_summary(Summary({"sim": ModelSummary(fingerprint="another")}))
        for _ in range(50):
            service.backend.tick()

    async with (
        simulated_service(None, live) as service,
        serve_http(create_app(service, None, successor)) as url,
        httpx.AsyncClient(base_url=url, verify=False) as old,
    ):
        service.backend._runners["local-1"][1].set_state("draining")
        old.service, old.replace, old.asked = service, replace, 0
        yield old


@pytest.mark.parametrize("keepalive_s", [15, 0.005], ids=["before the headers", "after comments"])
async def test_every_format_is_answered_by_the_new_model_and_counted_once(keepalive_s):
    async with open_api() as new, old_gateway(new, {"http": {"keepalive_s": keepalive_s}}) as old:
        script(new, "The new one.")
        posts = [old.post("/v1/chat/completions", json=QUESTION), *(r.post(old, tokens=50) for r in STREAMS)]
        whole, *streamed, _ = await asyncio.gather(*posts, old.replace(len(posts)))
        assert (counted(old), counted(new)) == (0, len(posts))
    assert whole.json()["choices"][0]["message"]["content"] == "The new one."
    assert {route.text(reply, "Hi").strip() for route, reply in zip(STREAMS, streamed, strict=True)} == {
        "The new one."
    }


async def test_the_new_gateways_refusal_reaches_a_stream_that_has_begun():
    async with open_api({"name": "other"}) as new, old_gateway(new, {"http": {"keepalive_s": 0.005}}) as old:
        question = QUESTION | {"stream": True}
        reply, _ = await asyncio.gather(old.post("/v1/chat/completions", json=question), old.replace(1))
    assert reply.text.startswith(": keep-alive") and '"model_not_found"' in reply.text


@pytest.mark.parametrize(("wait_s", "status"), [(1800, 200), (0.005, 503)])
async def test_a_request_waits_for_a_new_gateway_as_long_as_for_a_replica(monkeypatch, wait_s, status):
    monkeypatch.setattr(handover, "_ASK_EVERY_S", 0.01)
    async with open_api() as new, old_gateway(new, declines=3) as old:
        post = asyncio.create_task(CHAT_STREAM.post(old))
        await until(lambda: old.service.backend.status().models[0].queued)
        backend = old.service.backend
        backend._pools["sim"].outdated_s = 60
        backend.configure(backend.live().model_validate({"limits": {"startup_wait_s": wait_s}}))
        backend.take_summary(Summary({"sim": ModelSummary(fingerprint="another")}))
        backend.tick()
        assert (await post).status_code == status


async def test_a_client_that_leaves_frees_its_slot_at_the_new_gateway():
    async with open_api({"simulated": {"step_ms": 5}}) as new, old_gateway(new) as old:
        post = asyncio.create_task(CHAT_STREAM.post(old, tokens=4000, ignore_eos=True))
        await old.replace(1)
        await until(lambda: new.service.backend.status().models[0].running)
        post.cancel()
        await until(lambda: counted(new, outcome="cancelled"))


async def test_a_request_from_sagemaker_is_handed_over_too():
    async with open_api() as new, old_gateway(new) as old:
        reply, _ = await asyncio.gather(old.post("/invocations", json=QUESTION), old.replace(1))
    assert reply.status_code == 200
