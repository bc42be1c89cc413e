"""The hooks on vLLM's real schedulers and grammar manager, with the test in the model's place."""

import inspect
import re
import threading
import time
from dataclasses import fields

import numpy as np
import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.diffusion_scheduler import DiffusionAsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request as VllmRequest
from vllm.v1.structured_output import StructuredOutputManager

from serve_app.config.model import ModelSettings
from serve_app.core.request import Request
from serve_app.engines.vllm.hooks import HOOKS, Hooks
from serve_app.engines.vllm.hooks.scheduler import install_scheduler
from serve_app.engines.vllm.loading import build_config
from serve_app.engines.vllm.outputs import Progress
from serve_app.engines.vllm.translate import prompt_of, sampling_params
from tests.support.engine_contract import PERSON_GRAMMAR, PHONE, PHONE_GRAMMAR
from tests.support.real_models import tokenizer
from tests.support.tiny_model import END_ID, TURN_END_ID, VOCAB_SIZE, tiny_settings
from tests.support.vision_models import save_family

BLOCKS, BLOCK_TOKENS = 256, 16
REQUEST = Request(model="model", prompt_ids=[70, 71, 72], max_tokens=200)
STATS = next(name for name in inspect.signature(Scheduler).parameters if name.endswith("_stats"))
SPECULATION = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}}


def cache_group():
    sizes = {"block_size": BLOCK_TOKENS, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if not hasattr(specs, "ManagerConfig"):  # vLLM 0.32
        return specs.KVCacheGroupSpec(["layer"], specs.FullAttentionSpec(**sizes))
    manager = specs.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return specs.KVCacheGroup({"layer": specs.AttentionSpec(**sizes)}, manager, BLOCK_TOKENS)


def allowed_by(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


class Core:
    """Drives a scheduler as vLLM's engine core does. Each token is a function of position and mask."""

    def __init__(self, config, scheduler_class):
        self.overlaps = issubclass(scheduler_class, AsyncScheduler)
        config.scheduler_config.async_scheduling = self.overlaps
        config.scheduler_config.scheduler_cls = scheduler_class
        config.scheduler_config.long_prefill_token_threshold = 0  # an earlier test may have left it lowered
        self.hooks = Hooks()
        self.hooks.on = set(HOOKS)
        install_scheduler(config, self.hooks.on)
        config.cache_config.num_gpu_blocks, config.cache_config.block_size = BLOCKS, BLOCK_TOKENS
        config.cache_config.enable_prefix_caching = False
        self.grammars = StructuredOutputManager(config)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=specs.KVCacheConfig(BLOCKS, [], [cache_group()]),
            structured_output_manager=self.grammars,
            block_size=BLOCK_TOKENS,
            **{STATS: True},
        )
        self.made, self.finished = {}, {}
        self.progress = Progress(config.model_config.max_model_len)
        self._in_flight = None

    def add(self, request, **others):
        params = sampling_params(request, VOCAB_SIZE, self.hooks)
        params.update_from_generation_config({"eos_token_id": TURN_END_ID}, END_ID)
        if params.structured_outputs:
            params.structured_outputs._backend = "guidance"
        theirs = VllmRequest(
            str(len(self.made)), prompt_of(request)["prompt_token_ids"], params, None, **others
        )
        self.made[theirs.request_id] = []
        self.grammars.grammar_init(theirs)
        self.scheduler.add_request(theirs)
        return theirs.request_id

    def step(self):
        plan = self.scheduler.schedule()
        positions = {id: self.scheduler.requests[id].num_computed_tokens for id in plan.num_scheduled_tokens}
        # With async scheduling, a step is planned before the one ahead of it has reported.
        self._report()
        masks = self.scheduler.get_grammar_bitmask(plan)
        rows = (
            dict(zip(masks.structured_output_request_ids, masks.grammar_bitmask, strict=True))
            if masks
            else {}
        )
        sampled = [
            [] if self.scheduler.requests[id].is_prefill_chunk else [self._choose(position, rows.get(id))]
            for id, position in positions.items()
            if id in self.scheduler.requests
        ]
        ids = [id for id in positions if id in self.scheduler.requests]
        output = {"req_ids": ids, "sampled_token_ids": sampled}
        if "req_id_to_index" in {field.name for field in fields(ModelRunnerOutput)}:  # vLLM 0.32
            output["req_id_to_index"] = {id: index for index, id in enumerate(ids)}
        output = ModelRunnerOutput(**output)
        self._in_flight = plan, output
        if not self.overlaps:
            self._report()

    def run(self, *ids):
        deadline = time.monotonic() + 60
        while not self.finished.keys() >= set(ids):
            assert time.monotonic() < deadline
            self.step()
        return [self.made[id] for id in ids]

    def _report(self):
        in_flight, self._in_flight = self._in_flight, None
        for batch in self.scheduler.update_from_output(*in_flight).values() if in_flight else ():
            self.progress.record(batch.scheduler_stats, has_output=bool(batch.outputs))
            for output in batch.outputs:
                self.made[output.request_id] += output.new_token_ids
                if output.finished:
                    self.finished[output.request_id] = str(output.finish_reason)

    @staticmethod
    def _choose(position, mask):
        if mask is None:
            return position % 256
        allowed = allowed_by(mask)
        return allowed[position * 7919 % len(allowed)]


@pytest.fixture(scope="module")
def config(tiny_model):
    return build_config(ModelSettings(**tiny_settings(tiny_model, prefill_tokens=1024)))


@pytest.fixture(scope="module")
def words(tiny_model):
    return tokenizer(tiny_model)


@pytest.fixture(scope="module", params=[Scheduler, AsyncScheduler])
def core(config, request):
    core = Core(config, request.param)
    yield core
    core.grammars.clear_backend()


@pytest.mark.parametrize("grammar", [PHONE_GRAMMAR, PERSON_GRAMMAR], ids=["regex", "schema"])
def test_constrained_output_continues_from_every_cut(core, grammar):
    request = replace(REQUEST, grammar=grammar)
    (whole,) = core.run(core.add(request))
    cuts = range(1, len(whole))

    rests = core.run(*(core.add(replace(request, delivered_ids=whole[:cut])) for cut in cuts))

    assert whole[-1] in (END_ID, TURN_END_ID)
    assert rests == [whole[cut:] for cut in cuts]


def test_other_requests_run_while_a_migrated_one_waits_for_its_grammar(core, words):
    compiler_is_free = threading.Event()
    for _ in range(core.grammars.executor._max_workers):
        core.grammars.executor.submit(compiler_is_free.wait, 60)
    delivered = words.encode("Call 55")
    migrated = core.add(replace(REQUEST, grammar=PHONE_GRAMMAR, delivered_ids=delivered))

    (beside,) = core.run(core.add(replace(REQUEST, max_tokens=5)))
    assert (len(beside), core.made[migrated]) == (5, [])

    compiler_is_free.set()
    (rest,) = core.run(migrated)
    assert re.fullmatch(PHONE, words.decode(delivered + rest[:-1]))


def test_steps_are_progress_while_a_prompt_is_computed_and_not_while_it_waits(config):
    core, compiler_is_free = Core(config, Scheduler), threading.Event()
    for _ in range(core.grammars.executor._max_workers):
        core.grammars.executor.submit(compiler_is_free.wait, 60)
    # With two requests vLLM applies the limit, here of less than a block of the cache.
    request = replace(REQUEST, prompt_ids=[80] * 200, grammar=PHONE_GRAMMAR, prefill_step_tokens=8)
    ids = core.add(request), core.add(request)

    for _ in range(20):
        core.step()
    assert core.progress.steps == 0

    compiler_is_free.set()
    while not core.progress.steps:
        core.step()
    for _ in range(20):
        core.step()
    assert (core.progress.steps, [core.made[id] for id in ids]) == (21, [[], []])


def test_delivered_ids_that_break_the_grammar_fail_only_their_request(core, words):
    misfit = core.add(replace(REQUEST, grammar=PHONE_GRAMMAR, delivered_ids=words.encode("no")))
    beside = core.add(replace(REQUEST, max_tokens=5))

    core.run(misfit, beside)

    assert (core.finished[misfit], core.finished[beside]) == ("error", "length")


def test_a_scheduler_that_vllm_chose_for_the_model_is_kept_under_the_hook(config, words):
    core = Core(config, DiffusionAsyncScheduler)
    delivered = words.encode("Call 55")

    (rest,) = core.run(core.add(replace(REQUEST, grammar=PHONE_GRAMMAR, delivered_ids=delivered)))

    assert isinstance(core.scheduler, DiffusionAsyncScheduler)
    assert re.fullmatch(PHONE, words.decode(delivered + rest[:-1]))


@pytest.mark.parametrize("scheduler_class", [Scheduler, AsyncScheduler])
def test_a_preemptible_prompt_is_computed_in_small_steps_and_a_live_one_is_not(config, scheduler_class):
    core = Core(config, scheduler_class)
    core.add(REQUEST)
    core.step()
    core.step()
    preemptible = core.add(replace(REQUEST, prompt_ids=[80] * 200, prefill_step_tokens=16))
    assert core.scheduler.schedule().num_scheduled_tokens[preemptible] == 16
    assert core.scheduler.schedule().num_scheduled_tokens[preemptible] == 16
    live = core.add(replace(REQUEST, prompt_ids=[90] * 100))
    assert core.scheduler.schedule().num_scheduled_tokens[live] == 100


@pytest.mark.parametrize("image_at", [0, 5, 16, 50])
def test_a_preemptible_prompts_steps_never_split_an_image_whose_tokens_attend_to_each_other(gemma, image_at):
    core = Core(gemma, Scheduler)
    core.add(REQUEST)
    core.step()
    span = PlaceholderRange(image_at, 64)
    image = MultiModalFeatureSpec(MultiModalKwargsItem.dummy(), "image", "digest", span)
    preemptible = core.add(
        replace(REQUEST, prompt_ids=[80] * 200, prefill_step_tokens=16), mm_features=[image]
    )

    ends = [0]
    while ends[-1] < 200 and len(ends) < 50:
        core.step()
        ends.append(core.scheduler.requests[preemptible].num_computed_tokens)

    assert [end for end in ends if image_at < end < image_at + 64] == []
    assert ends[-1] == 200
    assert ends[-2] - ends[-3] == 16, "the text after the image is slowed again"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    save_family("gemma3", folder := tmp_path_factory.mktemp("gemma"))
    config = build_config(ModelSettings(**tiny_settings(str(folder), context_tokens=512, prefill_tokens=512)))
    config.scheduler_config.disable_chunked_mm_input = True  # as vLLM sets it on a GPU
    return config


@pytest.mark.parametrize("end_id", [END_ID, TURN_END_ID])
@pytest.mark.parametrize("pattern", ["abc", "abc+"], ids=["complete", "open"])
def test_a_drafted_end_token_leaves_the_grammar_where_it_was(speculating, words, pattern, end_id):
    a, b, c = words.encode("abc")
    request = replace(REQUEST, grammar=LLMatcher.grammar_from_regex(pattern), delivered_ids=[a])
    id = speculating.add(request)
    requests = speculating.scheduler.requests
    while requests[id].structured_output_request.grammar is None:
        time.sleep(0.001)

    def allowed(*drafts):
        """vLLM walks through the drafts for a mask at each, and then rolls the grammar back."""
        masks = speculating.grammars.grammar_bitmask(requests, [id], {id: list(drafts)})
        return [allowed_by(mask) for mask in masks[: len(drafts) or 1]]

    assert allowed(b, c, end_id) == [[b], [c], [c] * (pattern == "abc+") + [END_ID, TURN_END_ID]]
    assert allowed() == [[b]]


@pytest.fixture(scope="module")
def speculating(tiny_model):
    return Core(build_config(ModelSettings(**tiny_settings(tiny_model, SPECULATION))), Scheduler)
