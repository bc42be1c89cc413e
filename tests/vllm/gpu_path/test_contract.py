"""The engine contract on vLLM's V2 model runner with async scheduling, with every hook and with none."""

import asyncio
import re
from dataclasses import replace as changed
from pathlib import Path

import pytest
import pytest_asyncio
import torch
from llguidance import LLMatcher
from msgspec.structs import replace

from serve_app.core import hooks as status
from serve_app.core.adapters import Adapter
from serve_app.core.errors import AdapterRefused, GenerationFailed, InvalidRequest
from serve_app.engines.vllm.hooks import HOOKS
from tests.support.adapters import make_adapter, with_peft
from tests.support.engine_contract import (
    PERSON_GRAMMAR,
    PHONE,
    PHONE_GRAMMAR,
    RealModelContract,
    assert_death_reaches_everyone,
)
from tests.support.real_models import ON_GPU, embed_request, greedy_ids, reference, started
from tests.support.tiny_model import END_ID, TURN_END_ID, tiny_settings

pytestmark = pytest.mark.asyncio(loop_scope="module")
ENDS = END_ID, TURN_END_ID


@pytest.fixture(scope="module")
def adapter_folder(tiny_model, tmp_path_factory):
    return Path(make_adapter(tiny_model, tmp_path_factory.mktemp("adapter"), seed=0))


async def tokens_and_logprobs(subject, request):
    events = await subject.events(request)
    return [pair for event in events for pair in zip(event.token_ids, event.logprobs, strict=True)]


async def assert_moves_at_every_cut(subject, request):
    whole = await tokens_and_logprobs(subject, request)
    ids, cuts = [token_id for token_id, _ in whole], range(1, len(whole))
    moved = (tokens_and_logprobs(subject, replace(request, delivered_ids=ids[:cut])) for cut in cuts)
    for cut, rest in zip(cuts, await asyncio.gather(*moved), strict=True):
        assert [token_id for token_id, _ in rest] == ids[cut:]
        for (_, entry), (_, expected) in zip(rest, whole[cut:], strict=True):
            assert entry.logprob == pytest.approx(expected.logprob, abs=1e-3)
            assert dict(entry.top) == pytest.approx(dict(expected.top), abs=1e-3)
    return ids


class GpuPathContract(RealModelContract):
    async def test_this_is_the_gpus_path(self, subject):
        config = subject.engine.llm.vllm_config

        assert config.scheduler_config.async_scheduling
        assert getattr(config, "use_v2_model_runner", True)

    async def test_text_and_logprobs_are_the_models_own(self, subject, tiny_model):
        request = subject.request("The river runs to the sea. " * 5, logprobs=0, prompt_logprobs=0)
        expected_ids = greedy_ids(reference(tiny_model), request.prompt_ids, 6)
        whole = request.prompt_ids + expected_ids
        table = reference(tiny_model)(torch.tensor([whole])).logits[0].log_softmax(-1)

        events = await subject.events(request)

        entries = events[0].prompt_logprobs + [entry for event in events for entry in event.logprobs]
        assert [token_id for event in events for token_id in event.token_ids] == expected_ids
        assert [entry.logprob for entry in entries] == pytest.approx(
            [table[at, token_id].item() for at, token_id in enumerate(whole[1:])], abs=1e-3
        )

    async def test_a_seeded_stream_with_logprobs_moves_at_every_cut(self, subject):
        sampling = {"temperature": 1.0, "seed": 3, "repetition_penalty": 1.3, "min_tokens": 8, "logprobs": 2}

        assert len(await assert_moves_at_every_cut(subject, subject.request(max_tokens=8, **sampling))) == 8

    async def test_a_prefix_that_is_found_in_the_cache_is_counted(self, subject):
        request = subject.request("A pool ahead of the turbines. " * 10, max_tokens=1)

        (first,), (second,) = await subject.events(request), await subject.events(request)

        assert first.cached_tokens == 0
        assert 256 <= second.cached_tokens < len(request.prompt_ids)
        assert subject.engine.stats().prefix_hit_tokens >= 256

    async def test_a_crowd_of_cancelled_requests_leaves_nothing_behind(self, subject):
        requests = [
            subject.request(max_tokens=900, ignore_eos=True, logprobs=n % 2 or None) for n in range(8)
        ]
        tasks = [asyncio.create_task(subject.ids(request)) for request in requests]
        for task in tasks:
            await asyncio.sleep(0)
            task.cancel()

        await subject.ids(subject.request(max_tokens=2))
        await subject.idle()

        assert subject.engine.llm.get_num_unfinished_requests() == 0


async def assert_sigterm_lets_streams_migrate(subject):
    async def terminate():
        subject.engine.vllm.processes[0].terminate()

    await assert_death_reaches_everyone(subject, terminate)


class TestWithHooks(GpuPathContract):
    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def subject(cls, tiny_model):
        probe = {"worker_extension_cls": "tests.support.vllm_probe.MemoryProbe"}
        async with started(tiny_settings(tiny_model, probe, lora=True)) as subject:
            yield subject

    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def adapter(cls, subject, adapter_folder):
        await subject.engine.load_adapter("tuned", adapter_folder)
        return Adapter(name="tuned", digest="tuned", path=str(adapter_folder))

    async def test_every_hook_fits(self, subject):
        older = {"vllm_cache_groups", "vllm_listed_logprobs", "vllm_cpu_worker"}
        unused = [] if ON_GPU else ["vllm_reload"]

        assert subject.engine.hooks.on == HOOKS.keys() - older - {"vllm_images", "vllm_audio", *unused}

    async def test_a_wake_loads_the_weights_and_adapters_that_a_sleep_dropped(self, subject, adapter):
        engine, request = subject.engine, subject.request(max_tokens=3)
        requests = request, replace(request, adapter=adapter)
        before, checksums = (
            await subject.all_ids(*requests),
            await engine.llm.collective_rpc("weights_checksum"),
        )

        await engine.sleep(keep_weights=False)
        if not ON_GPU:
            await engine.llm.collective_rpc("spoil_weights")
            assert await engine.llm.collective_rpc("weights_checksum") != checksums
        await engine.wake()

        assert await subject.all_ids(*requests) == before

    async def test_an_adapter_beside_the_base_model_equals_peft(
        self, subject, adapter, adapter_folder, tiny_model
    ):
        request, network = subject.request(), reference(tiny_model)
        with with_peft(network, adapter_folder) as tuned:
            expected = greedy_ids(tuned, request.prompt_ids, 6)

        adapted, plain = await subject.all_ids(replace(request, adapter=adapter), request)

        assert adapted == expected
        assert adapted != plain == greedy_ids(network, request.prompt_ids, 6)

    async def test_an_adapter_for_another_model_is_refused(self, subject, tiny_model, tmp_path):
        from transformers import AutoConfig, AutoModelForCausalLM

        narrow = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny_model, hidden_size=32))

        with pytest.raises(AdapterRefused, match="another base model"):
            await subject.engine.load_adapter("narrow", Path(make_adapter(tiny_model, tmp_path, 0, narrow)))

    @pytest.mark.parametrize("logprobs", [None, 2], ids=["plain", "logprobs"])
    async def test_everything_at_once_moves_at_every_cut(self, subject, adapter, logprobs):
        pattern = "[ab]{6}-[0-9]{3}"
        penalties = {"frequency_penalty": 1.0, "presence_penalty": 0.5, "repetition_penalty": 1.1}
        request = subject.request(
            max_tokens=20,
            grammar=LLMatcher.grammar_from_regex(pattern),
            temperature=0.7,
            seed=5,
            logprobs=logprobs,
            **penalties,
        )
        request = replace(request, adapter=adapter)

        ids = await (
            assert_moves_at_every_cut(subject, request)
            if logprobs
            else subject.assert_moves_unchanged(request)
        )

        assert re.fullmatch(pattern, subject.decode(ids[:-1]))
        assert ids[-1] in ENDS

    async def test_a_constraint_ends_at_the_models_second_end_token(self, subject):
        request = subject.request(grammar=LLMatcher.grammar_from_regex("a+"), logit_bias={TURN_END_ID: 100.0})

        assert await subject.ids(request) == [*subject.encode("a"), TURN_END_ID]

    async def test_sigterm_lets_streams_migrate(self, subject):
        """It comes last, as it ends the engine."""
        await assert_sigterm_lets_streams_migrate(subject)


class TestWithoutHooks(GpuPathContract):
    """What needs a hook must be refused by name. These tests stand in for the contract's own."""

    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def subject(cls, tiny_model):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(status, "_lost", {})
            for name, hook in HOOKS.items():
                patch.setitem(HOOKS, name, changed(hook, needs=("vllm:Gone",)))
            async with started(tiny_settings(tiny_model, lora=True)) as subject:
                yield subject

    async def cannot_move(self, subject, request, what):
        """It runs from its start, and says why it cannot go on from its middle."""
        whole = await subject.ids(request)
        for cut in range(1, len(whole)):
            with pytest.raises(GenerationFailed, match=f"{what}.* cannot be continued.*vllm:Gone"):
                await subject.ids(replace(request, delivered_ids=whole[:cut]))
        return whole

    async def test_the_status_says_what_is_lost(self, subject):
        lost = {hook.name: hook for hook in status.lost_hooks()}

        assert subject.engine.hooks.on == set()
        assert subject.engine.llm.vllm_config.scheduler_config.scheduler_cls is None
        assert lost.keys() == subject.engine.hooks.lost.keys() > {"vllm_steps", "vllm_grammars"}
        assert lost["vllm_adapters"].effect == "Adapters are refused."

    async def test_a_regex_holds_and_moves_unchanged(self, subject):
        whole = await self.cannot_move(
            subject, subject.request(max_tokens=40, grammar=PHONE_GRAMMAR), "constraint"
        )

        assert re.fullmatch(PHONE, subject.decode(whole[:-1]))

    async def test_a_schema_holds_and_moves_unchanged(self, subject):
        whole = await self.cannot_move(
            subject, subject.request(max_tokens=40, grammar=PERSON_GRAMMAR), "constraint"
        )

        assert re.fullmatch(r'{"name":"(Ada|Alan)","age":\d\d?}', subject.decode(whole[:-1]))

    @pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty"])
    async def test_penalties_bite_and_move_unchanged(self, subject, name):
        plain = await subject.ids(subject.request("ha ha", max_tokens=9))

        assert (
            await self.cannot_move(subject, subject.request("ha ha", max_tokens=9, **{name: 2.0}), name)
            != plain
        )

    async def test_bad_words_and_allowed_tokens_hold_across_a_migration(self, subject):
        assert await subject.assert_moves_unchanged(subject.request(allowed_token_ids=(70,))) == [70] * 6
        with pytest.raises(InvalidRequest, match="bad_words is refused"):
            await subject.ids(subject.request(bad_word_ids=((70,),)))

    async def test_input_mean_depends_on_the_tokens_and_not_their_order(self, subject):
        with pytest.raises(InvalidRequest, match="input embeddings is refused"):
            await subject.engine.embed(embed_request([70], "input_mean"))

    async def test_a_wake_brings_back_the_same_model_with_an_empty_cache(self, subject):
        """To drop the weights takes a hook."""
        await super().test_a_wake_brings_back_the_same_model_with_an_empty_cache(subject, keep_weights=True)

    async def test_adapters_are_refused(self, subject, adapter_folder):
        with pytest.raises(AdapterRefused, match=r"refuses all adapters.*vllm:Gone"):
            await subject.engine.load_adapter("tuned", adapter_folder)

    async def test_sigterm_lets_streams_migrate(self, subject):
        """It comes last, as it ends the engine."""
        await assert_sigterm_lets_streams_migrate(subject)
