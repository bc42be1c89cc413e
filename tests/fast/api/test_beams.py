"""Beam search, on models that are tables of probabilities."""

import math
import random

import pytest

from serve_app.core.events import Event, Logprob
from serve_app.core.request import Request
from serve_app.core.simulated import EOS_ID
from serve_app.gateway.frontend.beams import beam_search
from tests.support.api import CHAT, COMPLETIONS, COMPLETIONS_STREAM, OPENAI, events, open_api

BEAMS = {"use_beam_search": True, "n": 2}
# The likeliest first token leads nowhere: greedy text is "ax", and the likeliest is "bz".
GARDEN = {
    "": {"a": 0.5, "b": 0.4, "c": 0.1},
    "a": {"x": 0.4, "y": 0.35, "$": 0.25},
    "b": {"z": 0.9, "$": 0.1},
}
SHORT_OR_LONG = {"": {"$": 0.4, "a": 0.6}, "a": {"a": 0.8, "b": 0.2}, "aa": {"a": 0.8, "b": 0.2}}


def generating(likeliest, requests):
    async def generate(request):
        requests.append(request)
        top = sorted(likeliest(request.delivered_ids), key=lambda pair: -pair[1])[: request.sampling.logprobs]
        yield Event([top[0][0]], "length", [Logprob(top[0][1], top)])

    return generate


def follow(api, table):
    def likeliest(ids):
        row = table.get(bytes(ids).decode(), {"$": 1})
        return [(EOS_ID if char == "$" else ord(char), math.log(chance)) for char, chance in row.items()]

    [engine] = api.service.backend.engines.values()
    engine.generate = generating(likeliest, requests := [])
    return requests


def texts(response):
    return [(choice["text"], choice["finish_reason"]) for choice in response.json()["choices"]]


@pytest.mark.parametrize("route", OPENAI, ids=str)
async def test_the_likeliest_reply_wins_over_the_likeliest_first_token(route):
    async with open_api() as api:
        follow(api, GARDEN | {"": {"a": 0.5, "b": 0.4}})
        response = await route.post(api, tokens=2, **BEAMS, temperature=0.7)

    chunks = events(response) if route.streams else [response.json()]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    said = [each.get("text") or (each.get("message") or each["delta"])["content"] for each in choices]
    assert said == ["bz", "ax"]
    assert [choice["index"] for choice in choices] == [0, 1]
    assert response.headers["x-forebay-ignored"] == "temperature"


async def test_each_prompt_has_its_beams_with_their_logprobs_and_usage():
    async with open_api() as api:
        follow(api, GARDEN)
        reply = (await COMPLETIONS.post(api, ["Hi", "Ho"], 2, **BEAMS, logprobs=1)).json()

    assert [choice["text"] for choice in reply["choices"]] == ["bz", "ax"] * 2
    table = reply["choices"][2]["logprobs"]
    assert table["token_logprobs"] == [math.log(0.4), math.log(0.9)]
    assert table["top_logprobs"][0] == {"a": math.log(0.5), "b": math.log(0.4)}
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 8)


async def test_the_length_penalty_decides_between_a_short_and_a_long_reply():
    async with open_api() as api:
        follow(api, SHORT_OR_LONG)
        plain, lengthy = [await COMPLETIONS.post(api, tokens=3, **BEAMS, length_penalty=p) for p in (0, 1)]

    assert texts(plain) == [("", "stop"), ("aaa", "length")]
    assert texts(lengthy)[0] == ("aaa", "length")


async def test_a_search_is_one_request_to_its_keys_limits():
    async with open_api(live={"shares": {"anonymous": {"requests_per_minute": 1}}}) as api:
        first, second = [await COMPLETIONS.post(api, **BEAMS) for _ in range(2)]

    assert (first.status_code, second.status_code) == (200, 429)


@pytest.mark.parametrize("length_penalty", [-1, 0, 0.3, 1])
async def test_ending_a_search_early_changes_no_result(length_penalty):
    def likeliest(ids):
        draw = random.Random(repr((seed, ids)))
        weights = [draw.random() ** 3 for _ in range(5)]
        return [(token_id, math.log(weight / sum(weights))) for token_id, weight in enumerate(weights)]

    def to_the_end():
        live, ended = [(0.0, [])], []
        for _ in range(12):
            tops = [sorted(likeliest(ids), key=lambda pair: -pair[1])[:4] for _, ids in live]
            pairs = zip(live, tops, strict=True)
            grown = [(total + value, [*ids, new]) for (total, ids), top in pairs for new, value in top]
            ended += [beam for beam in grown if beam[1][-1] == 0]
            live = sorted((beam for beam in grown if beam[1][-1]), reverse=True)[:2]
        ranked = sorted(ended + live, key=lambda b: -b[0] / (1 + sum(map(bool, b[1]))) ** length_penalty)
        return [ids for _, ids in ranked[:2]]

    async def generate(step, take):
        take(*[event async for event in generating(likeliest, steps)(step)])

    request, steps = Request(model="m", prompt_ids=[1], max_tokens=12), []
    for seed in range(20):  # noqa: B007
        best = await beam_search(generate, request, width=2, length_penalty=length_penalty, eos_ids=[0])
        assert [event.token_ids for event in best] == to_the_end()
    assert len(steps) < 20 * 23


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (COMPLETIONS, {"frequency_penalty": 1}, "'frequency_penalty' cannot go with beam search"),
        (COMPLETIONS, {"echo": True, "logprobs": 0}, "Scoring the prompt cannot"),
        (COMPLETIONS, {"best_of": 3}, "whose width is 'n'"),
        (COMPLETIONS, {"n": 11}, "22 alternatives"),
        (COMPLETIONS, {"length_penalty": 1e9}, "from -10 to 10"),
        (COMPLETIONS, {"prompt": ["Hi"] * 20, "max_tokens": 2000}, "limits.beam_tokens"),
        (COMPLETIONS_STREAM, {"response_format": {"type": "json_object"}}, "A constraint cannot"),
        (CHAT, {"tools": [{"function": {"name": "f"}}]}, "'tools' cannot"),
    ],
    ids=str,
)
async def test_what_a_search_cannot_honour_is_refused(api, route, fields, cause):
    response = await api.post(route.path, json=route.body(**BEAMS) | fields)

    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
