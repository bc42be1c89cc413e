"""Images through each API format, the store and the scheduler, on the simulated engine."""

import asyncio
import base64
import threading
from contextlib import aclosing

import pytest

from serve_app.config.jobs import JobSettings
from serve_app.core.backend import current_urgency
from serve_app.core.errors import GenerationFailed, QueueFull, StartFailed
from serve_app.core.events import Event
from serve_app.core.prompt import Chat
from serve_app.core.request import Sampling
from serve_app.gateway.api.anthropic import routes as messages
from serve_app.gateway.api.openai import chat, tokenize
from serve_app.gateway.api.openai.batches import routes as batches
from serve_app.gateway.api.openai.files import routes as files
from serve_app.gateway.api.openai.responses import routes as responses
from serve_app.gateway.api.runpod import routes as runpod
from serve_app.gateway.frontend.images import pictures
from serve_app.gateway.frontend.task import Task
from serve_app.gateway.jobs.checkpoint import Checkpoint
from serve_app.gateway.jobs.stored import open_store
from tests.support.agents import prompt_of
from tests.support.api import script
from tests.support.fleet import Bench, collect, make_request
from tests.support.jobs import BatchClient, eventually, gateway
from tests.support.local import simulated_service, until
from tests.support.pictures import SEES, data_url, plain, turn
from tests.support.text import scripted_service

RED, BLUE, WIDE = plain("red"), plain("blue"), plain("green", (96, 32))
SQUARE, STRIP = "\x1a" * 4, "\x1a" * 3
MODEL = {"simulated": {"takes_images": True, "step_ms": 0}}
CHAT = "/v1/chat/completions"


def task_of(*pieces, **fields):
    return Task(
        prompts=[Chat([turn(*pieces)])], **{"max_tokens": 8, "sampling": Sampling(temperature=0), **fields}
    )


def block(data):
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def item(data):
    return {"type": "input_image", "image_url": data_url(data)}


@pytest.fixture
async def api(tmp_path):
    store = await open_store(JobSettings(path=str(tmp_path / "jobs.db")))
    apis = [chat, tokenize, responses]
    async with gateway(apis, store, model=MODEL) as (service, _, http):
        http._transport.app.router.routes += messages.router(service).routes
        http.service = service
        yield http
    await store.close()


async def test_each_format_gives_one_prompt_and_counts_it(api):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    as_chat = [
        turn("One", RED, "two"),
        {"role": "assistant", "tool_calls": calls},
        turn(WIDE, role="tool") | {"tool_call_id": "a"},
        turn("Sky:", BLUE, role="tool") | {"tool_call_id": "b"},
    ]
    one, two, sky = ({"type": "text", "text": text} for text in ("One", "two", "Sky:"))
    # The results come in another order than their calls, and the images must move with them.
    as_items = [
        {"role": "user", "content": [one, item(RED), two]},
        *({"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "ab"),
        {"type": "function_call_output", "call_id": "b", "output": [sky, item(BLUE)]},
        {"type": "function_call_output", "call_id": "a", "output": [item(WIDE)]},
    ]
    results = [("b", [sky, block(BLUE)]), ("a", [block(WIDE)])]
    as_blocks = [
        {"role": "user", "content": [one, block(RED), two]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": name, "name": name} for name in "ab"]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": i, "content": c} for i, c in results],
        },
    ]
    requests = script(api, "Yes.")

    async def post(path, **body):
        return (await api.post(path, json={"model": "sim", **body})).raise_for_status().json()

    counts = [
        (await post("/v1/chat/completions", messages=as_chat))["usage"]["prompt_tokens"],
        (await post("/v1/responses", input=as_items))["usage"]["input_tokens"],
        (await post("/v1/messages", messages=as_blocks, max_tokens=9))["usage"]["input_tokens"],
        (await post("/tokenize", messages=as_chat))["count"],
        (await post("/v1/responses/input_tokens", input=as_items))["input_tokens"],
        (await post("/v1/messages/count_tokens", messages=as_blocks))["input_tokens"],
    ]

    assert counts == [len(requests[0].prompt_ids)] * 6
    for request in requests:
        assert [image.data for image in request.images] == [RED, WIDE, BLUE]
        assert (request.prompt_ids, request.images) == (requests[0].prompt_ids, requests[0].images)
    assert all(
        text in prompt_of(requests[0]) for text in (f"One{SQUARE}two", f"\n{STRIP}\n", f"Sky:{SQUARE}\n")
    )


async def test_a_stored_conversation_keeps_its_images_for_a_background_response(api):
    requests = script(api, "Yes.")
    given = [
        {"role": "user", "content": [item(RED)]},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [item(BLUE)]},
    ]
    first = (await api.post("/v1/responses", json={"model": "sim", "input": given})).json()
    body = {"model": "sim", "input": "And?", "previous_response_id": first["id"], "background": True}
    second = (await api.post("/v1/responses", json=body)).json()

    async def completed():
        return (await api.get(f"/v1/responses/{second['id']}")).json()["status"] == "completed"

    await eventually(completed)
    assert [[image.data for image in request.images] for request in requests] == [[RED, BLUE]] * 2
    listed = (await api.get(f"/v1/responses/{first['id']}/input_items")).json()["data"]
    assert listed[-1]["content"] == [item(RED) | {"detail": "auto"}]


async def test_a_resumed_job_sees_the_images_that_it_began_with():
    service = await scripted_service(SEES)
    first = await service.prepare(task_of(RED, "Hi"))

    again = await service.prepare(Checkpoint.of(first).applied(task_of("A later template.", RED), service))

    assert (again.prompt_ids, again.prompts[0].images) == (first.prompt_ids, first.prompts[0].images)
    with pytest.raises(GenerationFailed, match=r"An image changed"):
        await service.prepare(Checkpoint.of(first).applied(task_of(BLUE, "Hi"), service))


async def test_two_images_under_one_prompt_share_no_cache():
    async with simulated_service(MODEL) as service:
        runs = [
            await service.prepare(task_of(plain(colour, (384, 384)))) for colour in ("red", "blue", "red")
        ]
        red, blue, red_again = [(await run.collect())[0].text for run in runs]

    assert runs[0].prompt_ids == runs[1].prompt_ids
    assert red == red_again != blue
    assert [run.cached_tokens > 0 for run in runs] == [False, False, True]


async def test_a_conversation_returns_to_the_replica_that_has_seen_its_image():
    service, bench = await scripted_service(SEES), await Bench(step_ms=0).add("a", "b", "c", "d")
    cached = []
    for following in ([], ["And what more?"]):
        for shade in range(6):
            run = await service.prepare(task_of(plain((shade, 0, 0), (384, 384)), "What is it?", *following))
            request = make_request(run.prompt_ids[0], 1, images=run.prompts[0].images)
            cached += [event.cached_tokens >= 128 async for event in bench.gateway.generate(request)]

    assert cached == [False] * 6 + [True] * 6


async def test_an_image_returns_to_its_replica_where_there_is_no_prefix_cache():
    service = await scripted_service(SEES)
    bench = await Bench(simulated={"step_ms": 0, "prefix_cache": False}).add("a", "b", "c", "d")
    homes = bench.pool().dispatcher.directory.image_homes
    run = await service.prepare(task_of(RED))
    [image] = run.prompts[0].images
    for name in "dbca":
        homes[image.digest] = name
        await collect(bench.gateway.generate(make_request(run.prompt_ids[0], 1, images=[image])))
        assert homes[image.digest] == name


async def test_another_key_does_not_wait_behind_a_flood_of_images(monkeypatch):
    service, go, begun = await scripted_service(SEES), threading.Event(), []

    def decoded_size(data, where):
        begun.append(data)
        go.wait(30)
        return 64, 64

    monkeypatch.setattr(pictures, "_decoded_size", decoded_size)
    monkeypatch.setattr(pictures, "_SIZES", {})
    flood = asyncio.gather(*(service.prepare(task_of(plain((shade, 1, 2)))) for shade in range(20)))
    await until(lambda: len(begun) == 2)
    other = asyncio.create_task(service.prepare(task_of(BLUE, key_name="other")))
    await until(pictures._DECODERS._work_queue.qsize)
    go.set()
    await asyncio.gather(flood, other)

    assert pictures._DECODERS._work_queue.empty() and len(begun) == 21
    assert begun.index(BLUE) < 10


async def test_truncation_drops_the_turns_whose_images_pass_the_limit(tmp_path):
    store = await open_store(JobSettings(path=str(tmp_path / "jobs.db")))
    async with gateway([responses], store, model=MODEL | {"max_images": 2}) as (_, _, http):
        turns = [{"role": "user", "content": [item(data)]} for data in (RED, BLUE, WIDE)]
        body = {"model": "sim", "input": turns, "max_output_tokens": 16, "temperature": 0}
        refused = await http.post("/v1/responses", json=body)
        cut = await http.post("/v1/responses", json=body | {"truncation": "auto"})
        short = await http.post("/v1/responses", json=body | {"input": turns[1:]})
    await store.close()

    assert refused.status_code == 400
    assert cut.json()["usage"]["input_tokens"] == short.json()["usage"]["input_tokens"]


async def test_a_keys_open_images_are_bounded_and_its_batches_count_apart():
    service = await scripted_service(SEES, open_image_bytes=len(RED) + 1)

    async def endless(request):
        yield Event([65])
        await asyncio.Future()

    service.backend.generate = endless

    async def begin(urgency="live", **fields):
        current_urgency.set(urgency)
        stream = (await service.prepare(task_of(RED, max_tokens=1000, **fields))).stream()
        await anext(stream)
        return stream

    async with aclosing(await begin(n=2)), aclosing(await begin(key_name="other")):
        with pytest.raises(QueueFull, match=r"limits.open_image_bytes"):
            await begin()
        await (await begin("preemptible")).aclose()
        assert service.backend.tickets[-1].urgency == "preemptible"
    await (await begin()).aclose()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"image_processor": {"max_pixel": 9}},
            "no setting 'max_pixel'. Choose from: min_pixels, max_pixels",
        ),
        ({"image_processor": {"max_pixels": -1}}, "max_pixels: Input should be greater than 0"),
        ({"image_processor": {"max_pixels": 9}, "simulated": {}}, "takes only text. Remove its"),
    ],
)
async def test_image_settings_that_cannot_work_stop_the_start(changes, message):
    with pytest.raises(StartFailed, match=message):
        await scripted_service(SEES | changes)


async def test_a_batch_and_a_job_take_images(tmp_path):
    store, asked = await open_store(JobSettings(path=str(tmp_path / "jobs.db"))), [turn(RED, "Hi")]
    lines = [
        {
            "custom_id": name,
            "method": "POST",
            "url": CHAT,
            "body": {"messages": [turn(file)], "max_tokens": 2},
        }
        for name, file in (("whole", RED), ("cut", RED[:50]))
    ]
    async with gateway([files, batches, runpod], store, model=MODEL) as (service, stored, http):
        client = BatchClient(service, stored, http)
        _, [done], [failed] = await client.finish(await client.start(lines, CHAT))
        job = {"input": {"messages": asked, "sampling_params": {"max_tokens": 2}}}
        answer = (await http.post("/v2/sim/runsync", json=job)).json()
    await store.close()

    usage = done["response"]["body"]["usage"]
    assert usage["prompt_tokens"] + len("Hi") == answer["output"][0][0]["usage"]["input"]
    assert failed["custom_id"] == "cut" and "cut short" in str(failed)
