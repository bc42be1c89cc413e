"""What every engine promises. A test module subclasses these and supplies a `subject` fixture."""

import asyncio
import json
import re
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from serve_app.core.engine import Capacity, Engine
from serve_app.core.errors import EngineDied, GenerationFailed, InvalidRequest
from serve_app.core.request import EmbedRequest, Request, Sampling

STORY = "Once upon a time, there was a"
CHANT = "one two one two one two one two"
PHONE = r"Call \d{3}-\d{4} now"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"enum": ["Ada", "Alan"]},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
PHONE_GRAMMAR = LLMatcher.grammar_from_regex(PHONE)
PERSON_GRAMMAR = LLMatcher.grammar_from_json_schema(PERSON, defaults={"whitespace_flexible": False})


@dataclass
class Subject:
    """A started engine, and its model's tokenizer."""

    engine: Engine
    capacity: Capacity
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    eos_id: int

    def request(self, prompt=STORY, max_tokens=6, grammar=None, **sampling):
        return Request(
            model="model",
            prompt_ids=self.encode(prompt),
            max_tokens=max_tokens,
            sampling=Sampling(**{"temperature": 0, **sampling}),
            grammar=grammar,
        )

    async def events(self, request):
        return [event async for event in self.engine.generate(request)]

    async def ids(self, request):
        return [token_id for event in await self.events(request) for token_id in event.token_ids]

    async def all_ids(self, *requests):
        return await asyncio.gather(*map(self.ids, requests))

    async def assert_moves_unchanged(self, request, every=1):
        whole = await self.ids(request)
        cuts = range(len(whole) - 1, 0, -every)
        rests = await self.all_ids(*(replace(request, delivered_ids=whole[:cut]) for cut in cuts))
        assert [whole[:cut] + rest for cut, rest in zip(cuts, rests, strict=True)] == [whole] * len(cuts)
        return whole

    async def idle(self):
        async with asyncio.timeout(60):
            while self.engine.stats().kv_used_tokens:
                await asyncio.sleep(0.005)


@pytest.mark.asyncio(loop_scope="module")
class EngineContract:
    async def test_capacity_is_real(self, subject):
        assert min(subject.capacity.slots, subject.capacity.kv_tokens, subject.capacity.prefill_tokens) > 0
        assert subject.engine.stats().alive
        assert subject.engine.stats().steps > 0, "start() warms up"

    @pytest.mark.parametrize("keep_weights", [True, False])
    async def test_a_wake_brings_back_the_same_model_with_an_empty_cache(self, subject, keep_weights):
        request = subject.request(STORY * 20, max_tokens=3)
        before, steps = await subject.ids(request), subject.engine.stats().steps

        await subject.engine.sleep(keep_weights=keep_weights)
        with pytest.raises(EngineDied, match="slept"):
            await subject.ids(request)
        assert subject.engine.stats().alive
        await subject.engine.wake()

        events = await subject.events(request)
        assert [token_id for event in events for token_id in event.token_ids] == before
        assert not events[0].cached_tokens
        assert subject.engine.stats().steps > steps

    async def test_a_sleep_cuts_no_stream(self, subject):
        async with aclosing(
            subject.engine.generate(subject.request(max_tokens=900, ignore_eos=True))
        ) as long:
            await anext(long)
            with pytest.raises(EngineDied, match="held work"):
                await subject.engine.sleep(keep_weights=True)
            assert (await anext(long)).token_ids

    async def test_only_the_last_event_finishes(self, subject):
        events = await subject.events(subject.request(max_tokens=4))

        assert [event.finish for event in events] == [None] * (len(events) - 1) + ["length"]
        assert sum(len(event.token_ids) for event in events) == 4
        assert not any(event.logprobs or event.prompt_logprobs for event in events)

    async def test_a_request_is_the_same_alone_and_in_an_overfull_batch(self, subject):
        alone = await subject.ids(subject.request(max_tokens=4))
        crowd = [subject.request(f"{n} is", max_tokens=1 + n % 3) for n in range(subject.capacity.slots + 1)]

        together, *others = await subject.all_ids(subject.request(max_tokens=4), *crowd)

        assert together == alone
        assert all(0 < len(ids) <= request.max_tokens for ids, request in zip(others, crowd, strict=True))

    async def test_a_request_joins_and_leaves_while_another_runs(self, subject):
        async with aclosing(
            subject.engine.generate(subject.request(max_tokens=900, ignore_eos=True))
        ) as long:
            await anext(long)
            assert len(await subject.ids(subject.request(CHANT, max_tokens=2))) == 2
            assert subject.engine.stats().kv_used_tokens > 0

    async def test_closing_a_stream_frees_the_cache(self, subject):
        before = subject.engine.stats().steps
        async with aclosing(
            subject.engine.generate(subject.request(max_tokens=900, ignore_eos=True))
        ) as long:
            await anext(long)

        await subject.idle()

        assert subject.engine.stats().steps - before < 450

    async def test_steps_rise_during_a_long_prefill(self, subject):
        await subject.idle()
        before = subject.engine.stats().steps
        prompt_ids = [50 + n * 7 % 199 for n in range(2 * subject.capacity.prefill_tokens + 1)]

        await subject.ids(
            replace(subject.request(max_tokens=1, temperature=1.0, seed=1), prompt_ids=prompt_ids)
        )

        assert subject.engine.stats().steps - before >= 3

    async def test_the_end_token_stops_unless_held_back_or_ignored(self, subject):
        eos, eager = subject.eos_id, {"logit_bias": {subject.eos_id: 100.0}, "max_tokens": 4}

        events = await subject.events(subject.request(**eager))
        held, ignored = await subject.all_ids(
            subject.request(min_tokens=2, **eager), subject.request(ignore_eos=True, **eager)
        )

        assert [(event.token_ids, event.finish) for event in events] == [([eos], "stop")]
        assert [token_id == eos for token_id in held] == [False, False, True]
        assert ignored == [eos] * 4

    async def test_a_stop_token_is_the_last_id(self, subject):
        free = await subject.ids(subject.request(max_tokens=3))

        events = await subject.events(subject.request(stop_token_ids=(free[2],)))

        assert [id for event in events for id in event.token_ids] == free[: free.index(free[2]) + 1]
        assert events[-1].finish == "stop"

    async def test_logprobs_come_one_a_token(self, subject):
        request = subject.request(max_tokens=3, logprobs=2, prompt_logprobs=1)

        first, *later = events = await subject.events(request)

        assert len(first.prompt_logprobs) == len(request.prompt_ids) - 1
        assert all(
            len(entry.top) == 1 and entry.logprob <= entry.top[0][1] for entry in first.prompt_logprobs
        )
        assert not any(event.prompt_logprobs for event in later)
        for event in events:
            for token_id, entry in zip(event.token_ids, event.logprobs, strict=True):
                best, second = entry.top
                assert best == (token_id, entry.logprob)
                assert 0 >= best[1] >= second[1]

    async def test_listed_tokens_are_scored_and_a_neighbour_keeps_the_likeliest(self, subject):
        plain = subject.request(max_tokens=8, logprobs=3, ignore_eos=True)
        listing = subject.request(max_tokens=8, logprobs=0, logprob_token_ids=(70, 0), ignore_eos=True)

        def alternatives(events):
            return [[token_id for token_id, _ in entry.top] for event in events for entry in event.logprobs]

        alone = await subject.events(plain)
        beside, listed = await asyncio.gather(subject.events(plain), subject.events(listing))

        assert alternatives(beside) == alternatives(alone)
        assert list(map(set, alternatives(listed))) == [{70, 0, best} for best, *_ in alternatives(alone)]

    async def test_a_moved_stream_repeats_no_prompt_logprobs(self, subject):
        request = replace(subject.request(max_tokens=2, logprobs=0, prompt_logprobs=0), delivered_ids=[70])

        (event,) = await subject.events(request)

        assert event.prompt_logprobs is None
        assert [entry.top for entry in event.logprobs] == [[]]

    async def test_a_seed_repeats(self, subject):
        request = subject.request(temperature=1.0, seed=2**63 - 1)

        first, second = await subject.all_ids(request, request)

        assert first == second

    async def test_greedy_text_moves_unchanged(self, subject):
        assert len(await subject.assert_moves_unchanged(subject.request())) == 6

    async def test_a_regex_holds_and_moves_unchanged(self, subject):
        whole = await subject.assert_moves_unchanged(subject.request(max_tokens=40, grammar=PHONE_GRAMMAR), 2)

        assert whole[-1] == subject.eos_id
        assert re.fullmatch(PHONE, subject.decode(whole[:-1]))

    async def test_a_schema_holds_and_moves_unchanged(self, subject):
        whole = await subject.assert_moves_unchanged(
            subject.request(max_tokens=40, grammar=PERSON_GRAMMAR), 2
        )

        assert json.loads(subject.decode(whole[:-1])).keys() == {"name", "age"}

    async def test_min_tokens_counts_delivered_ids(self, subject):
        request = subject.request(min_tokens=3, logit_bias={subject.eos_id: 100.0})

        assert len(await subject.assert_moves_unchanged(request)) == 4

    async def test_bad_words_and_allowed_tokens_hold_across_a_migration(self, subject):
        (a,), (b,) = subject.encode("a"), subject.encode("b")
        rules = {"allowed_token_ids": (a, b), "bad_word_ids": ((a, a, a),), "logit_bias": {a: 100.0}}

        assert await subject.assert_moves_unchanged(subject.request(**rules)) == [a, a, b, a, a, b]

    async def test_a_complete_grammar_outranks_min_tokens(self, subject):
        ids = await subject.ids(subject.request(grammar=LLMatcher.grammar_from_regex("a"), min_tokens=5))

        assert ids == [*subject.encode("a"), subject.eos_id]

    async def test_a_bad_grammar_fails_only_its_request(self, subject):
        broken = subject.request(grammar=LLMatcher.grammar_from_regex("(unclosed"))
        misfit = replace(subject.request(grammar=PHONE_GRAMMAR), delivered_ids=subject.encode("x"))

        *errors, beside = await asyncio.gather(
            *map(subject.ids, (broken, misfit, subject.request(max_tokens=2))), return_exceptions=True
        )

        assert all(isinstance(error, InvalidRequest | GenerationFailed) for error in errors)
        assert len(beside) == 2

    async def test_input_mean_depends_on_the_tokens_and_not_their_order(self, subject):
        def mean(ids):
            request = EmbedRequest(model="model", prompt_ids=ids, method="input_mean")
            return subject.engine.embed(request)

        assert await mean([70, 71, 71]) == pytest.approx(await mean([71, 71, 70]), abs=1e-5)
        assert await mean([70, 71, 71]) != pytest.approx(await mean([70, 71]), abs=1e-5)


@pytest.mark.asyncio(loop_scope="module")
class RealModelContract(EngineContract):
    """What only an engine with probabilities can show."""

    async def test_each_truncation_at_its_tightest_is_greedy(self, subject):
        cuts = [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}]

        greedy, *others = await subject.all_ids(
            subject.request(), *(subject.request(temperature=1.5, **cut) for cut in cuts)
        )

        assert others == [greedy] * len(cuts)

    async def test_seeds_differ(self, subject):
        replies = await subject.all_ids(*(subject.request(temperature=1.0, seed=seed) for seed in range(4)))

        assert len(set(map(tuple, replies))) > 1

    async def test_a_seeded_stream_moves_unchanged(self, subject):
        request = subject.request(max_tokens=8, temperature=1.2, top_p=0.95, seed=7, ignore_eos=True)

        assert len(await subject.assert_moves_unchanged(request)) == 8

    @pytest.mark.parametrize(
        "penalties",
        [
            {"frequency_penalty": 2.0},
            {"presence_penalty": 2.0},
            {"repetition_penalty": 2.0},
            {"frequency_penalty": 1.0, "presence_penalty": 1.0, "repetition_penalty": 1.02},
        ],
        ids="+".join,
    )
    async def test_penalties_bite_and_move_unchanged(self, subject, penalties):
        plain = await subject.ids(subject.request("ha ha", max_tokens=9))

        whole = await subject.assert_moves_unchanged(subject.request("ha ha", max_tokens=9, **penalties))

        assert whole != plain

    async def test_a_grammar_outranks_ignore_eos(self, subject):
        ids = await subject.ids(subject.request(grammar=LLMatcher.grammar_from_regex("a"), ignore_eos=True))

        assert ids == [*subject.encode("a"), subject.eos_id]

    async def test_extreme_settings_harm_nobody(self, subject):
        extremes = [
            {"temperature": 1e-30},
            {"temperature": 2.0, "top_k": 2**62, "seed": -(2**63)},
            {"temperature": 1.0, "top_p": 1e-30, "repetition_penalty": 1e6},
            {"logprobs": 20, "grammar": PHONE_GRAMMAR},
        ]

        replies = await subject.all_ids(*(subject.request(max_tokens=2, **extreme) for extreme in extremes))

        assert all(replies)

    @pytest.mark.parametrize(
        "change",
        [
            {"prompt_ids": []},
            {"prompt_ids": [-1]},
            {"delivered_ids": [9_999_999]},
            {"sampling": Sampling(logit_bias={9_999_999: 1.0})},
            {"max_tokens": 9_999_999},
        ],
    )
    async def test_a_request_that_cannot_run_is_refused(self, subject, change):
        with pytest.raises(InvalidRequest):
            await subject.ids(replace(subject.request(), **change))

        assert subject.engine.stats().alive


async def assert_death_reaches_everyone(subject, die):
    """After `await die()`, the open stream and any later request get `EngineDied`."""
    async with aclosing(subject.engine.generate(subject.request(max_tokens=900, ignore_eos=True))) as long:
        await anext(long)
        await die()
        with pytest.raises(EngineDied):
            async for _ in long:
                pass

    assert not subject.engine.stats().alive
    with pytest.raises(EngineDied):
        await subject.ids(subject.request())
