"""A key is charged what its reply's `usage` says, however many generations the reply took."""

import asyncio

import pytest

from serve_app.core.events import Event
from serve_app.policy.fair_queue import Lane
from tests.support.api import CHAT, COMPLETIONS, open_api, script
from tests.support.local import until

PROMPT = "x" * 200
PACED = {"simulated": {"step_ms": 1}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
# The texts that the model writes in turn, if they matter, and the request.
KINDS = {
    "choices": ((), COMPLETIONS, {"n": 4}),
    "best of": ((), COMPLETIONS, {"best_of": 4}),
    "beams": ((), COMPLETIONS, {"n": 3, "use_beam_search": True}),
    "a stop string": (("one. two three",), COMPLETIONS, {"stop": "."}),
    "a reasoning cap": (("<think>abcdef", "Yes"), CHAT, {"thinking_token_budget": 2}),
    "a draft": (("Well", "{}"), CHAT, {"tools": TOOLS, "response_format": {"type": "json_object"}}),
}


def limited(tokens_per_minute, **limits):
    return {"shares": {"anonymous": {"tokens_per_minute": tokens_per_minute}}, "limits": limits}


def stop_the_clock(api):
    """Or a key's allowance would grow back while it is read."""
    api.service.backend._admission._clock = lambda: 0.0


async def charged(api):
    await asyncio.sleep(0.002)
    budget = api.service.backend.quota("anonymous").tokens
    return budget.limit - budget.remaining


@pytest.mark.parametrize("kind", KINDS)
async def test_the_token_limit_is_charged_the_usage(kind):
    texts, route, fields = KINDS[kind]
    async with open_api(live=limited(100_000)) as api:
        stop_the_clock(api)
        if texts:
            script(api, *texts)
        usage = (await route.post(api, PROMPT, 30, **fields)).json()["usage"]

        assert await charged(api) == usage["total_tokens"]


@pytest.mark.parametrize("kind", ["choices", "best of", "beams"])
async def test_the_fair_queue_is_charged_the_prompt_once(kind, monkeypatch):
    _, route, fields = KINDS[kind]
    charges = []
    monkeypatch.setattr(Lane, "charge", lambda lane, tokens: charges.append(tokens))
    async with open_api() as api:
        usage = (await route.post(api, PROMPT, 4, **fields)).json()["usage"]

    assert usage["prompt_tokens"] < sum(charges) <= usage["total_tokens"]


async def test_the_queue_counts_the_prompt_of_several_choices_once():
    async with open_api({"slots": 1}, {"limits": {"queue_tokens": 300}}) as api:
        assert (await COMPLETIONS.post(api, PROMPT, n=4)).status_code == 200


@pytest.mark.parametrize(
    ("fields", "reserved"), [({"n": 4}, 200 + 4 * 50), ({"n": 3, "use_beam_search": True}, 200 + 3 * 50)]
)
async def test_a_request_reserves_its_prompt_once_and_every_choice(fields, reserved):
    async def never(request):
        yield await asyncio.Future()

    async with open_api(live=limited(100_000)) as api:
        stop_the_clock(api)
        [engine] = api.service.backend.engines.values()
        engine.generate = never
        reply = asyncio.create_task(COMPLETIONS.post(api, PROMPT, 50, **fields))
        await until(lambda: api.service.backend.status().models[0].running)
        assert await charged(api) == reserved

        reply.cancel()
        await asyncio.wait([reply])
        assert await charged(api) == 200  # a replica has computed it


async def test_the_limit_on_open_requests_counts_requests_and_not_choices():
    async with open_api(PACED, {"shares": {"anonymous": {"max_concurrent_requests": 1}}}) as api:
        choices = asyncio.create_task(COMPLETIONS.post(api, tokens=30, n=3, ignore_eos=True))
        await until(lambda: api.service.backend.status().models[0].running == 3)
        refused = await COMPLETIONS.post(api)
        replies = [refused, await choices, await COMPLETIONS.post(api)]

    assert [reply.status_code for reply in replies] == [429, 200, 200]


async def test_a_beam_search_that_could_pass_the_limit_is_refused():
    async with open_api(live=limited(1000)) as api:
        stop_the_clock(api)
        await COMPLETIONS.post(api, PROMPT * 3)
        response = await COMPLETIONS.post(api, tokens=300, n=4, use_beam_search=True)

    assert (response.status_code, "tokens_per_minute" in response.text) == (429, True)


async def test_a_full_queue_does_not_refuse_the_rest_of_a_reply():
    go_on = asyncio.Event()

    async def generate(request):
        if not request.delivered_ids:
            await go_on.wait()
            yield Event(list(b"<think>abc"))
            await asyncio.sleep(0.05)
        yield Event(list(b"Yes"), "length")

    async with open_api({"slots": 1}, {"limits": {"queue_requests": 1}}) as api:
        [engine] = api.service.backend.engines.values()
        engine.generate, status = generate, api.service.backend.status
        capped = asyncio.create_task(CHAT.post(api, tokens=30, thinking_token_budget=2))
        await until(lambda: status().models[0].running)
        other = asyncio.create_task(COMPLETIONS.post(api))
        await until(lambda: status().models[0].queued)
        go_on.set()

        assert [(await reply).status_code for reply in (capped, other)] == [200, 200]
