"""Images on the Transformers engine, against each family's own processor and `generate`.

These start no vLLM. They are here because some of the processors need its torchvision.
"""

import asyncio
from dataclasses import replace

import pytest

from serve_app.core.prompt import Chat
from serve_app.core.request import Sampling
from serve_app.gateway.frontend.task import Task
from tests.support.pictures import on_white, own_turn, plain, portrait, turn
from tests.support.real_models import ON_GPU
from tests.support.text import WEATHER, scripted_service
from tests.support.vision_checks import ask, assert_expands_alike, serving, shapes
from tests.support.vision_models import FAMILIES, generated, processed, save_family

pytestmark = pytest.mark.skipif(ON_GPU, reason="they use no GPU, and need the templates that trl ships")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return {"model": str(folder), "engine": "transformers"}, *save_family(request.param, folder)


def conversations(say):
    first, second = portrait(), on_white()
    return [
        [say(first, "Who is this?")],
        [say(first.rotate(180), "Who is this?")],
        [say("Compare\n", first, second, "\nwith"), say("Yes.", role="assistant"), say("And this?", second)],
        [say("No image, and a few words more.")],
    ]


async def test_greedy_replies_equal_generate_side_by_side_and_after_a_migration(family):
    model, processor, network = family
    expected = [generated(processor, network, each, 8) for each in conversations(own_turn)]
    assert expected[0][1] != expected[1][1], "the network must see its images"

    async with serving(model | {"prefill_tokens": 11}) as api:
        replies = await asyncio.gather(*(ask(api, each, 8) for each in conversations(turn)))
        task = Task(prompts=[Chat(conversations(turn)[2])], max_tokens=8, delivered_ids=[expected[2][1][:3]])
        task = replace(task, sampling=Sampling(temperature=0))
        await ask(api, [turn(plain(size=(1, 1)), "And one pixel?")], 1)
        [continued] = await (await api.service.prepare(task)).collect()

    assert replies == expected
    assert continued.token_ids == expected[2][1]


def test_an_image_of_any_shape_becomes_the_processors_tokens(family):
    model, processor, _ = family
    settings = {
        "Qwen": {"size": {"shortest_edge": 65_536, "longest_edge": 200_000}},
        "Gemma3": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 100},
        "Gemma4": {"max_soft_tokens": 140},
        "Pixtral": {"size": {"longest_edge": 500}},
    }
    assert_expands_alike(model, processor, shapes(20))
    for name, given in settings.items():
        if type(processor).__name__.startswith(name):
            assert_expands_alike(model, processor, shapes(10), **given)


async def test_an_image_in_a_tools_result_reaches_the_model(family):
    model, processor, _ = family
    service, picture = await scripted_service(model), portrait()
    call = {
        "id": "call12345",
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": "Oslo"}},
    }
    start = [{"role": "user", "content": "Look."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    result = turn("The sky:", picture, role="tool") | {"tool_call_id": call["id"], "name": "weather"}

    run = await service.prepare(Task(prompts=[Chat([*start, result], tools=[WEATHER])]))

    [image], ids = run.prompts[0].images, run.prompt_ids[0]
    alone = processed(processor, [own_turn(picture, "Hi")])["input_ids"][0].tolist()
    assert ids.count(ids[image.start]) == alone.count(ids[image.start]) > 1
    assert "The sky:" in run.prompt_text(0)


@pytest.mark.parametrize("family", ["mistral3"], indirect=True)
async def test_a_vision_model_can_serve_text_alone(family):
    model, processor, network = family

    async with serving(model | {"max_images": 0}) as api:
        assert await ask(api, [turn("Hi")], 4) == generated(processor, network, [own_turn("Hi")], 4)
        refused = await api.post("/v1/chat/completions", json={"messages": [turn(portrait())]})

    assert "is served for text only" in refused.json()["error"]["message"]
