"""Anthropic's Messages API, on the simulated engine."""

import pytest

from serve_app.config.keys import KEYS_VARIABLE
from serve_app.core.errors import GenerationFailed
from tests.support.agents import WEATHER, agents_api, call_text, kinds, named_events, prompt_of
from tests.support.api import HI, script

TOOLS = [{"name": "weather", "input_schema": WEATHER, "cache_control": {"type": "ephemeral"}}]
ALTERNATING = (
    "{% for m in messages %}{% if not loop.first and m.role == loop.previtem.role %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}{{ m.content }}{% endfor %}"
)
THOUGHT_TEXT_CALL = "<think>Hm.</think>Looking 🦩." + call_text("weather", city="Oslo")


@pytest.fixture
async def api():
    async with agents_api() as client:
        yield client


def post(api, path="/v1/messages", **fields):
    return api.post(path, json={"model": "claude-x-9", "max_tokens": 500, "messages": HI, **fields})


async def test_a_cache_salt_keeps_prefixes_apart(api):
    requests = script(api, "Yes.")
    for salt in "aab":
        await post(api, cache_salt=salt)
    first, same, other = (request.cache_salt for request in requests)
    assert first == same != other


async def test_a_stream_adds_up_to_the_whole_message(api):
    script(api, THOUGHT_TEXT_CALL)
    whole = (await post(api, tools=TOOLS)).json()
    events = named_events(await post(api, tools=TOOLS, stream=True))

    thought, text, call = whole["content"]
    assert (thought["thinking"], text["text"], call["input"]) == ("Hm.", "Looking 🦩.", {"city": "Oslo"})
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds(events) == ["message_start", *block * 3, "message_delta", "message_stop"]
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    assert "".join(delta.get("text", "") for delta in deltas) == text["text"]
    assert "".join(delta.get("partial_json", "") for delta in deltas).replace(" ", "") == '{"city":"Oslo"}'
    assert events[-2]["delta"]["stop_reason"] == whole["stop_reason"] == "tool_use"
    assert events[-2]["usage"] == whole["usage"]
    assert whole["usage"]["output_tokens"] == len(THOUGHT_TEXT_CALL.encode()) + 1


@pytest.mark.parametrize("template", [None, ALTERNATING])
async def test_results_reach_the_model_in_the_order_of_their_calls(template):
    calls = [{"type": "tool_use", "id": city, "name": "weather", "input": {"city": city}} for city in "AB"]
    results = [
        {"type": "tool_result", "tool_use_id": "B", "content": "no such city", "is_error": True},
        {"type": "tool_result", "tool_use_id": "A", "content": [{"type": "text", "text": "sunny"}]},
    ]
    messages = [
        *HI,
        {"role": "assistant", "content": calls},
        {"role": "user", "content": results},
        {"role": "system", "content": "Be brief."},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: v=1;", "Be kind.")]
    async with agents_api(chat_template=template) as api:
        requests = script(api, "Done.")
        await post(api, messages=messages, system=system, tools=TOOLS)

    prompt = prompt_of(requests[0])
    places = [prompt.index(text) for text in ("Be kind.", "Hi", "sunny", "Error: no such city", "Be brief.")]
    assert places == sorted(places) and "billing" not in prompt


async def test_a_deferred_tool_is_offered_once_it_is_referred_to(api):
    requests = script(api, "Done.")
    tools = [
        *TOOLS,
        {"name": "tides", "description": "Of the sea.", "input_schema": {}, "defer_loading": True},
    ]
    found = [{"type": "tool_reference", "tool_name": "tides"}]
    searched = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}]},
    ]
    await post(api, tools=tools)
    await post(api, tools=tools, messages=HI + searched)
    assert ["Of the sea." in prompt_of(request) for request in requests] == [False, True]


async def test_a_prefilled_answer_is_continued(api):
    requests = script(api, " blue.")
    reply = await post(api, messages=[*HI, {"role": "assistant", "content": "The sky is"}])
    assert prompt_of(requests[0]).endswith("The sky is")
    assert reply.json()["content"][0]["text"] == " blue."


async def test_omitted_thinking_comes_back_in_its_signature():
    template = "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }}{% endfor %}"
    async with agents_api(chat_template=template) as api:
        requests = script(api, "<think>Secret.</think>Yes.")
        content = (await post(api, thinking={"type": "adaptive", "display": "omitted"})).json()["content"]
        await post(api, messages=[*HI, {"role": "assistant", "content": content}, *HI])
    assert content[0]["thinking"] == "" and "Secret.|Yes." in prompt_of(requests[1])


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"max_tokens": 3}, "max_tokens"), ({"max_tokens": 128_000}, "model_context_window_exceeded")],
)
async def test_a_reply_that_is_cut_says_by_what(fields, reason):
    async with agents_api(context_tokens=128, simulated={"step_ms": 0, "reply_tokens": 999}) as api:
        assert (await post(api, **fields)).json()["stop_reason"] == reason


async def test_a_stop_sequence_is_named_and_never_sent(api):
    script(api, "1, 2, 3")
    reply = (await post(api, stop_sequences=["9", "1, 2"])).json()
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "1, 2")
    assert [block["text"] for block in reply["content"]] == [""]


async def test_a_forced_call_follows_its_schema(api):
    reply = (await post(api, tools=TOOLS, tool_choice={"type": "tool", "name": "weather"})).json()
    assert [(block["name"], type(block["input"]["city"])) for block in reply["content"]] == [("weather", str)]


async def test_counting_agrees_with_usage_and_goes_beyond_the_context(api):
    fields = {"tools": TOOLS, "system": "Be kind.", "thinking": {"type": "disabled"}}
    usage = (await post(api, **fields, max_tokens=1)).json()["usage"]
    counted = await post(api, "/v1/messages/count_tokens", **fields)
    assert counted.json() == {"input_tokens": usage["input_tokens"] + usage["cache_read_input_tokens"]}

    long = [{"role": "user", "content": "x" * 5000}]
    assert (await post(api, "/v1/messages/count_tokens", messages=long)).json()["input_tokens"] > 5000
    assert (await post(api, messages=long)).json()["error"]["message"].startswith("prompt is too long")


async def test_counting_sees_what_thinking_does_to_the_template():
    template = "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}"
    async with agents_api(chat_template=template) as api:
        asked = [{"thinking": {"type": kind}} for kind in ("disabled", "adaptive")]
        counts = [(await post(api, "/v1/messages/count_tokens", **fields)).json() for fields in asked]
    assert [count["input_tokens"] for count in counts] == [len("Hi"), len("Hi<think>")]


async def test_a_thinking_budget_ends_the_thinking():
    async with agents_api(chat_template="{{ messages[0].content }}<think>") as api:
        reply = (await post(api, max_tokens=40, thinking={"type": "enabled", "budget_tokens": 5})).json()
    assert [block["type"] for block in reply["content"]] == ["thinking", "text"]
    assert reply["usage"]["output_tokens_details"] == {"thinking_tokens": 5}


async def test_the_key_comes_in_x_api_key(monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "ann:key-of-ann")
    async with agents_api() as api:
        assert (await post(api)).json()["error"]["type"] == "authentication_error"
        api.headers["x-api-key"] = "key-of-ann"
        assert (await post(api, max_tokens=1)).status_code == 200


async def test_hints_are_accepted_and_named(api):
    reply = await post(api, max_tokens=1, metadata={"user_id": "u"}, context_management={"edits": []})
    assert reply.headers["x-forebay-ignored"] == "context_management"


async def test_mistakes_are_refused_by_name_in_anthropics_form(api):
    def said(*blocks):
        return {"messages": [{"role": "user", "content": list(blocks)}]}

    for fields, named in [
        (said({"type": "image", "source": {}}), "'messages[0].content[0].source' must have the type"),
        (said({"type": "tool_result", "tool_use_id": "nope"}), "'nope'"),
        (said({"type": "text"}), "messages[0].content[0].text"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "tides"}}, "tides"),
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"stop_sequence": ["a"]}, "stop_sequences"),
        ({"stop_sequences": list(map(str, range(99)))}, "'stop_sequences'"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ]:
        reply = await post(api, stream=True, **fields)
        assert (reply.status_code, reply.json()["type"]) == (400, "error"), fields
        assert reply.json()["error"]["type"] == "invalid_request_error"
        assert named in reply.json()["error"]["message"]
    assert (await post(api, model="other")).json()["error"]["type"] == "not_found_error"


async def test_a_stream_that_fails_ends_with_an_error_event(api):
    script(api, "So", then=GenerationFailed("It broke."))
    assert named_events(await post(api, stream=True))[-1]["error"] == {
        "type": "api_error",
        "message": "It broke.",
    }
