"""The bodies that widely used clients send, and vLLM's extra fields."""

import json
import re

import pytest

from tests.support.api import CHAT, CHAT_STREAM, COMPLETIONS, HI, OPENAI, SAMPLING, events, open_api, script

pytestmark = pytest.mark.asyncio(loop_scope="module")

# Like many real templates, it knows three roles, and a system message only at the start.
PICKY_TEMPLATE = (
    "{% for m in messages %}{% if m.role in ('user', 'assistant') or m.role == 'system' and loop.first %}"
    "{{ m.role }}: {{ m.reasoning_content }}|{{ m.content }}\n{% endif %}{% endfor %}"
)


async def rendered(api, *messages):
    reply = await api.post("/tokenize", json={"messages": messages})
    assert reply.status_code == 200, reply.text
    return (await api.post("/detokenize", json={"tokens": reply.json()["tokens"]})).json()["prompt"]


async def test_no_message_is_dropped_without_a_word():
    thought = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]
    async with open_api({"chat_template": PICKY_TEMPLATE}) as api:
        text = await rendered(
            api,
            {"role": "User", "content": "one"},
            {"role": "assistant", "function_call": {"name": "two", "arguments": "{}"}},
            {"role": "function", "name": "two", "content": "three"},
            {"role": "system", "content": "four"},
            {"role": "assistant", "content": thought},
        )
        refusal = await CHAT.post(api, messages=[*HI, {"role": "critic", "content": "No."}])

    assert re.search(r"user: \|one.*two.*three.*four.*assistant: Hm\.\|So\.", text, re.DOTALL)
    assert "messages[1] has the role 'critic'" in CHAT.error(refusal)


async def test_a_role_that_the_template_shows_reaches_the_model(api):
    assert "critic:\nNo." in await rendered(api, *HI, {"role": "critic", "content": "No."})


@pytest.mark.parametrize("route", OPENAI, ids=str)
async def test_other_servers_fields_and_hints_are_ignored_by_name(api, route):
    fields = {"keep_alive": "5m", "top_a": 0, "verbosity": "low", "prediction": {}, "a\r\nb": 1}
    plain = await route.post(api)
    reply = await route.post(api, **fields, stream_options={"include_obfuscation": True})

    assert route.text(reply, "") == route.text(plain, "")
    assert reply.headers[
        "x-forebay-ignored"
    ] == "keep_alive, top_a, verbosity, prediction, a%0D%0Ab, include_obfuscation" + (
        "" if route.streams else ", stream_options"
    )
    assert "x-forebay-ignored" not in plain.headers


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"maxTokens": 1}, "Did you mean 'max_tokens'"),
        ({"web_search_options": {}}, "not supported"),
        (dict.fromkeys(map(str, range(65)), 1), "64 others"),
        ({"max_tokens": 100_000}, "4076 fit"),
        ({"prompt": "a" * 5000}, "This model's maximum context length is 4096 tokens"),
        ({"prompt": "a" * 500_000}, "This model's maximum context length is 4096 tokens"),
        ({"allowed_token_ids": []}, "at least one token"),
        ({"allowed_token_ids": [97], "bad_words": ["a"]}, "at least one token"),
        ({"allowed_token_ids": [10**6]}, "vocabulary"),
        ({"bad_words": [" "]}, "empty"),
        ({"bad_words": ["a"] * 65}, "limits.bad_words"),
        ({"bad_words": ["a" * 600]}, "1024 tokens"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"structured_outputs": {"json_object": True, "whitespace_pattern": "x"}}, "whitespace_pattern"),
        ({"structured_outputs": {"structural_tag": "{"}}, "structural_tag"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_refusal_says_what_to_change(api, fields, words):
    reply = await CHAT.post(api, **fields)

    assert reply.status_code == 400
    assert words in CHAT.error(reply)


@pytest.mark.parametrize(("max_tokens", "clamp"), [(-1, False), (100_000, True)])
async def test_a_reply_can_run_to_the_end_of_the_context(max_tokens, clamp):
    async with open_api({"context_tokens": 40}, {"limits": {"clamp_max_tokens": clamp}}) as api:
        for route in (CHAT, COMPLETIONS):
            assert (await route.post(api, tokens=max_tokens)).json()["usage"]["total_tokens"] == 40


@pytest.mark.parametrize("path", ["/v1//chat/completions", "/chat/completions", "/v1/v1/chat/completions"])
async def test_a_wrong_base_url_is_told_the_right_path(api, path):
    reply = await api.post(path, json={"messages": HI})

    assert reply.status_code == 404
    assert "Did you mean /v1/chat/completions?" in reply.text


async def test_the_older_functions_get_the_older_reply():
    async with open_api() as api:
        script(api, '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>')
        [choice] = (await CHAT.post(api, tokens=99, functions=[{"name": "f"}])).json()["choices"]

    assert choice["finish_reason"] == "function_call"
    assert choice["message"] == {
        "role": "assistant",
        "content": None,
        "refusal": None,
        "function_call": {"name": "f", "arguments": '{"a": 1}'},
    }


async def test_a_prefix_is_shared_only_under_one_salt(api):
    async def cached(**fields):
        reply = await COMPLETIONS.post(api, "s" * 100, n=1, **fields)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    counts = [await cached(cache_salt=salt) for salt in ("a", "a", "b", None)]
    assert counts == [0, 96, 0, 0]


async def test_token_ids_are_the_same_streamed_and_whole(api):
    whole = (await CHAT.post(api, return_token_ids=True)).json()
    chunks = events(await CHAT_STREAM.post(api, return_token_ids=True))
    tokenized = (await api.post("/tokenize", json={"messages": HI})).json()

    assert whole["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == tokenized["tokens"]
    assert whole["choices"][0]["token_ids"] == [
        id for chunk in chunks for id in chunk["choices"][0]["token_ids"]
    ]
    assert (tokenized["count"], tokenized["max_model_len"]) == (whole["usage"]["prompt_tokens"], 4096)


@pytest.mark.parametrize(
    ("prompt", "fields", "kept"),
    [
        ("abcdef", {"truncate_prompt_tokens": 2}, b"ef"),
        ([*b"abcdef"], {"truncate_prompt_tokens": 2, "truncation_side": "right"}, b"ab"),
        ("abcdef", {"truncate_prompt_tokens": 2, "truncation_side": "right"}, b"ab"),
        ("a" * 9000 + "b", {"truncate_prompt_tokens": -1}, b"a" * 4091 + b"b"),
    ],
    ids=range(4),
)
async def test_a_prompt_is_cut_on_request(api, prompt, fields, kept):
    reply = await COMPLETIONS.post(api, prompt, return_token_ids=True, **fields)
    assert bytes(reply.json()["choices"][0]["prompt_token_ids"]) == kept


@pytest.mark.parametrize("route", SAMPLING, ids=str)
async def test_bad_words_and_allowed_tokens_steer_the_reply(api, route):
    first_word = route.text(await route.post(api), "Hi").split()[0]

    assert first_word not in route.text(await route.post(api, bad_words=[first_word]), "Hi").split()
    assert route.text(await route.post(api, allowed_token_ids=[*b"ab"], bad_words=["aa"]), "Hi") == "abab"


async def test_prompt_logprobs_come_in_vllms_form(api):
    [choice] = (await COMPLETIONS.post(api, "ab", prompt_logprobs=1)).json()["choices"]

    assert choice["prompt_logprobs"] == [None, {"98": {"logprob": -0.7, "rank": 1, "decoded_token": "b"}}]
    assert choice["logprobs"] is None


PAIR = {"type": "object", "properties": {"a": {"const": 1}, "b": {"const": 2}}, "required": ["a", "b"]}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"grammar": 'root ::= "a" tail\ntail ::= "b"'}, "ab"),
        ({"grammar": 'start: "a" TAIL\nTAIL: /b/'}, "ab"),
        ({"json": PAIR, "disable_any_whitespace": True}, '{"a":1,"b":2}'),
        ({"json": PAIR, "whitespace_pattern": r"[\n]{2}"}, '{"a":\n\n1,\n\n"b":\n\n2}'),
    ],
    ids=str,
)
async def test_each_form_of_structured_outputs_is_enforced(api, options, text):
    [choice] = (await COMPLETIONS.post(api, tokens=99, structured_outputs=options)).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")


@pytest.mark.parametrize(("text", "finish"), [('So <f=x>{"a":1,"b":2}</f>.', "stop"), ("So <f=y>", "length")])
async def test_a_structural_tag_holds_what_follows_its_trigger(text, finish):
    tag = {"structures": [{"begin": "<f=x>", "schema": PAIR, "end": "</f>"}], "triggers": ["<f="]}
    forms = {
        "response_format": {"type": "structural_tag", **tag},
        "structured_outputs": {"structural_tag": json.dumps(tag)},
    }
    async with open_api() as api:
        script(api, text)
        for name, value in forms.items():
            reply = await CHAT.post(api, tokens=99, **{name: value})
            assert reply.json()["choices"][0]["finish_reason"] == finish


async def test_tokenize_counts_past_the_context_up_to_its_limit():
    async with open_api({"context_tokens": 8}, {"limits": {"tokenize_tokens": 20}}) as api:
        counted = await api.post("/tokenize", json={"prompt": "a" * 20, "return_token_strs": True})
        refusals = [
            await api.post("/tokenize", json={"prompt": "a" * 21}),
            await api.post("/tokenize", json={}),
            await api.post("/detokenize", json={"tokens": [97] * 21}),
            await api.post("/detokenize", json={"tokens": [-1]}),
        ]

    assert counted.json() == {"count": 20, "max_model_len": 8, "tokens": [97] * 20, "token_strs": ["a"] * 20}
    assert [reply.status_code for reply in refusals] == [400] * 4
