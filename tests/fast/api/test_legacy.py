from itertools import pairwise

import pytest

from serve_app.gateway.api.http.sampling import likeliest
from serve_app.gateway.frontend.task import Delta, TokenText
from tests.support.api import (
    COMPLETIONS,
    FASTCHAT,
    FASTCHAT_STREAM,
    OUTLINES,
    OUTLINES_STREAM,
    PREDICT,
    ROUTES,
    SAMPLING,
    SSE,
    events,
    frames,
    open_api,
    script,
)
from tests.support.metrics import own_sample

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_every_dialect_delivers_the_exact_text():
    text = ' 鱻🦩𠮷 "quoted"\\\n\ndata: [DONE]\n\n\0<b>'
    async with open_api() as api:
        script(api, text)
        for route in ROUTES:
            assert route.text(await route.post(api, 'say "\0é', 100), 'say "\0é') == text, route


async def test_no_part_of_a_stop_string_is_ever_sent():
    async with open_api() as api:
        script(api, " 4, 5, 6, 7, 8")
        for route in (*SAMPLING, FASTCHAT, FASTCHAT_STREAM):
            response = await route.post(api, "1, 2, 3,", 100, stop=[" 6, 7"])
            assert route.text(response, "1, 2, 3,") == " 4, 5,", route
            assert " 6" not in response.text


async def test_each_dialect_has_its_own_defaults():
    async with open_api() as api:
        requests = script(api, "a")
        for path, fields in [
            (SSE.path, {"top_p": 0.1}),
            (FASTCHAT_STREAM.path, {}),
            (FASTCHAT.path, {"max_new_tokens": None, "temperature": 5e-5}),
            (PREDICT.path, {"max_tokens": 3}),
            (OUTLINES.path, {}),
            (OUTLINES.path, {"max_tokens": None}),
            (COMPLETIONS.path, {"max_tokens": None}),
        ]:
            await api.post(path, json={"prompt": "Hi", **fields})
    seen = [(each.max_tokens, each.sampling.temperature, each.sampling.top_p) for each in requests]
    assert seen == [
        (100, 0.7, 1),
        (256, 1, 1),
        (256, 0, 1),
        (30, 0.7, 0.9),
        (16, 1, 1),
        (4094, 1, 1),
        (16, 1, 1),
    ]


async def test_the_root_greets_programs_and_sends_browsers_to_the_page(api):
    assert (await api.get("/")).json() == {"Hello": "World!"}
    assert (await api.get("/", headers={"accept": "text/html,*/*"})).headers["location"] == "/ui"


async def test_sse_events_are_cumulative(api):
    texts = [event["text"] for event in events(await SSE.post(api, tokens=20))]
    assert all(later.startswith(earlier) and later != earlier for earlier, later in pairwise(texts))
    assert texts[-1] == COMPLETIONS.text(await COMPLETIONS.post(api, tokens=20), "")


async def test_fastchat_clients_skip_exactly_the_echo():
    prompt, completions = "A: hi</s>B: ho</s>A:", ["Yes", " Yes", "\nYes", ""]
    skip = len(prompt) + 1 - 3 * prompt.count("</s>")
    async with open_api() as api:
        script(api, *completions)
        for completion in completions:
            sent = frames(await FASTCHAT_STREAM.post(api, prompt, 10))
            assert sent[-1]["text"][skip:] == completion.strip()
            assert all(
                frame["error_code"] == 0 and frame["text"].startswith("A: hi B: ho A:") for frame in sent
            )


async def test_a_reply_of_no_tokens_still_has_a_frame(api):
    assert frames(await FASTCHAT_STREAM.post(api, tokens=0)) == [{"text": "Hi ", "error_code": 0}]
    assert frames(await OUTLINES_STREAM.post(api, tokens=0)) == [{"text": ["Hi"]}]
    assert events(await SSE.post(api, tokens=0)) == [{"text": ""}]


@pytest.mark.parametrize(
    "clash", [{"schema": {}}, {"regex": "a"}, {"max_tokens": 1}, {"stream": True}], ids=str
)
async def test_a_body_of_both_dialects_is_refused(api, clash):
    response = await FASTCHAT.post(api, **clash)
    assert response.status_code == 400
    assert all(f"'{key}'" in response.json()["error"] for key in ("max_new_tokens", *clash))


async def test_a_false_stream_does_not_clash(api):
    assert (await FASTCHAT.post(api, stream=False, regex=None)).json() == (await FASTCHAT.post(api)).json()


async def test_embedding_uses_the_language_model_unless_told_otherwise(api):
    async def embedded_by(client, **fields):
        def total(model):
            return own_sample(client.service.recorder, "forebay_prompt_tokens_total", {"model": model})

        before = {model: total(model) or 0 for model in ("sim", "vectors")}
        assert (await client.post("/embedding", json={"prompt": "Hi", **fields})).json()["response"]
        return [model for model, tokens in before.items() if (total(model) or 0) > tokens]

    assert await embedded_by(api) == ["sim"]
    assert await embedded_by(api, model="vectors") == ["vectors"]
    live, models = {"dialects": {"embedding_model": "vectors"}}, [{"model": "vectors", "task": "embed"}]
    async with open_api(live=live, more_models=models) as redirected:
        assert await embedded_by(redirected) == ["vectors"]


@pytest.mark.parametrize("body", [{}, {"prompt": ""}, {"prompt": None}], ids=str)
async def test_predict_needs_a_prompt(api, body):
    response = await api.post("/predict", json=body)
    assert (response.status_code, response.json()) == (200, {"error": "Prompt is required"})


async def test_outlines_frames_hold_all_choices_and_never_shrink(api):
    ignored = {
        "best_of": None,
        "logprobs": 5,
        "use_beam_search": False,
        "length_penalty": 2,
        "early_stopping": "never",
    }
    sent = [frame["text"] for frame in frames(await OUTLINES_STREAM.post(api, n=4, top_k=-1, **ignored))]
    for earlier, later in pairwise([["Hi"] * 4, *sent]):
        assert all(new.startswith(old) for old, new in zip(earlier, later, strict=True))
    assert (await OUTLINES.post(api, n=4, **ignored)).json() == {"text": sent[-1]}


async def test_a_schema_wins_over_a_regex(api):
    assert (await OUTLINES.post(api, tokens=9, schema={"const": 7}, regex="a")).json() == {"text": ["Hi7"]}


async def test_best_of_keeps_the_likeliest(api):
    def choice(text, *logprobs):
        return Delta(0, text, [], "stop", [TokenText("", b"", logprob) for logprob in logprobs])

    sampled = [choice("worst", -9), choice("long", -1, -1, -1), choice("short", -2)]
    assert [each.text for each in likeliest(sampled, 2)] == ["short", "long"]
    assert [each.text for each in likeliest(sampled, 1, per_token=True)] == ["long"]
    assert len((await OUTLINES.post(api, n=2, best_of=5)).json()["text"]) == 2
    assert (await OUTLINES_STREAM.post(api, n=2, best_of=5)).status_code == 400


async def test_outlines_names_the_fields_that_have_no_effect():
    async with open_api() as api:
        reply = await OUTLINES.post(api, logprobs=1, schema={"type": "boolean"}, regex="a")
    assert (reply.status_code, reply.headers["x-forebay-ignored"]) == (200, "logprobs, regex")
