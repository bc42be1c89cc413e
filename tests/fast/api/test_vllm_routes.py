"""The routes and server switches that clients of `vllm serve` expect beside OpenAI's."""

import asyncio
from importlib.metadata import version

import pytest

from serve_app.core.simulated import EOS_TEXT
from tests.support.api import CHAT, CHAT_STREAM, COMPLETIONS, COMPLETIONS_STREAM, HI, events, open_api
from tests.support.local import until
from tests.support.pictures import SEES, data_url, plain

BATCH = "/v1/chat/completions/batch"
WORDS = ("Hi", "Ho there", "Hum")
TALKS = [[{"role": "user", "content": word}] for word in WORDS]


async def test_a_batch_answers_each_conversation_as_chat_does(api):
    alone = [(await CHAT.post(api, word, return_token_ids=True)).json() for word in WORDS]

    reply = (
        await api.post(BATCH, json={"messages": TALKS, "max_tokens": 4, "return_token_ids": True})
    ).json()

    assert reply["choices"] == [
        one["choices"][0] | {"index": index, "prompt_token_ids": one["prompt_token_ids"]}
        for index, one in enumerate(alone)
    ]
    assert reply["usage"]["total_tokens"] == sum(one["usage"]["total_tokens"] for one in alone)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": HI}, "'messages[0]' should be a valid list"),
        ({"messages": []}, "empty list"),
        ({"messages": [HI, [{"content": "Hi"}]]}, "Conversation 1: "),
        ({"messages": [HI] * 2049}, "limits.prompts"),
        ({"stream": True}, "'stream'"),
        ({"n": 2}, "'n'"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_batch_that_cannot_be_answered_is_refused_whole(api, fields, cause):
    response = await api.post(BATCH, json={"messages": TALKS, "max_tokens": 1} | fields)

    assert response.status_code == 400 and cause in CHAT.error(response)


async def test_a_batch_is_one_request_to_every_limit():
    files = [plain(color) for color in ("red", "blue")]
    seen = [
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(file)}}]}]
        for file in files
    ]
    live = {
        "shares": {"anonymous": {"max_concurrent_requests": 1}},
        "limits": {"image_bytes": sum(map(len, files))},
    }
    async with open_api({"simulated": SEES["simulated"]}, live) as api:
        fits, large = [await api.post(BATCH, json={"messages": seen * n, "max_tokens": 2}) for n in (1, 2)]

    assert len(fits.json()["choices"]) == 2
    assert "limits.image_bytes" in CHAT.error(large)


async def test_the_server_can_set_usage_and_token_names_for_every_client():
    async with open_api(
        live={"http": {"force_include_usage": True, "return_tokens_as_token_ids": True}}
    ) as api:
        streams = [events(await route.post(api)) for route in (CHAT_STREAM, COMPLETIONS_STREAM)]
        silent, own = [
            await COMPLETIONS.post(api, tokens=1, logprobs=0, allowed_token_ids=[65], **fields)
            for fields in ({}, {"return_tokens_as_token_ids": False})
        ]

    for chunks in streams:
        assert all(chunk["usage"] for chunk in chunks)
        assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 4)
    names = [response.json()["choices"][0]["logprobs"]["tokens"] for response in (silent, own)]
    assert names == [["token_id:65"], ["A"]]


async def test_the_tokenizer_is_described_only_where_that_is_turned_on(api):
    assert "http.tokenizer_info" in CHAT.error(await api.get("/tokenizer_info"))
    model = {"chat_template": "{{ messages[0].content }}", "context_tokens": 99}
    async with open_api(model, {"http": {"tokenizer_info": True}}) as telling:
        info = (await telling.get("/tokenizer_info")).json()
        unknown = await telling.get("/tokenizer_info?model=other")

    assert (info["chat_template"], info["model_max_length"]) == tuple(model.values())
    assert (info["eos_token"], unknown.status_code) == (EOS_TEXT, 404)


async def test_load_counts_open_generations_and_version_is_the_packages():
    async with open_api({"simulated": {"step_ms": 20}, "slots": 1}) as api:
        idle = (await api.get("/load")).json()
        asking = asyncio.create_task(COMPLETIONS.post(api, tokens=2000, n=3, ignore_eos=True))
        await until(lambda: api.service.backend.status().models[0].running)
        busy = (await api.get("/load")).json()
        asking.cancel()

        assert (idle, busy) == ({"server_load": 0}, {"server_load": 3})
        assert (await api.get("/version")).json() == {"version": version("forebay")}
