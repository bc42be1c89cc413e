import json
from unittest.mock import ANY

import pytest

from serve_app.gateway.api.openai import chat
from tests.support.api import (
    CHAT,
    CHAT_STREAM,
    COMPLETIONS,
    COMPLETIONS_STREAM,
    OPENAI,
    events,
    open_api,
    script,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")


def tool(name):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
    return {
        "type": "function",
        "function": {"name": name, "parameters": city | {"additionalProperties": False}},
    }


TOOLS = [tool("weather"), tool("time")]
TWO_CALLS = "".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "Oslo"}}}}\n</tool_call>'
    for name in ("weather", "time")
)


def chunks_of(route, response):
    return events(response) if route.streams else [response.json()]


async def message(route, api, **fields):
    """The reply's content, reasoning, calls and finish reason, put together as a client would."""
    content, reasoning, calls = "", "", []
    for chunk in chunks_of(route, await route.post(api, tokens=400, **fields)):
        [choice] = chunk["choices"]
        part = choice["delta" if route.streams else "message"]
        content += part.get("content") or ""
        reasoning += part.get("reasoning_content", "")
        for call in part.get("tool_calls", []):
            if "id" in call:
                calls.append([call["function"]["name"], ""])
            calls[call.get("index", -1)][1] += call["function"]["arguments"]
    return content, reasoning, [(name, json.loads(text)) for name, text in calls], choice["finish_reason"]


@pytest.mark.parametrize("route", OPENAI, ids=str)
async def test_each_choice_finishes_once_and_usage_counts_the_prompt_once(api, route):
    usage = {"stream_options": {"include_usage": True}}
    one = chunks_of(route, await route.post(api, tokens=8, **usage))[-1]["usage"]
    chunks = chunks_of(route, await route.post(api, tokens=8, n=4, ignore_eos=True, **usage))

    finishes = [(c["index"], c["finish_reason"]) for chunk in chunks for c in chunk["choices"]]
    assert sorted(each for each in finishes if each[1]) == [(index, "length") for index in range(4)]
    prompt = one["prompt_tokens"]
    assert chunks[-1]["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": 32,
        "total_tokens": prompt + 32,
        "prompt_tokens_details": {"cached_tokens": ANY},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    assert all(chunk["usage"] is None for chunk in chunks[:-1])
    assert len({(chunk["id"], chunk["model"]) for chunk in chunks}) == 1


async def test_usage_can_ride_on_every_chunk(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(await COMPLETIONS_STREAM.post(api, stream_options=options))
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] >= 1 and counts[-2:] == [4, 4]


async def test_each_streamed_choice_names_its_role_once(api):
    choices = [chunk["choices"][0] for chunk in events(await CHAT_STREAM.post(api, n=2))]
    for index in (0, 1):
        first, *later = [choice["delta"] for choice in choices if choice["index"] == index]
        assert first["role"] == "assistant" and not any("role" in delta for delta in later)


async def test_a_list_of_prompts_gives_n_choices_each_with_its_own_echo(api):
    alone = {prompt: COMPLETIONS.text(await COMPLETIONS.post(api, prompt), "") for prompt in ("ab", "cde")}
    for prompts in (["ab", "cde"], [list(b"ab"), list(b"cde")]):
        reply = (await COMPLETIONS.post(api, prompts, n=2, echo=True)).json()
        expected = [prompt + alone[prompt] for prompt in ("ab", "ab", "cde", "cde")]
        assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(expected))
        assert reply["usage"]["prompt_tokens"] == 5


@pytest.mark.parametrize("route", [COMPLETIONS, COMPLETIONS_STREAM], ids=str)
@pytest.mark.parametrize("tokens", [0, 3])
async def test_echoed_logprobs_line_up_with_the_text(api, route, tokens):
    response = await route.post(api, "abc", tokens, echo=True, logprobs=2)
    tables = [chunk["choices"][0]["logprobs"] for chunk in chunks_of(route, response)]
    table = {key: [value for each in tables for value in each[key]] for key in tables[0]}
    text = route.text(response, "")

    assert "".join(table["tokens"]) == text and len(table["tokens"]) == 3 + tokens
    assert all(
        text[at:].startswith(token) for at, token in zip(table["text_offset"], table["tokens"], strict=True)
    )
    assert table["token_logprobs"] == [None, *[-0.7] * (2 + tokens)]
    assert table["top_logprobs"][:2] == [None, {"b": -0.7, "c": -1.4}]


@pytest.mark.parametrize("route", [CHAT, CHAT_STREAM], ids=str)
async def test_chat_logprobs_spell_the_content(api, route):
    response = await route.post(api, logprobs=True, top_logprobs=3)
    tokens = [t for chunk in chunks_of(route, response) for t in chunk["choices"][0]["logprobs"]["content"]]
    assert b"".join(bytes(token["bytes"]) for token in tokens).decode() == route.text(response, "")
    assert {len(token["top_logprobs"]) for token in tokens} == {3}


async def test_a_long_prompt_is_scored_in_full(api):
    [choice] = (await COMPLETIONS.post(api, "x" * 1200, 0, echo=True, logprobs=0)).json()["choices"]
    assert choice["logprobs"]["text_offset"] == list(range(1200))


async def test_offsets_count_characters_that_span_tokens_once(api):
    [choice] = (await COMPLETIONS.post(api, "鱻ab", 0, echo=True, logprobs=0)).json()["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 2]


async def test_best_of_returns_n_and_bills_all(api):
    reply = (await COMPLETIONS.post(api, ["a", "b"], n=2, best_of=3)).json()
    assert [(choice["index"], choice["logprobs"]) for choice in reply["choices"]] == [
        (i, None) for i in range(4)
    ]
    assert reply["usage"]["completion_tokens"] == 2 * 3 * 4


async def test_response_formats_and_choices_are_enforced(api):
    named = {"name": "place", "strict": True, "schema": TOOLS[0]["function"]["parameters"]}
    content, *_ = await message(CHAT, api, response_format={"type": "json_schema", "json_schema": named})
    assert json.loads(content)["city"] in ("Oslo", "Lima")
    content, *_ = await message(CHAT, api, response_format={"type": "json_object"})
    assert isinstance(json.loads(content), dict)
    assert (await message(CHAT, api, structured_outputs={"choice": ["yes", "no"]}))[0] in ("yes", "no")


@pytest.mark.parametrize("route", [CHAT, CHAT_STREAM], ids=str)
async def test_a_forced_tool_choice_is_enforced(api, route):
    named = {"type": "function", "function": {"name": "time"}}
    content, _, [(name, arguments)], finish = await message(route, api, tools=TOOLS, tool_choice=named)
    assert (content, name, finish) == ("", "time", "tool_calls") and arguments["city"] in ("Oslo", "Lima")
    _, _, calls, finish = await message(route, api, tools=TOOLS, tool_choice="required")
    assert finish == "tool_calls" and calls and {name for name, _ in calls} <= {"weather", "time"}


@pytest.mark.parametrize("route", [CHAT, CHAT_STREAM], ids=str)
async def test_reasoning_content_and_calls_come_apart(route):
    async with open_api({"split_reasoning": True, "tool_format": "hermes"}) as api:
        requests = script(api, f"<think>Look it up.</think>Wait.{TWO_CALLS}")
        both = [("weather", {"city": "Oslo"}), ("time", {"city": "Oslo"})]

        assert await message(route, api, tools=TOOLS) == ("Wait.", "Look it up.", both, "tool_calls")
        assert b"weather" in bytes(id for id in requests[-1].prompt_ids if id < 256)
        assert (await message(route, api, tools=TOOLS, parallel_tool_calls=False))[2] == both[:1]
        unparsed = await message(route, api, tools=TOOLS, tool_choice="none")
        assert unparsed == (f"Wait.{TWO_CALLS}", "Look it up.", [], "stop")


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"modalities": ["audio"]}, "modalities[0]"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"guided_json": {}}, "guided_json"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        (CHAT, {"structured_outputs": {"grammar": "root ::= 'a'"}}, "grammar"),
        (
            CHAT,
            {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
            "structured_outputs",
        ),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"n": 3, "best_of": 2}, "best_of"),
        (COMPLETIONS, {"best_of": 129}, "best_of"),
        (COMPLETIONS_STREAM, {"best_of": 2}, "best_of"),
    ],
)
async def test_an_option_that_cannot_be_honoured_is_refused(api, route, fields, param):
    response = await route.post(api, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]


async def test_models_are_listed_in_order(api):
    cards = (await api.get("/v1/models")).json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("sim", 4096), ("vectors", 4096)]
    assert (await api.get("/v1/models/vectors")).json() == cards[1]
    assert (await api.get("/v1/models/some/other")).json()["error"]["code"] == "model_not_found"


async def test_a_batch_line_is_told_of_what_it_sent_in_vain_and_of_nothing_else():
    line = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "documents": [{"text": "a"}]}
    async with open_api(live={"http": {"force_include_usage": True}}) as api:
        _, ignored = await chat.CHAT.run_body(api.service, line, "anonymous")
    assert ignored == ["documents"]
