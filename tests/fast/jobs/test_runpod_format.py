"""From a job's input to its yields."""

import asyncio
from contextlib import aclosing

import pytest

from serve_app.core.errors import GenerationFailed
from serve_app.core.prompt import Chat
from serve_app.core.request import Sampling
from serve_app.gateway.api.runpod.handler import create_handler
from serve_app.gateway.api.runpod.job_input import JobInput
from serve_app.gateway.api.runpod.steps import job_steps
from serve_app.gateway.frontend.task import Task
from tests.support.jobs import job_input, outcome, text_of
from tests.support.local import simulated_service, until

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
async def service():
    # Steps that took no time would outrun the reader, and their tokens would share items.
    async with simulated_service() as service:
        yield service


@pytest.fixture
async def handler(service):
    return create_handler(service, asyncio.get_running_loop(), batch_size=10)


@pytest.fixture
def handle(handler):
    async def handle(document):
        return [items async for items in handler({"id": "1", "input": document})]

    return handle


async def steps_of(service, document, earlier=()):
    return [step async for step in job_steps(service, JobInput.read(document), None, "k", earlier)]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"prompt": "Hello"}, "Hello"),
        ({"prompt": "Hello", "apply_chat_template": True}, Chat(MESSAGES)),
        ({"prompt": MESSAGES, "apply_chat_template": True}, Chat(MESSAGES)),
        ({"prompt": "loses", "messages": MESSAGES, "apply_chat_template": False}, Chat(MESSAGES)),
        ({"prompt": "Hello", "messages": None, "stream": None, "unknown": 1, "model": "old"}, "Hello"),
    ],
)
async def test_a_whole_reply_is_one_yield_of_sixteen_tokens(service, handle, fields, prompt):
    run = await service.prepare(Task(prompts=[prompt], max_tokens=16, sampling=Sampling(temperature=0)))
    (expected,) = await run.collect()

    yields = await handle({**fields, "sampling_params": {"temperature": "0", "top_k": None, "unknown": 1}})

    assert yields == [[{"text": expected.text, "usage": {"input": run.prompt_tokens, "output": 16}}]]


@pytest.mark.parametrize("flag", ["stream", "streaming"])
async def test_a_stream_comes_in_batches_with_a_running_count(handle, flag):
    yields = await handle({**job_input(23), flag: True})

    assert [len(items) for items in yields] == [10, 10, 3]
    assert [item["usage"]["output"] for items in yields for item in items] == list(range(1, 24))
    assert text_of(yields) == text_of(await handle(job_input(23)))


async def test_several_choices_carry_their_index(handle):
    sampling = {"n": 3, "temperature": 1, "seed": 5}
    whole, streamed = await handle(job_input(**sampling)), await handle(job_input(batch_size=5, **sampling))

    assert [item["index"] for item in whole[0]] == [0, 1, 2]
    assert [text_of(streamed, index) for index in range(3)] == [item["text"] for item in whole[0]]


async def test_best_of_returns_only_n(handle):
    ((item,),) = await handle(job_input(best_of=3, temperature=1))

    assert (set(item), item["usage"]["output"]) == ({"text", "usage"}, 8)


async def test_a_stream_withholds_its_stop_string_and_ends_with_the_full_count(handle):
    stop = text_of(await handle(job_input(20)))[30:42]
    whole, streamed = (
        await handle(job_input(20, stop=stop)),
        await handle(job_input(20, stop=stop, batch_size=2)),
    )

    assert len(text_of(whole)) <= 30
    assert text_of(streamed) == text_of(whole)
    assert streamed[-1][-1]["usage"] == whole[0][0]["usage"]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({}, "Must specify prompt or messages"),
        ({"prompt": ""}, "Must specify prompt or messages"),
        ("Hello", "'input' must be an object"),
        ({"prompt": MESSAGES}, "apply_chat_template"),
        ({"prompt": 5}, "'prompt' should be a string or a list of messages"),
        ({"prompt": "a\ud83d"}, "Unicode"),
        ({"prompt": "a", "batch_size": 0}, "batch_size"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image"),
        (job_input(temperature=float("nan")), "temperature"),
        (job_input(seed=2**63), "seed"),
        (job_input(n=512), "limits.choices"),
        (job_input(logit_bias={"9999999": 1}), "vocabulary"),
        (job_input(use_beam_search=True), "use_beam_search"),
        (job_input(prompt="a" * 5000, batch_size=1), "context"),
    ],
)
async def test_a_bad_input_yields_one_error_that_names_the_cause(handle, document, cause):
    (failure,) = await handle(document)

    assert cause in failure["error"]


async def test_a_stopped_handler_frees_its_slot():
    async with simulated_service({"context_tokens": 100_000}) as service:
        handler = create_handler(service, asyncio.get_running_loop(), batch_size=1)
        async with aclosing(handler({"input": job_input(90_000, batch_size=1)})) as yields:
            await anext(yields)

        assert await until(lambda: service.backend.status().models[0].running == 0)


@pytest.mark.parametrize("case", ["plain", "choices", "stop string", "end token"])
async def test_a_job_resumed_after_any_step_repeats_and_loses_nothing(case):
    model = {"simulated": {"step_ms": 0, "reply_tokens": 6 if case == "end token" else None}}
    async with simulated_service(model) as service:
        sampling = {"n": 3, "temperature": 1, "seed": 1} if case == "choices" else {}
        if case == "stop string":
            text = text_of([step.output for step in await steps_of(service, job_input(9))])
            # The first is held back and then let go. The second ends the reply.
            sampling = {"stop": [text[3:15] + "!", text[-12:-2]]}
        document = job_input(9, batch_size=2, **sampling)
        undisturbed = await steps_of(service, document)

        for cut in range(1, len(undisturbed) + 1):
            resumed = undisturbed[:cut] + await steps_of(service, document, undisturbed[:cut])

            assert outcome([step.output for step in resumed]) == outcome(
                [step.output for step in undisturbed]
            )
        assert resumed == undisturbed


async def test_a_whole_reply_that_was_stored_is_not_made_again(service):
    assert await steps_of(service, job_input(), await steps_of(service, job_input())) == []


async def test_a_stream_does_not_continue_on_another_model(service):
    first, *_ = await steps_of(service, job_input(batch_size=2))

    async with simulated_service({"revision": "newer"}) as other:
        with pytest.raises(GenerationFailed, match="model changed"):
            await steps_of(other, job_input(batch_size=2), [first])
