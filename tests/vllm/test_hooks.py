"""Whether the hooks fit the installed vLLM, and what Forebay does when one does not."""

import json
import os
import subprocess
import sys
from functools import reduce
from importlib import import_module

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from serve_app.config.formats import ToolFormat
from serve_app.config.model import ModelSettings
from serve_app.core import hooks as status
from serve_app.core.errors import GenerationFailed, InvalidRequest
from serve_app.core.gpus import Footprint
from serve_app.core.prompt import Choice, Ebnf, JsonSchema, Regex
from serve_app.core.request import Request, Sampling
from serve_app.engines.vllm import loading
from serve_app.engines.vllm.hooks import HOOKS, Hooks, head_start, misfit
from serve_app.engines.vllm.loading import build_config
from serve_app.engines.vllm.translate import as_lark, sampling_params
from serve_app.gateway.text.constraints.shape import ReplyShape, write_shape
from tests.support.constraint_contract import SCHEMAS
from tests.support.real_models import ON_GPU, started, tokenizer
from tests.support.tiny_model import END_ID, VOCAB_SIZE, tiny_settings
from tests.support.vision_models import save_family


@pytest.fixture(autouse=True)
def nothing_lost_yet(monkeypatch):
    monkeypatch.setattr(status, "_lost", {})


def hooks_for(folder, vllm=None, **settings):
    build_config(ModelSettings(**tiny_settings(folder, vllm, **settings)), hooks := Hooks())
    return hooks


@pytest.mark.parametrize("name", HOOKS)
def test_the_installed_vllm_has_all_that_a_hook_needs(name):
    assert misfit(name) is None


@pytest.mark.parametrize("name", [name for name, hook in HOOKS.items() if hook.needs])
def test_a_hook_names_what_it_misses(name, monkeypatch):
    target = HOOKS[name].needs[0].split()[0]
    module, path = target.split(":")
    *owners, last = path.split(".")
    owner = reduce(getattr, owners, import_module(module))
    for holder in getattr(owner, "__mro__", [owner]):
        if last in vars(holder):
            monkeypatch.delattr(holder, last)

    assert misfit(name) == f"This vLLM has no {target}."


def test_the_switch_turns_off_the_hooks_for_speed_and_no_others(tiny_model, monkeypatch):
    usual = hooks_for(tiny_model).on
    monkeypatch.setenv(status.SWITCH, "all")

    off = usual - hooks_for(tiny_model).on

    assert off == {"vllm_steps", "vllm_head_start", "vllm_prefill_limit"}
    assert off == {hook.name for hook in status.lost_hooks()}


@pytest.mark.parametrize(
    ("vllm", "name"),
    [
        ({"disable_log_stats": False}, "vllm_steps"),
        ({"worker_extension_cls": "collections.OrderedDict"}, "vllm_input_embeddings"),
    ],
)
def test_an_argument_that_rules_a_hook_out_is_named(tiny_model, vllm, name):
    assert next(iter(vllm)) in hooks_for(tiny_model, vllm).lost[name]


def test_penalties_never_restart_in_silence_beside_speculation(tiny_model):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    config = build_config(
        ModelSettings(**tiny_settings(tiny_model, {"speculative_config": ngram})), hooks := Hooks()
    )
    if getattr(config, "use_v2_model_runner", True):
        pytest.skip("the V2 runner continues them")
    moved = Request(
        model="",
        prompt_ids=[1],
        max_tokens=4,
        delivered_ids=[2],
        sampling=Sampling(presence_penalty=1.0),
    )

    with pytest.raises(GenerationFailed, match=r"presence_penalty.*cannot be continued.*speculative"):
        sampling_params(moved, VOCAB_SIZE, hooks)


@pytest.mark.skipif(ON_GPU, reason="a GPU takes them")
def test_the_cpu_build_refuses_images_whose_tokens_attend_to_each_other(tmp_path):
    save_family("gemma3", tmp_path)
    hooks = hooks_for(str(tmp_path), context_tokens=512, prefill_tokens=512)

    with pytest.raises(InvalidRequest, match=r"Images are refused.*CPU build"):
        hooks.require("vllm_images", "messages")


async def test_a_hook_that_fails_its_trial_is_left_out_of_a_new_start(tiny_model, monkeypatch):
    """As if vLLM had kept every name, and stopped heeding them."""
    monkeypatch.setattr(loading, "install_scheduler", lambda config, hooks: None)

    async with started(tiny_settings(tiny_model)) as subject:
        ids = await subject.ids(subject.request(grammar=LLMatcher.grammar_from_regex("yes")))

    assert ids == [*subject.encode("yes"), END_ID]
    assert {hook.name: hook.reason for hook in status.lost_hooks()} == dict.fromkeys(
        ("vllm_grammars", "vllm_resume_constraints", "vllm_resume_penalties"),
        "Its trial at the start gave a wrong answer.",
    )


@pytest.mark.parametrize(
    "answer",
    [
        *map(JsonSchema, SCHEMAS.values()),
        Regex(r'a/"@answer \d{2}'),
        Choice(["@answer", 'b"/']),
        Ebnf('start: "(" item ")"\nitem: /[a-c]/ | start'),
    ],
)
def test_a_gateways_grammar_allows_the_same_in_vllms_own_notation(tiny_model, answer):
    function = {"name": "@answer", "parameters": {"properties": {"a/@answer": {"type": "boolean"}}}}
    form = ToolFormat(call="<call>{json}</call>")
    shape = ReplyShape(tool_format=form, functions=[function], held=["@answer"], answer=answer)
    grammar, words = write_shape(shape, {}, []), from_tokenizer(tokenizer(tiny_model))
    assert len(json.loads(grammar)["grammars"]) == 2

    for stride in (1, 7, 7919):
        ours, theirs = LLMatcher(words, grammar), LLMatcher(words, as_lark(grammar))
        for position in range(60):
            mask = ours.compute_logit_bias()
            assert mask == theirs.compute_logit_bias()
            allowed = [token_id for token_id, allows in enumerate(mask) if allows]
            token_id = allowed[(position + 1) * stride % len(allowed)]
            if token_id == END_ID:
                break
            assert ours.consume_token(token_id) and theirs.consume_token(token_id)


def test_an_inspection_runs_in_another_process_and_its_error_comes_back():
    assert head_start._run_forked(lambda: os.getpid()) != os.getpid()
    with pytest.raises(ZeroDivisionError):
        head_start._run_forked(lambda: 1 / 0)


def test_a_granted_share_reaches_vllm_and_a_refused_sleep_mode_steps_aside(tiny_model):
    model = ModelSettings(model=tiny_model, gpus_per_replica=1, vllm={"enforce_eager": True})
    granted = Footprint(share=0.3, usable_share=0.25, kv_bytes=2**28, sleeps=True)

    config = build_config(model, footprint=granted)

    assert config.cache_config.gpu_memory_utilization == 0.25
    assert config.cache_config.kv_cache_memory_bytes == 2**28
    assert config.model_config.enable_sleep_mode == ON_GPU
    assert ("vllm_sleep" in {hook.name for hook in status.lost_hooks()}) != ON_GPU


def test_a_worker_that_has_vllm_forks_its_engine_core_with_no_second_import():
    program = """
import sys
from serve_app.config.model import ModelSettings
from serve_app.engines import prepare_process
from serve_app.engines.vllm.hooks import head_start, preload
sys.mark = "inherited"
prepare_process(model := ModelSettings(model="any"))
head_start.start_fork_server(model)
assert head_start._run_forked(lambda: sys.mark) == "inherited"
"""
    environment = {name: value for name, value in os.environ.items() if "MULTIPROC_METHOD" not in name}

    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=300)
