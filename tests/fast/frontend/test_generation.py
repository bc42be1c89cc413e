import json
from contextlib import aclosing
from functools import partial

import jsonschema
import pytest

from serve_app.core.errors import QueueFull
from serve_app.core.prompt import Chat, JsonSchema, Regex
from serve_app.core.request import Sampling
from serve_app.core.simulated import EOS_ID
from serve_app.gateway.frontend.task import Task, ToolChoice
from tests.support.local import simulated_service
from tests.support.metrics import own_sample
from tests.support.text import WEATHER, scripted_service, write_llama_style_model

HI = Chat([{"role": "user", "content": "hi"}])


async def scripted(text, *more_ids, step=1, finish="length"):
    service = await scripted_service()
    backend = service.backend
    backend.ids, backend.step, backend.finish = [*text.encode(), *more_ids], step, finish
    return service


async def collect(service, **fields):
    return await (await service.prepare(Task(**{"prompts": ["hi"], **fields}))).collect()


def counted(service):
    """Prompt and generated tokens, which the counters by key must agree with."""
    value = partial(own_sample, service.recorder)
    kinds, labels = ("prompt", "generated"), {"model": "sim"}
    totals = [value(f"forebay_{kind}_tokens_total", labels) for kind in kinds]
    assert totals == [
        value("forebay_key_tokens_total", {**labels, "key": "anonymous", "kind": k}) for k in kinds
    ]
    return totals


@pytest.mark.parametrize("step", [1, 3, 100])
@pytest.mark.parametrize(("include", "text"), [(False, " 鱻, 5,"), (True, " 鱻, 5, 6, 7")])
async def test_a_stop_string_ends_text_usage_and_work(step, include, text):
    service = await scripted(" 鱻, 5, 6, 7, 8, 9", step=step)
    (choice,) = await collect(service, stop=["", " 6, 7"], include_stop_str_in_output=include)

    assert (choice.text, choice.finish) == (text, "stop")
    assert bytes(choice.token_ids).decode() == " 鱻, 5, 6, 7"
    assert counted(service) == [2, 13]
    assert service.backend.open == 0


async def test_text_held_for_a_stop_string_that_never_comes_is_sent():
    (choice,) = await collect(await scripted("a 6,"), stop=[" 6, 7"])

    assert (choice.text, choice.finish) == ("a 6,", "length")


async def test_stop_strings_wait_for_min_tokens():
    (choice,) = await collect(await scripted("a.b.c."), stop=["."], sampling=Sampling(min_tokens=3))

    assert choice.text == "a.b"


@pytest.mark.parametrize(("include", "text"), [(False, "ab"), (True, "ab!")])
async def test_a_stop_token_counts_but_is_not_shown(include, text):
    service = await scripted("ab!", finish="stop")
    sampling = Sampling(stop_token_ids=(ord("!"),))
    (choice,) = await collect(service, sampling=sampling, include_stop_str_in_output=include)

    assert (choice.text, len(choice.token_ids)) == (text, 3)


async def test_sentencepiece_keeps_its_first_space_in_a_completion_but_not_in_chat(tmp_path):
    backend = write_llama_style_model(tmp_path)
    service = await scripted_service({"model": str(tmp_path)})
    service.backend.ids = [backend.token_to_id("▁hi")] * 2

    assert [choice.text for choice in await collect(service, prompts=["hi", HI])] == [" hi hi", "hi hi"]


async def test_choices_have_their_indices_and_the_prompt_counts_once():
    async with simulated_service() as service:
        run = await service.prepare(Task(prompts=["a", "bc"], n=3, max_tokens=8))
        deltas = [delta async for delta in run.stream()]

        assert sorted(delta.index for delta in deltas if delta.finish) == list(range(6))
        assert counted(service) == [run.prompt_tokens, sum(len(d.token_ids) for d in deltas)] == [3, 48]


@pytest.mark.parametrize("n", [1, 4])
async def test_closing_a_stream_ends_every_generation(n):
    service = await scripted("x" * 1000)
    run = await service.prepare(Task(prompts=["hi"], n=n))
    async with aclosing(run.stream()) as deltas:
        await anext(deltas)
        assert service.backend.open == n

    assert service.backend.open == 0
    assert counted(service) == [2, n]  # each choice had made one


@pytest.mark.parametrize(("n", "delivered"), [(1, []), (3, []), (1, [[97]]), (2, [[97, EOS_ID], [97]])])
async def test_a_refusal_comes_first_and_counts_nothing(n, delivered):
    def refuse_the_last(request):
        if request.sampling.seed == n - 1:
            raise QueueFull("Full.")

    service = await scripted("abc")
    service.backend.refuse = refuse_the_last
    run = await service.prepare(Task(prompts=["hi"], n=n, sampling=Sampling(seed=0), delivered_ids=delivered))

    with pytest.raises(QueueFull):
        await anext(run.stream())
    assert counted(service) == [0, 0]
    assert service.backend.open == 0


async def test_no_tokens_needs_no_engine():
    service = await scripted("abc")
    (choice,) = await collect(service, max_tokens=0)

    assert (choice.text, choice.token_ids, choice.finish) == ("", [], "length")
    assert service.backend.requests == []
    assert counted(service) == [2, 0]


@pytest.mark.parametrize("max_tokens", [0, 3])
async def test_logprobs_describe_each_token_of_prompt_and_reply(max_tokens):
    async with simulated_service() as service:
        sampling = Sampling(logprobs=2, prompt_logprobs=1)
        (choice,) = await collect(service, prompts=["é river"], max_tokens=max_tokens, sampling=sampling)

    assert [token.raw for token in choice.prompt_logprobs] == [b"\xc3", b"\xa9", b" river"]
    assert [token.logprob is None for token in choice.prompt_logprobs] == [True, False, False]
    assert [len(token.top) for token in choice.logprobs] == [2] * max_tokens
    assert "".join(token.text for token in choice.logprobs) == choice.text


@pytest.mark.parametrize(
    ("more_ids", "finish", "fields"),
    [((EOS_ID,), "stop", {}), ((), "length", {"max_tokens": 9}), ((), "length", {"stop": ["b c"]})],
    ids=["end of sequence", "max_tokens", "stop string"],
)
async def test_a_run_continued_at_any_token_is_the_same_and_counts_each_token_once(more_ids, finish, fields):
    (whole,) = await collect(await scripted("a鱻b cde", *more_ids, finish=finish), **fields)
    for cut in range(1, len(whole.token_ids) + 1):
        service = await scripted("a鱻b cde", *more_ids, finish=finish)

        assert await collect(service, delivered_ids=[whole.token_ids[:cut]], **fields) == [whole]
        assert counted(service) == [0, len(whole.token_ids) - cut]
        assert bool(service.backend.requests) == (cut < len(whole.token_ids))


@pytest.mark.parametrize(
    ("text", "more_ids", "fields", "finish"),
    [
        ("abc", [EOS_ID], {}, "stop"),
        ("abc", [EOS_ID], {"delivered_ids": [[97]]}, "stop"),
        ("abc", [EOS_ID], {"stop": ["c"]}, "length"),
        ("abc", [], {"sampling": Sampling(stop_token_ids=(ord("c"),))}, "length"),
        ("ab", [EOS_ID], {}, "length"),
    ],
    ids=["complete", "continued", "stop string", "stop token", "engine gave up"],
)
async def test_stop_always_satisfies_the_constraint(text, more_ids, fields, finish):
    service = await scripted(text, *more_ids, finish="stop")
    (choice,) = await collect(service, constraint=Regex("abc"), **fields)

    assert choice.finish == finish


async def test_the_simulated_engine_follows_schemas_and_tools():
    schema = WEATHER["function"]["parameters"]
    async with simulated_service() as service:
        (value,) = await collect(service, constraint=JsonSchema(schema))
        run = await service.prepare(
            Task(prompts=[Chat(HI.messages, [WEATHER])], tool_choice=ToolChoice(required=True))
        )
        (reply,) = await run.collect()
    (call,) = reply.parts

    assert (value.finish, reply.finish, call.name) == ("stop", "stop", "weather")
    jsonschema.validate(json.loads(value.text), schema)
    jsonschema.validate(json.loads(call.arguments), schema)


@pytest.mark.parametrize(("seed", "seeds"), [(5, [5, 6, 7]), (-1, [None] * 3), (-2, [-2, 0, 1])])
async def test_each_choice_has_its_own_seed_and_minus_one_is_none(seed, seeds):
    service, requests = await scripted("abc"), []
    service.backend.refuse = requests.append
    await (await service.prepare(Task(prompts=["hi"], n=3, sampling=Sampling(seed=seed)))).collect()
    assert [request.sampling.seed for request in requests] == seeds
