"""Stored and background responses."""

import asyncio
import json

import pytest

from serve_app.config.jobs import JobSettings
from serve_app.config.keys import KEYS_VARIABLE
from serve_app.core.errors import GenerationFailed, Unavailable
from serve_app.core.events import Event
from serve_app.core.simulated import EOS_ID
from serve_app.gateway.jobs.stored import open_store
from tests.support.agents import WEATHER, agents_api, call_text, kinds, named_events, prompt_of
from tests.support.api import script
from tests.support.jobs import eventually

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}]
REPLY = ("<think>Hm.</think>Looking 🦩." + call_text("weather", city="Oslo")).encode()


@pytest.fixture
async def store(tmp_path):
    opened = await open_store(JobSettings(path=str(tmp_path / "jobs.db")))
    yield opened
    await opened.close()


async def create(api, **fields):
    return (await api.post("/v1/responses", json={"model": "sim", "input": "Hi", **fields})).json()


async def events_of(api, response, after=None):
    query = {"stream": "true"} | ({} if after is None else {"starting_after": after})
    return named_events(await api.get(f"/v1/responses/{response['id']}", params=query))


def write_reply(api, *, until=None, step=1):
    """Make the model write REPLY, `step` tokens at a time, and hang after `until` of them."""
    [engine] = api.service.backend.engines.values()
    hanging = asyncio.Event()

    async def generate(request):
        for start in range(len(request.delivered_ids), until or len(REPLY), step):
            yield Event(list(REPLY[start : start + step]))
        if until:
            hanging.set()
            await asyncio.Future()
        yield Event([EOS_ID], "stop")

    engine.generate = generate
    return hanging


async def stored_events(api, response, at_least):
    async def enough():
        return (await api.stored.responses.get(response["id"], "anonymous")).steps >= at_least

    await eventually(enough)


async def test_a_conversation_goes_on_from_its_last_response_alone(store):
    async with agents_api(store) as api:
        requests = script(api, "One.", "Two.", "Three.")
        first = await create(api, input="A?", instructions="Be kind.")
        second = await create(api, input="B?", previous_response_id=first["id"])
        assert (await api.get(f"/v1/responses/{first['id']}")).json() == first
        assert (await api.delete(f"/v1/responses/{first['id']}")).json()["deleted"]
        assert (await api.get(f"/v1/responses/{first['id']}")).status_code == 404
        third = await create(api, input="C?", previous_response_id=second["id"])

        prompt = prompt_of(requests[2])
        places = [prompt.index(text) for text in ("A?", "One.", "B?", "Two.", "C?")]
        assert places == sorted(places) and "Be kind." not in prompt
        path = f"/v1/responses/{third['id']}/input_items"
        page = (await api.get(path, params={"limit": 2})).json()
        rest = (await api.get(path, params={"after": page["last_id"]})).json()
        texts = [item["content"][0]["text"] for item in page["data"] + rest["data"]]
        assert (texts, page["has_more"], rest["has_more"]) == (
            ["C?", "Two.", "B?", "One.", "A?"],
            True,
            False,
        )

        reference = {"type": "item_reference", "id": second["output"][0]["id"]}
        await create(
            api, input=[{"role": "user", "content": "B?"}, reference, {"role": "user", "content": "D?"}]
        )
        assert "Two." in prompt_of(requests[3])
        unstored = await create(api, store=False)
        assert (await api.get(f"/v1/responses/{unstored['id']}")).status_code == 404


async def test_another_key_finds_nothing(store, monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "ann:key-of-ann,bob:key-of-bob")
    async with agents_api(store) as api:
        script(api, "Yes.")
        api.headers["authorization"] = "Bearer key-of-ann"
        made = await create(api, background=True)
        item = (await events_of(api, made))[-1]["response"]["output"][0]
        path = f"/v1/responses/{made['id']}"

        async def statuses():
            replies = [await api.get(path + end) for end in ("", "?stream=true", "/input_items")]
            for fields in ({"previous_response_id": made["id"]}, {"input": [{"id": item["id"]}]}):
                for route in ("/v1/responses", "/v1/responses/input_tokens"):
                    replies.append(await api.post(route, json={"model": "sim", "input": "Hi", **fields}))
            replies += [await api.post(f"{path}/cancel"), await api.delete(path)]
            return {reply.status_code for reply in replies}

        api.headers["authorization"] = "Bearer key-of-bob"
        assert await statuses() == {404}
        api.headers["authorization"] = "Bearer key-of-ann"
        assert await statuses() == {200}


async def test_a_response_is_given_while_the_store_is_down(store, monkeypatch):
    async def down(*_, **__):
        raise Unavailable("The store is down.")

    async with agents_api(store) as api:
        monkeypatch.setattr(api.stored.responses.store, "add", down)
        response = await create(api, max_output_tokens=2)
        assert response["usage"]["output_tokens"] == 2 and response["store"] is False
        assert (await create(api, background=True))["error"]["message"] == "The store is down."


async def test_a_background_response_gives_the_same_events_through_any_number_of_gateways(store):
    def comparable(events, response):
        text = repr([{**event, "response": None} for event in events] + events[-1]["response"]["output"])
        return text.replace(response["id"].removeprefix("resp_"), "")

    async with agents_api(store) as api:
        write_reply(api, step=7)
        calm = await create(api, tools=TOOLS, background=True)
        undisturbed = await events_of(api, calm)
    assert kinds(undisturbed)[:4] == ["created", "queued", "in_progress", "output_item.added"]

    made = None
    # Within the reasoning, within a character, and within the call's arguments.
    for until, events in ((9, 6), (28, 20), (len(REPLY) - 17, len(undisturbed) - 12)):
        async with agents_api(store) as api:
            hanging = write_reply(api, until=until)
            made = made or await create(api, tools=TOOLS, background=True)
            await hanging.wait()
            await stored_events(api, made, events)
    async with agents_api(store) as api:
        write_reply(api, step=3)
        rest, whole = await events_of(api, made, after=9), await events_of(api, made)
        assert comparable(whole, made) == comparable(undisturbed, calm)
        assert rest == whole[10:] and await events_of(api, made, after=len(whole) - 1) == []
        assert (await api.get(f"/v1/responses/{made['id']}")).json() == whole[-1]["response"]


async def test_a_background_response_keeps_vllms_fields(store):
    structure = {"begin": "<a>", "schema": WEATHER, "end": "</a>"}
    outputs = {"structural_tag": json.dumps({"structures": [structure], "triggers": ["<a>"]})}
    async with agents_api(store) as api:
        requests = script(api, "<think>Hm.</think>Yes.")
        for fields in ({"structured_outputs": outputs, "logit_bias": {"7": 2}}, {"include_reasoning": False}):
            events = await events_of(api, await create(api, background=True, **fields))
            assert events[-1]["type"] == "response.completed"
    assert [item["content"][0]["text"] for item in events[-1]["response"]["output"]] == ["Yes."]
    assert requests[0].grammar and requests[0].sampling.logit_bias == {7: 2}


async def test_cancelling_ends_the_stream_and_keeps_the_text_so_far(store):
    async with agents_api(store) as api:
        write_reply(api, until=9)
        made = await create(api, background=True)
        await stored_events(api, made, 7)
        assert "still running" in (await create(api, previous_response_id=made["id"]))["error"]["message"]
        following = asyncio.create_task(events_of(api, made))
        cancelled = (await api.post(f"/v1/responses/{made['id']}/cancel")).json()

        assert (cancelled["status"], cancelled["output"][0]["content"][0]["text"]) == ("cancelled", "Hm")
        events = await following
        assert (events[-1]["response"], events[-1]["sequence_number"]) == (cancelled, len(events) - 1)
        await eventually(lambda: asyncio.sleep(0, api.service.backend.status().models[0].running == 0))


async def test_a_background_response_that_fails_says_why(store):
    async with agents_api(store) as api:
        script(api, "So", then=GenerationFailed("It broke."))
        body = {"model": "sim", "input": "Hi", "background": True, "stream": True}
        last = named_events(await api.post("/v1/responses", json=body))[-1]
        assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "It broke.")
