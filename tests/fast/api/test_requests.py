"""What every API format accepts and refuses."""

import asyncio
import codecs
import json

import pytest

from tests.support.api import (
    CHAT,
    COMPLETIONS,
    FASTCHAT,
    FASTCHAT_STREAM,
    OPENAI,
    OUTLINES,
    OUTLINES_STREAM,
    PREDICT,
    ROUTES,
    SAMPLING,
    SSE,
    counted,
    open_api,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")


def assert_mistake(route, response, *words):
    assert response.status_code == route.mistake_status, (route, response.text)
    assert all(word in route.error(response) for word in words), (route, response.text)


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"logit_bias": {"9999999": 1}}, "9999999"),
        ({"logit_bias": {"river": 1}}, "logit_bias"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"seed": 2**63}, "seed"),
        ({"n": 512}, "128"),
        ({"n": 0}, "n"),
        ({"n": True}, "'n' should be a number"),
        ({"top_p": 2}, "top_p"),
        ({"top_k": 1.5}, "top_k"),
        ({"stop": ["a"] * 65}, "64"),
        ({"stop": "a" * 1025}, "stop"),
        ({"stop": 7}, "'stop' should be a string or a list of strings"),
        ({"temprature": 1}, "Did you mean 'temperature'?"),
        ({"use_beam_search": True, "min_tokens": 1}, "beam"),
    ],
    ids=str,
)
async def test_a_bad_sampling_field_is_refused_by_name(api, fields, word):
    for route in SAMPLING:
        assert_mistake(route, await route.post(api, **fields), word)


@pytest.mark.parametrize("route", ROUTES, ids=str)
async def test_a_body_that_cannot_be_read_is_refused_with_its_cause(api, route):
    causes = {
        b"": "empty",
        b'{"prompt": "Hi",\n}': "Remove the trailing comma",
        b"{\n// mine\n}": "line 2, column 1. JSON has no comments",
        b"'{prompt:Hi}'": "double quotes",
        b"[1]": "JSON object",
        b'{"prompt": "caf\xe9"}': "UTF-8 at byte 15",
        b'{"temperature": NaN}': "'temperature' holds a number that is not finite",
        b'{"temperature": 1e999}': "'temperature' holds a number that is not finite",
        b'{"prompt": "a\\ud83d"}': "'prompt' holds text that is not valid Unicode",
        b'{"user": [{"\\udc00": 1}]}': "'user' holds text that is not valid Unicode",
        b'{"\\ud83d": 1}': "not valid Unicode",
        b'{"seed": %b}' % (b"9" * 5000): "too many digits",
        b'{"a": %b}' % (b"[" * 128 + b"]" * 128): "limit of 128",
        b"[" * 100_000: "limit of 128",
    }
    for body, cause in causes.items():
        assert_mistake(route, await api.post(route.path, content=body), cause)


async def test_the_depth_limit_counts_nesting_and_not_brackets_in_text(api):
    deepest = json.loads("[" * 127 + "]" * 127)
    assert SSE.text(await SSE.post(api, "[{" * 200, ignored=deepest), "")


@pytest.mark.parametrize("route", ROUTES, ids=str)
async def test_a_body_from_curl_or_windows_reads_as_the_clean_one(api, route):
    prompt = "Café"
    expected = route.text(await route.post(api, prompt), prompt)
    text = json.dumps(route.body(prompt), indent=1, ensure_ascii=False).replace("\n", "\r\n")
    saved = [
        (text.encode(), "application/x-www-form-urlencoded"),
        (text.encode(), "text/plain; charset=ISO-8859-1"),
        (text.encode("cp1252"), "application/json; charset=windows-1252"),
        (text.encode("utf-8-sig") + b"\x1a", ""),
        (text.encode("utf-16"), ""),
        (codecs.BOM_UTF16_BE + text.encode("utf-16-be"), ""),
        (text.encode("utf-16-le"), ""),
    ]
    for body, content_type in saved:
        response = await api.post(route.path, content=body, headers={"content-type": content_type})
        assert route.text(response, prompt) == expected != ""


@pytest.mark.parametrize("route", [each for each in ROUTES if each is not PREDICT], ids=str)
async def test_null_is_the_default_and_numbers_are_what_they_spell(api, route):
    expected = route.text(await route.post(api), "Hi")
    nulls = {"seed": None, "temperature": None, "stop": None, "logit_bias": {}, "model": None}
    for response in (
        await route.post(api, **nulls),
        await route.post(api, tokens=4.0, temperature="0.7"),
        await route.post(api, tokens="4", stop=""),
    ):
        assert route.text(response, "Hi") == expected
    assert_mistake(route, await route.post(api, temperature="NaN"), "temperature", "finite")
    assert_mistake(route, await route.post(api, tokens=-2), "tokens")


@pytest.mark.parametrize("route", ROUTES, ids=str)
async def test_a_prompt_over_the_context_is_refused_before_any_stream_starts(api, route):
    response = await route.post(api, "x" * 5000)
    if route in (FASTCHAT, FASTCHAT_STREAM):
        assert len(route.text(response, "x" * 5000).split()) == 4
    else:
        assert_mistake(route, response, "context")


@pytest.mark.parametrize("prompt", [[-1], [9999999], [""], "", [], [[]], [1, "a"], [True], 7], ids=str)
async def test_a_prompt_that_is_not_one_is_refused(api, prompt):
    assert_mistake(COMPLETIONS, await COMPLETIONS.post(api, prompt), "prompt")


async def test_chat_takes_what_openais_clients_send(api):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    modern = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    expected = CHAT.text(await CHAT.post(api, messages=plain), "")
    response = await CHAT.post(
        api, tokens=None, messages=modern, max_completion_tokens=4, store=True, user="u"
    )
    assert CHAT.text(response, "") == expected


async def test_an_image_is_refused_by_name(api):
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]
    assert_mistake(CHAT, await CHAT.post(api, image), "image")


async def test_requests_with_one_request_id_get_their_own_answers(api):
    prompts, same = ["one", "two"], {"x-request-id": "same"}
    alone = [COMPLETIONS.text(await COMPLETIONS.post(api, prompt), prompt) for prompt in prompts]
    together = await asyncio.gather(*(COMPLETIONS.post(api, prompt, headers=same) for prompt in prompts))
    assert [COMPLETIONS.text(reply, "") for reply in together] == alone
    assert alone[0] != alone[1] and together[0].json()["id"] != together[1].json()["id"]


@pytest.mark.parametrize("route", ROUTES, ids=str)
async def test_only_openai_refuses_a_model_that_is_not_served(api, route):
    response = await route.post(api, model="vicuna-13b")
    if route in OPENAI:
        assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    else:
        assert route.text(response, "Hi") == route.text(await route.post(api), "Hi")


async def test_a_model_is_found_in_any_letter_case():
    async with open_api(more_models=[{"model": "Org/Second", "simulated": {"step_ms": 0}}]) as api:
        for route in ROUTES:
            await route.post(api, model="org/second ")
        assert counted(api, model="Org/Second", outcome="ok") == len(ROUTES)


async def test_the_body_limit_holds_with_or_without_a_declared_length():
    sent = []

    async def endless():
        while True:
            sent.append(100)
            yield b" " * 100

    async with open_api(live={"limits": {"body_bytes": 1000}}) as api:
        for content in (b" " * 1001, endless()):
            response = await api.post(COMPLETIONS.path, content=content)
            assert response.status_code == 413
            assert "limits.body_bytes" in COMPLETIONS.error(response)
    assert sum(sent) == 1100


async def test_a_large_body_is_read_like_a_small_one(api):
    response = await COMPLETIONS.post(api, user="u" * 200_000)
    assert COMPLETIONS.text(response, "") == COMPLETIONS.text(await COMPLETIONS.post(api), "")


async def test_a_flood_of_tiny_arrays_is_refused_unparsed_but_brackets_in_text_are_not():
    async with open_api(live={"limits": {"body_bytes": 2**20}}) as api:
        flood = await COMPLETIONS.post(api, [[]] * 70_000, user="\\")
        assert flood.status_code == 413 and "70002 arrays and objects" in COMPLETIONS.error(flood)
        assert (await COMPLETIONS.post(api, user='[\\"{' * 70_000)).status_code == 200


def constrained(route, kind, value):
    if route in (OUTLINES, OUTLINES_STREAM):
        return {"schema" if kind == "json" else kind: value}
    return {"structured_outputs": {kind: value}}


@pytest.mark.parametrize("route", SAMPLING, ids=str)
async def test_a_constrained_reply_runs_until_its_value_is_complete(api, route):
    async def reply(kind, value):
        body = route.body(**constrained(route, kind, value))
        del body["max_tokens"]
        return route.text(await api.post(route.path, json=body), "Hi")

    number = {"type": "integer", "minimum": 10**10, "maximum": 20_000_000_000}
    assert 10**10 <= json.loads(await reply("json", json.dumps(number))) <= 20_000_000_000
    texts = {"type": "array", "maxItems": 20, "items": {"type": "string", "maxLength": 200}}
    lists = {"type": "object", "properties": dict.fromkeys("abc", texts), "required": [*"abc"]}
    assert set(json.loads(await reply("json", lists | {"additionalProperties": False}))) == set("abc")
    assert len(await reply("regex", "[a-z]{40}")) == 40
    assert (await reply("regex", "[a-z]+")).islower()
    odd = await route.post(api, **constrained(route, "regex", "^(|.*)$"))
    assert odd.status_code in (200, 400)


@pytest.mark.parametrize(
    ("kind", "value", "word"),
    [
        ("json", "", "schema"),
        ("json", {"type": "integer", "minimum": 2, "maximum": 1}, "schema"),
        ("json", {"$ref": "http://127.0.0.1:1/schema.json"}, "ref"),
        ("json", {"$dynamicRef": "#a"}, "dynamicRef"),
        ("regex", "(", "regex"),
    ],
    ids=str,
)
async def test_a_constraint_that_cannot_be_enforced_is_refused(api, kind, value, word):
    for route in SAMPLING:
        response = await route.post(api, **constrained(route, kind, value))
        assert response.status_code == 400
        assert word.lower() in route.error(response).lower()


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "'top_logprobs'"),
        (CHAT, {"max_completion_tokens": -2}, "'max_completion_tokens'"),
        (CHAT, {"max_completion_tokens": 10**6}, "max_completion_tokens"),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "'add_generation_prompt'"),
        (FASTCHAT, {"max_new_tokens": 10**6}, "max_new_tokens"),
    ],
    ids=str,
)
async def test_a_refusal_names_the_field_as_the_client_did(api, route, fields, name):
    assert_mistake(route, await route.post(api, **fields), name)
