"""A running gateway gains, changes and loses models."""

import asyncio

import pytest

from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from tests.support.adapters import blank_adapter
from tests.support.api import HI, counted, open_api
from tests.support.local import until
from tests.support.scriptable import create_scriptable

SLOW = {"slots": 1, "simulated": {"step_ms": 5}}


def model(source, **more):
    return ModelSettings(**{"model": source, "engine": "simulated", "simulated": {"step_ms": 0}, **more})


def ask(api, name="sim", tokens=3, **more):
    body = {"model": name, "messages": HI, "max_tokens": tokens, "temperature": 0, **more}
    return asyncio.create_task(api.post("/v1/chat/completions", json=body))


async def serve(api, *models):
    for new in (each for each in models if each not in api.service.settings.models):
        await api.service.backend.add_replica(new, create_scriptable(new))
    await api.service.set_models(models)


async def listed(api):
    return {card["id"]: card["awake"] for card in (await api.get("/v1/models")).json()["data"]}


def load(api):
    status = api.service.backend.status().models[0]
    return status.running, status.queued


async def test_a_model_is_added_and_removed_beside_a_stream_of_another():
    async with open_api(SLOW) as api:
        (sim,), running = api.service.settings.models, ask(api, tokens=400)
        await until(lambda: load(api) == (1, 0))
        await serve(api, sim, model("new", aliases=["newer"]))
        assert (await ask(api, "newer")).json()["model"] == "new"
        assert await listed(api) == {"sim": True, "new": True, "newer": True}
        await serve(api, sim)
        assert (await ask(api, "new")).status_code == 404
        assert (await running).json()["usage"]["completion_tokens"] == 400
        assert len(api.service.backend.engines) == 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stream_ends_on_its_own_version_and_a_waiting_request_gets_the_new_one(stream):
    async with open_api(SLOW, {"http": {"keepalive_s": 0.01}}) as api:
        running = ask(api, tokens=400)
        await until(lambda: load(api) == (1, 0))
        waiting = ask(api, tokens=50, stream=stream)
        await until(lambda: load(api) == (1, 1))
        await asyncio.sleep(0.05)
        await serve(api, model("another", name="sim", simulated={"step_ms": 0, "reply_tokens": 2}))
        assert '"finish_reason":"stop"' in (await waiting).text
        assert not running.done()
        assert api.service.backend.heartbeat().retired
        assert (await running).json()["usage"]["completion_tokens"] == 400
        assert counted(api) == counted(api, outcome="ok") == 2


async def test_a_model_that_cannot_be_loaded_changes_nothing(tmp_path):
    async with open_api() as api:
        with pytest.raises(StartFailed):
            await api.service.set_models([model("good"), model("bad", tokenizer=str(tmp_path / "none"))])
        assert await listed(api) == {"sim": True}


async def test_an_adapter_may_come_before_its_model_and_stay_after_it(tmp_path):
    adapters = {"tuned": {**blank_adapter(tmp_path), "model": "base"}}
    async with open_api() as api:
        (sim,) = api.service.settings.models
        api.service.backend.configure(LiveSettings(adapters=adapters))
        for models, status in (([sim], 404), ([sim, model("base", lora=True)], 200), ([sim], 404)):
            await serve(api, *models)
            assert (await ask(api, "tuned")).status_code == status
            assert (await api.get("/status")).status_code == 200


async def test_a_gateway_follows_the_controllers_catalog_and_says_why_it_cannot(tmp_path):
    async with open_api() as api:
        gateways = api.service.backend._controller.gateways
        gateways.set_models("1", [model(f"m{number}") for number in range(40)])
        await until(lambda: gateways.all_serve("1"))
        assert await listed(api) == {f"m{number}": False for number in range(40)}
        gateways.set_models("2", [model("bad", tokenizer=str(tmp_path / "none"))])
        assert "does not exist" in await until(lambda: gateways.refusal("2"))
        assert gateways.all_serve("1")
