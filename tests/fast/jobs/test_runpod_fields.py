"""Each field of a job's input is honoured, refused, or named as ignored."""

import asyncio
import json
import re

import pytest

from serve_app.gateway.api.runpod.handler import create_handler
from tests.support.jobs import text_of
from tests.support.local import simulated_service

SCHEMA = {
    "type": "object",
    "properties": {"a": {"const": 7}},
    "required": ["a"],
    "additionalProperties": False,
}
AS_SCHEMA, DIGITS = r'\{\s*"a":\s*7\s*\}', "[0-9]{20}"


@pytest.fixture
async def handle():
    async with simulated_service({"simulated": {"step_ms": 0}}) as service:
        handler = create_handler(service, asyncio.get_running_loop(), batch_size=10)

        async def handle(**fields):
            return [items async for items in handler({"id": "1", "input": {"prompt": "Hello", **fields}})]

        yield handle


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": DIGITS}, DIGITS),
        ({"guided_regex": DIGITS}, DIGITS),
        ({"guided_decoding": {"regex": DIGITS}}, DIGITS),
        ({"structured_outputs": {"regex": DIGITS}}, DIGITS),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'start: "ab"'}, "ab"),
        ({"schema": SCHEMA}, AS_SCHEMA),
        ({"guided_json": json.dumps(SCHEMA)}, AS_SCHEMA),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, AS_SCHEMA),
    ],
)
async def test_a_constraint_holds_in_either_place(handle, fields, pattern):
    assert re.fullmatch(pattern, text_of(await handle(sampling_params=fields)))
    assert re.fullmatch(pattern, text_of(await handle(**fields, stream=True)))


async def test_a_sampling_field_may_stand_beside_the_prompt(handle):
    beside = await handle(max_tokens=30, seed=4, sampling_params={"seed": 4, "temperature": 0.5})

    assert beside[0][0]["usage"]["output"] == 30
    assert beside == await handle(sampling_params={"max_tokens": 30, "seed": 4, "temperature": 0.5})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": 3, "sampling_params": {"max_tokens": 4}}, "'max_tokens' .* differ"),
        ({"regex": "a", "guided_json": SCHEMA}, "'regex' and 'guided_json' .*Keep one"),
        ({"max_token": 3}, "Did you mean 'max_tokens'"),
        ({"apply_chat_templat": True}, "Did you mean 'apply_chat_template'"),
        ({"sampling_params": {"max_new_tokens": 3}}, "max_new_tokens"),
        ({"sampling_params": {"model": "an-adapter"}}, "sampling_params.model"),
        ({"tools": [{"type": "function"}]}, "'tools' is not supported"),
        ({"openai_input": {"prompt": "a"}}, "'openai_input' is not supported"),
    ],
)
async def test_what_would_change_the_answer_and_is_not_honoured_fails_the_job(handle, fields, cause):
    (failure,) = await handle(**fields)

    assert re.search(cause, failure["error"])


async def test_the_job_api_names_what_it_ignores_and_refuses_a_field_outside_the_input(api):
    named = await api.post("run", input={"prompt": "a", "trace": 1})
    outside = await api.post("run", input={"prompt": "a"}, max_tokens=3)

    assert named.headers["x-forebay-ignored"] == "trace"
    assert outside.status_code == 400 and "inside 'input'" in outside.text


async def test_the_worker_logs_the_names_that_it_ignores(handle, caplog):
    await handle(trace="hush", sampling_params={"logprobs": 1})

    assert "trace, logprobs" in caplog.text and "hush" not in caplog.text
