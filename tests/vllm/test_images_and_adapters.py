"""One vision model with two adapters on real vLLM, behind `forebay up` on two replicas."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psutil
import pytest
from openai import OpenAI

from tests.support.adapters import make_adapter, with_peft
from tests.support.pictures import on_white, own_turn, portrait, sample, turn
from tests.support.real_models import ON_GPU, vllm_model
from tests.support.served_contract import two_replicas
from tests.support.server import forebay_up, gateway_of, named, wait_for
from tests.support.vision_models import SMOL_VLM, WHOLE, generated, smol_vlm

pytestmark = pytest.mark.timeout(1200)

ASKED, STORY = "What is in this picture?", "Write a long story about a river."


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return {
        name: make_adapter(SMOL_VLM, tmp_path_factory.mktemp(name), seed, smol_vlm()[1])
        for seed, name in enumerate(("first", "second"))
    }


@pytest.fixture(scope="module")
def server(adapters):
    if ON_GPU:
        import torch

        if torch.cuda.device_count() < 2:
            pytest.skip("two replicas need two GPUs")
    settings = {
        "context_tokens": 512,
        "prefill_tokens": 128,
        "slots": 2,
        "image_processor": WHOLE,
        "lora": True,
    }
    config = two_replicas(vllm_model(SMOL_VLM, {"skip_mm_profiling": True}, **settings))
    gateway_of(config)["user_config"] |= {
        "scaling": {SMOL_VLM: {"min_replicas": 2}},
        "routing": "least_loaded",
        "adapters": {name: {"model": SMOL_VLM, "path": path} for name, path in adapters.items()},
    }
    with forebay_up(config) as server:
        wait_for(lambda: len(server.replicas()) == 2, 900)
        yield server


def chat(server, model, message, **options):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    return client.chat.completions.create(model=model, messages=[message], temperature=0, **options)


def ask_side_by_side(server, questions, max_tokens=10):
    """For each, the ids of the prompt and of the greedy reply."""

    def ask(question):
        reply = chat(server, *question, max_tokens=max_tokens, extra_body={"return_token_ids": True})
        assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
        return reply.prompt_token_ids, reply.choices[0].token_ids

    with ThreadPoolExecutor() as pool:
        return list(pool.map(ask, questions))


def test_greedy_replies_about_real_pictures_equal_generate(server):
    files = sample("grace_hopper.jpg"), sample("logo2.png")  # the second is transparent

    # Once a replica has cached one picture, the other comes under the very same prompt.
    replies = [ask_side_by_side(server, [(SMOL_VLM, turn(file, ASKED))])[0] for file in files]

    pictures = portrait(), on_white()
    assert replies == [generated(*smol_vlm(), [own_turn(each, ASKED)], 10, **WHOLE) for each in pictures]
    assert replies[0][1] != replies[1][1]


def test_two_adapters_and_the_base_model_side_by_side_equal_peft(server, adapters):
    (processor, network), expected = smol_vlm(), []
    for name in (*adapters, SMOL_VLM):
        with with_peft(network, adapters[name]) if name in adapters else nullcontext(network) as tuned:
            expected.append(generated(processor, tuned, [own_turn(STORY)], 10))

    replies = ask_side_by_side(server, [(name, turn(STORY)) for name in (*adapters, SMOL_VLM) * 2])

    assert replies == expected * 2
    assert len({tuple(ids) for _, ids in expected}) == 3


class Pair:
    """Two choices of one request that have both begun. They go to the two replicas."""

    def __init__(self, server, model, message):
        options = {"n": 2, "max_tokens": 64, "extra_body": {"min_tokens": 64}}
        self._chunks, self.texts = chat(server, model, message, stream=True, **options), ["", ""]
        while not all(self.texts):
            self._take(next(self._chunks))

    def _take(self, chunk):
        for choice in chunk.choices:
            self.texts[choice.index] += choice.delta.content or ""

    def finish(self):
        for chunk in self._chunks:
            self._take(chunk)
        return self.texts


def test_the_serving_layer_gives_way_to_vllms_steps(server):
    def policy(name):
        return os.sched_getscheduler(named(name, server.processes()).pid)

    assert policy("VLLM::") == os.SCHED_OTHER
    for name in ("haproxy", ":Gateway", ":Host-", "ServeController"):
        assert policy(name) == os.SCHED_BATCH, name


def test_a_kill_changes_neither_a_stream_with_an_image_nor_one_with_an_adapter(server):
    questions = (SMOL_VLM, turn(sample("grace_hopper.jpg"), ASKED)), ("first", turn(STORY))
    undisturbed = [pair.finish() for pair in [Pair(server, *question) for question in questions]]
    victim = psutil.Process(server.replicas()[0]["pid"])
    pairs = [Pair(server, *question) for question in questions]

    victim.kill()

    assert [pair.finish() for pair in pairs] == undisturbed
    wait_for(lambda: server.metric("forebay_resumes_total") == 2)
