"""Speculation, images and embeddings on the V2 model runner. Each starts an engine of its own."""

import asyncio
import re
from dataclasses import replace as changed

import numpy as np
import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from serve_app.core import hooks as status
from serve_app.core.errors import EngineDied
from serve_app.core.prompt import Chat
from serve_app.core.request import Sampling
from serve_app.gateway.frontend.task import Task
from tests.support.pictures import on_white, own_turn, portrait, turn
from tests.support.real_models import MINILM, embed_request, greedy_ids, reference, started, vllm_model
from tests.support.tiny_model import TURN_END_ID, tiny_settings
from tests.support.vision_checks import ask, serving
from tests.support.vision_models import generated, save_family


async def test_under_speculation_a_constraint_and_a_penalty_move_at_every_cut(tiny_model):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    async with started(tiny_settings(tiny_model, {"speculative_config": ngram})) as subject:
        assert subject.engine.hooks.lost == {}
        plain = subject.request("ha ha", max_tokens=12)
        # The prompt has the drafts: the pattern's text, and then the model's second end token.
        drafted = subject.request(max_tokens=12, grammar=LLMatcher.grammar_from_regex("abcd(ef)?"))
        drafted = replace(drafted, prompt_ids=[*subject.encode("abcd"), TURN_END_ID, *subject.encode("?")])

        assert await subject.ids(plain) == greedy_ids(reference(tiny_model), plain.prompt_ids, 12)
        assert re.fullmatch("abcd(ef)?", subject.decode((await subject.assert_moves_unchanged(drafted))[:-1]))
        await subject.assert_moves_unchanged(subject.request("ha ha", frequency_penalty=2.0))


async def test_replies_about_images_equal_generate_also_after_a_migration(tmp_path):
    processor, network = save_family("qwen3_vl", tmp_path)
    pictures = portrait(), on_white()
    expected = [generated(processor, network, [own_turn(picture, "Who?")], 4) for picture in pictures]
    assert expected[0][1] != expected[1][1], "the network must see its images"
    settings = tiny_settings(
        str(tmp_path), {"skip_mm_profiling": True}, context_tokens=256, prefill_tokens=256
    )

    async with serving(settings) as api:
        replies = await asyncio.gather(*(ask(api, [turn(picture, "Who?")], 4) for picture in pictures))
        task = Task(
            prompts=[Chat([turn(pictures[0], "Who?")])], max_tokens=4, delivered_ids=[expected[0][1][:2]]
        )
        [continued] = await (
            await api.service.prepare(changed(task, sampling=Sampling(temperature=0)))
        ).collect()

    assert replies == expected
    assert continued.token_ids == expected[0][1]


@pytest.mark.parametrize("switch", ["", "all"], ids=["read by steps", "read by vLLM"])
async def test_embeddings_are_the_models_own_and_closing_ends_open_work(switch, monkeypatch):
    import torch
    from transformers import AutoModel

    monkeypatch.setattr(status, "_lost", {})
    monkeypatch.setenv(status.SWITCH, switch)
    async with started(vllm_model(MINILM, task="embed")) as subject:
        ids = subject.encode("The forebay holds water.")
        vector = await subject.engine.embed(embed_request(ids))
        assert ("vllm_steps" in subject.engine.hooks.on) == (not switch)
        backlog = [asyncio.create_task(subject.engine.embed(embed_request([n] * 200))) for n in range(64)]
        await asyncio.sleep(0.01)

    mean = (
        AutoModel.from_pretrained(MINILM)(torch.tensor([ids])).last_hidden_state[0].mean(0).detach().numpy()
    )
    assert vector == pytest.approx(mean / np.linalg.norm(mean), abs=1e-4)
    assert isinstance((await asyncio.gather(*backlog, return_exceptions=True))[-1], EngineDied)
