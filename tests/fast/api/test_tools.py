"""Tools and reasoning through the chat route."""

import json
from dataclasses import replace

import jsonschema
import pytest

from serve_app.config.model import ModelSettings
from serve_app.core.prompt import Chat
from serve_app.gateway.frontend.task import Task, Thinking, ToolChoice
from tests.support.api import HI, open_api
from tests.support.families import open_model, parsed_calls, tags_in, tool, write_model

WEATHER = tool("weather", {"city": {"enum": ["Oslo", "Lima"]}}, ["city"])
STRICT = tool("weather", {"city": {"enum": ["Oslo", "Lima"]}}, ["city"], strict=True)
CELSIUS = {"type": "object", "properties": {"celsius": {"type": "integer"}}, "required": ["celsius"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": CELSIUS}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
HARMONY = (
    "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant<|channel|>commentary "
    'to=functions.weather <|constrain|>json<|message|>{"city": "<|return|>"}'
)
SIM = {"model": "sim", "engine": "simulated", "chat_template": "{{ messages[-1].content }}{{ prompt_end }}"}
THINKER = {**SIM, "reasoning_format": "qwen3"}


async def test_a_call_drafted_in_unsplit_reasoning_is_no_call():
    async with open_model(SIM) as model:
        drafted = await model.say(text := f"<think>{CALL}</think>No need.", tools=[WEATHER])
        opened = await model.say(f"{CALL}</think>{CALL}", tools=[WEATHER], prompt_end="<think>\n")

    assert (drafted["content"], drafted["calls"], drafted["finish"]) == (text, [], "stop")
    assert (opened["content"], len(opened["calls"])) == (f"{CALL}</think>", 1)


async def test_the_parser_sees_special_tokens_and_the_client_and_its_stop_strings_do_not(tmp_path):
    settings = write_model(tmp_path, tags_in(HARMONY)) | {"tool_format": "openai"}
    async with open_model(settings) as model:
        called = await model.say(HARMONY, tools=[WEATHER], stop=["end", "|"], stream=True, step=5)
        plain = await model.say("<|channel|>final<|message|>Rain<|constrain|>.")

    assert (called["reasoning"], called["content"], called["reasoning_tokens"]) == ("Look it up.", "", 11)
    assert parsed_calls(called) == [("weather", {"city": "<|return|>"})]
    assert plain["content"] == "Rain."


async def test_arguments_stream_but_a_call_that_the_limit_cuts_soon_is_dropped():
    async with open_model(SIM) as model:
        whole = await model.say(CALL, tools=[WEATHER], stream=True)
        short = await model.say(f"Wait.{CALL[:-20]}", tools=[WEATHER], stream=True, cut=True)
        long = await model.say(CALL[:-20] + "o" * 64, tools=[WEATHER], stream=True, cut=True)

    assert whole["argument_pieces"] > 5
    assert (short["content"], short["calls"], short["finish"]) == ("Wait.", [], "length")
    assert (len(long["calls"]), long["finish"]) == (1, "length")


@pytest.mark.parametrize(("settings", "tools"), [(SIM, [STRICT]), ({**SIM, "strict_tools": True}, [WEATHER])])
async def test_a_strict_call_that_breaks_its_schema_never_ends_as_a_call(settings, tools):
    async with open_model(settings) as model:
        texts = (CALL, CALL.replace("Oslo", "Rome"), "No need.")
        finishes = [(await model.say(text, tools=tools))["finish"] for text in texts]

    assert finishes == ["tool_calls", "length", "stop"]
    assert all(request.grammar for request in model.backend.requests)


async def test_beside_a_response_format_a_reply_is_a_call_or_such_an_answer():
    async with open_model(SIM) as model:
        texts = (CALL, '{"celsius": 7}', '{"celsius": "7"}')
        replies = [await model.say(text, tools=[WEATHER], response_format=FORMAT) for text in texts]

    assert [reply["finish"] for reply in replies] == ["tool_calls", "stop", "length"]
    assert replies[1]["content"] == '{"celsius": 7}'


async def test_a_constraint_follows_reasoning_only_where_that_was_asked_for():
    text, body = 'Hm.</think>\n\n{"celsius": 7}', {"prompt_end": "<think>\n", "response_format": FORMAT}
    async with open_model({**SIM, "split_reasoning": True}) as model:
        unasked = await model.say('{"celsius": 7}', **body)
        asked = await model.say(text, reasoning_effort="high", **body)
        hidden = await model.say(text, include_reasoning=False, **body)

    assert [
        (reply["reasoning"], reply["content"], reply["finish"]) for reply in (unasked, asked, hidden)
    ] == [(thought, '{"celsius": 7}', "stop") for thought in ("", "Hm.", "")]


@pytest.mark.parametrize("stream", [False, True])
async def test_at_its_cap_the_reasoning_is_closed_and_the_answer_follows(stream):
    async with open_model(THINKER) as model:
        model.follow("<think>1é34567890</think>Never.", "Yes.")
        reply = await model.ask(thinking_token_budget=2, stream=stream, logprobs=False)

    assert (reply["reasoning"], reply["content"], reply["reasoning_tokens"]) == ("1é", "Yes.", 2)
    assert model.backend.requests[1].delivered_ids == model.encode("<think>1é") + model.encode("</think>")


async def test_a_cap_a_grammar_and_an_engine_work_together():
    model = {"chat_template": "{{ 1 }}<think>\n", "reasoning_format": "qwen3"}
    async with open_api(model, {"shares": {"anonymous": {"requests_per_minute": 2}}}) as api:
        for cap in (0, 3):
            body = {
                "messages": HI,
                "tools": [WEATHER],
                "tool_choice": "required",
                "thinking_token_budget": cap,
            }
            reply = (await api.post("/v1/chat/completions", json=body)).json()

            assert reply["choices"][0]["finish_reason"] == "tool_calls"
            assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == cap


async def test_a_reply_that_resumes_at_any_token_has_the_same_parts():
    async with open_model(THINKER) as model:
        await model.say(f"<think>Hm é</think>Wait.{CALL}")
        ids, seen = model.backend.ids, []
        for delivered in range(len(ids)):
            task = Task(prompts=[Chat(HI, [WEATHER])], delivered_ids=[ids[:delivered]])
            (reply,) = await (await model.service.prepare(task)).collect()
            seen.append((reply.parts, reply.reasoning_tokens))

    assert len(seen[0][0]) == 3 and all(each == seen[0] for each in seen)


async def test_the_thinking_switches_reach_the_template():
    template = "{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}."
    cases = {
        "  .": {},
        "True True low.": {"reasoning_effort": "low"},
        "False False none.": {"reasoning_effort": "none"},
        "False False .": {"reasoning": {"enabled": False}},
        "False True low.": {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
    }
    async with open_model({**SIM, "chat_template": template}) as model:
        for body in cases.values():
            await model.say("Hi", **body)

    assert [model.tokenizer.decode(request.prompt_ids) for request in model.backend.requests] == list(cases)


async def test_schemas_as_clients_write_them_give_a_valid_call():
    email = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}
    schemas = [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}},
        {"anyOf": [{"not": {}}, {"type": "string"}]},
        email,
    ]
    async with open_api() as api:

        async def post(schema, **function):
            body = {
                "messages": HI,
                "tools": [tool("f", {"a": schema}, ["a"], **function)],
                "tool_choice": "required",
            }
            return (await api.post("/v1/chat/completions", json=body | {"parallel_tool_calls": False})).json()

        for schema in schemas:
            (call,) = (await post(schema))["choices"][0]["message"]["tool_calls"]
            jsonschema.validate(json.loads(call["function"]["arguments"])["a"], schema)
        refusal = (await post({"type": "array", "uniqueItems": True}, strict=True))["error"]["message"]

    assert "'f'" in refusal and "#/properties/a/uniqueItems" in refusal


async def test_mistakes_are_refused_by_name():
    allowed = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "x"}}]},
    }
    cases = {
        "lists none": {"tool_choice": "required"},
        "names 'x'": {"tools": [WEATHER], "tool_choice": allowed},
        "cannot call a tool named 'a b'": {"tools": [tool("a b")]},
        "0 or more": {"thinking_token_budget": -2},
        "'min_tokens' cannot go with": {"tools": [STRICT], "min_tokens": 1},
        "type 'object'": {"tools": [tool("f", parameters={"type": "string"})], "tool_choice": "required"},
        "not a valid JSON Schema": {"tools": [tool("f", {"a": {"enum": 1}})], "tool_choice": "required"},
    }
    async with open_model({**SIM, "tool_format": "glm47"}) as model:
        for cause, body in cases.items():
            response = await model.post(**body)
            assert response.status_code == 400 and cause in response.json()["error"]["message"], response.text


async def test_a_format_is_declared_in_the_config():
    calls = {"call": "<go {name}>{arguments}</go>", "arguments": "tags", "argument": "<{key}>{value}</>"}
    declared = {
        "tool_format": calls | {"call_ids": "nine_characters"},
        "reasoning_format": {"open": "((", "close": "))"},
    }
    async with open_model(SIM | declared) as model:
        reply = await model.say("((Hm))<go weather><city>Oslo</></go>", tools=[STRICT])

    assert (reply["reasoning"], parsed_calls(reply)) == ("Hm", [("weather", {"city": "Oslo"})])
    assert (reply["finish"], len(reply["ids"][0])) == ("tool_calls", 9)
    with pytest.raises(ValueError, match="'call' needs"):
        ModelSettings(model="m", tool_format={"call": "<go>"})
    with pytest.raises(ValueError, match="Did you mean 'qwen3_xml'"):
        ModelSettings(model="m", tool_format="qwen_xml")


async def test_an_engine_continues_a_forced_call_from_inside_its_reasoning_or_arguments():
    async with open_api({"chat_template": "{{ 1 }}<think>\n", "reasoning_format": "qwen3"}) as api:
        forced = {"tool_choice": ToolChoice(required=True), "thinking": Thinking(max_tokens=6)}
        task = Task(prompts=[Chat(HI, [WEATHER])], parallel_calls=False, **forced)
        (whole,) = await (await api.service.prepare(task)).collect()
        for delivered in (3, 20, len(whole.token_ids) - 18):
            resumed = replace(task, delivered_ids=[whole.token_ids[:delivered]])
            assert await (await api.service.prepare(resumed)).collect() == [whole]


@pytest.mark.parametrize(("draft", "reply"), [("It is 7 degrees.", '{"celsius": 7}'), (f"Wait.{CALL}", CALL)])
async def test_a_free_draft_chooses_between_a_call_and_the_response_format(draft, reply):
    async with open_model(SIM) as model:
        model.follow(draft, reply)
        message = await model.ask(tools=[WEATHER], response_format=FORMAT)
    free, held = (request.grammar for request in model.backend.requests)

    assert (free, "celsius" in held, "weather" in held) == (None, reply != CALL, reply == CALL)
    assert (message["content"], message["tokens"]) == (reply.removeprefix(CALL), len(model.encode(reply)) + 1)
