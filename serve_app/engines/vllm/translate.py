"""Forebay's requests in vLLM's terms."""

import json
import re
from collections.abc import Iterator
from typing import Any

from vllm import PoolingParams, SamplingParams, envs
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from serve_app.core.errors import GenerationFailed, InvalidRequest
from serve_app.core.request import OPTIONS, PLAIN, EmbedRequest, Request, Sampling
from serve_app.engines.checks import check_options
from serve_app.engines.vllm.hooks import Hooks
from serve_app.engines.vllm.hooks.scheduler import PENALISED, REPLAYED, STEP_TOKENS

# Above these, the V2 model runner raises inside the worker, which ends the engine.
_MOST_BIASED_TOKENS = 1024
_MOST_HELD_BACK_TOKENS = 100  # of 128, with room for the model's own end tokens
# An option of `Sampling` that vLLM has under the same name is passed on with no code here.
_SAME_NAMES = OPTIONS.keys() & SamplingParams.__struct_fields__
_APPLIED = {*_SAME_NAMES}  # with any that `sampling_params` translates
# In Lark: a string, a special token, a regex, or else a reference to another grammar.
_REFERENCE = re.compile(r'"(?:\\.|[^"\\])*"|<[^<>\s]+>|/(?:\\.|[^/\\])+/|@(\w+)')


def prompt_of(request: Request | EmbedRequest) -> Any:
    delivered_ids = request.delivered_ids if isinstance(request, Request) else []
    return tokens_input(request.prompt_ids + delivered_ids, cache_salt=request.cache_salt)


def pooling_params(request: EmbedRequest) -> Any:
    if request.method != "score":
        return PoolingParams(task="embed", use_activation=None if request.normalizes else False)
    types = None if request.second_text_at is None else {"compressed_token_type_ids": request.second_text_at}
    return PoolingParams(task="classify", use_activation=False, extra_kwargs=types)


def check_sampling(sampling: Sampling, config: Any, hooks: Hooks) -> None:
    """Refuse what vLLM would ignore, get wrong, or die of."""
    check_options(sampling, _APPLIED, "vllm")
    if sampling.logprob_token_ids:
        hooks.require("vllm_listed_logprobs", "logprob_token_ids")
        if config.speculative_config:
            raise InvalidRequest(
                "'logprob_token_ids' cannot go with this model's speculative decoding.", "logprob_token_ids"
            )
    if sampling.seed is not None:
        hooks.require("vllm_cpu_worker", "seed")
    if sampling.temperature and config.speculative_config:
        hooks.require("vllm_cpu_worker", "temperature")
    if sampling.prompt_logprobs is not None and config.cache_config.kv_sharing_fast_prefill:
        raise InvalidRequest(
            "Prompt logprobs are wrong with 'vllm.kv_sharing_fast_prefill'.", "prompt_logprobs"
        )
    if config.model_config.is_diffusion:
        for name in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
            if getattr(sampling, name) != getattr(PLAIN, name):
                raise InvalidRequest(f"A diffusion model cannot apply {name}. Leave it out.", name)
    if (count := len(sampling.logit_bias)) > _MOST_BIASED_TOKENS:
        raise InvalidRequest(
            f"logit_bias has {count} tokens. Use at most {_MOST_BIASED_TOKENS}.", "logit_bias"
        )
    if sampling.min_tokens and (count := len(set(sampling.stop_token_ids))) > _MOST_HELD_BACK_TOKENS:
        raise InvalidRequest(
            f"stop_token_ids has {count} tokens. With min_tokens, use at most {_MOST_HELD_BACK_TOKENS}.",
            "stop_token_ids",
        )
    if not sampling.bad_word_ids:
        return
    hooks.require("vllm_bad_words", "bad_words")
    words, tokens = len(sampling.bad_word_ids), sum(map(len, sampling.bad_word_ids))
    if words > envs.VLLM_MAX_NUM_BAD_WORDS or tokens > envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS:
        raise InvalidRequest(
            f"bad_words makes {words} spellings of {tokens} tokens in all. Use at most "
            f"{envs.VLLM_MAX_NUM_BAD_WORDS} (VLLM_MAX_NUM_BAD_WORDS) and "
            f"{envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS} (VLLM_MAX_BAD_WORDS_TOTAL_TOKENS).",
            "bad_words",
        )


def sampling_params(request: Request, vocab_size: int, hooks: Hooks) -> Any:
    """Delivered ids ride at the end of the prompt, and count towards the limits."""
    sampling, delivered, grammar = request.sampling, len(request.delivered_ids), request.grammar
    bad_words = list(map(list, sampling.bad_word_ids))
    options = {name: getattr(sampling, name) for name in _SAME_NAMES}
    options.update(
        min_tokens=max(0, min(sampling.min_tokens, request.max_tokens) - delivered),
        top_k=sampling.top_k if sampling.top_k < vocab_size else 0,
        logit_bias=dict(sampling.logit_bias) or None,
        # After a grammar's end no token is valid, so `ignore_eos` cannot apply.
        ignore_eos=sampling.ignore_eos and grammar is None,
        stop_token_ids=list(sampling.stop_token_ids),
        allowed_token_ids=list(sampling.allowed_token_ids or ()) or None,
    )
    return SamplingParams(
        **options,
        max_tokens=request.max_tokens - delivered,
        logprobs=None if sampling.logprob_token_ids else sampling.logprobs,
        logprob_token_ids=list(sampling.logprob_token_ids) or None,
        prompt_logprobs=None if delivered else sampling.prompt_logprobs,
        structured_outputs=None if grammar is None else _constraint(grammar, hooks),
        extra_args=_for_scheduler(request, hooks) or None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
        **({"_bad_words_token_ids": bad_words} if bad_words else {}),
    )


def as_lark(grammar: str) -> str:
    """vLLM takes one Lark grammar, and llguidance's serialised form may hold several, or a schema."""
    if not grammar.startswith("{"):
        return grammar
    first, *others = json.loads(grammar)["grammars"]
    source = first.get("lark_grammar") or f"start: {_inline(first)}"
    if others:
        source = _REFERENCE.sub(lambda found: f"inner_{found[1]}" if found[1] else found[0], source)
    return "\n".join([source, *(f"inner_{other['name']}: {_inline(other)}" for other in others)])


def _inline(part: dict[str, Any]) -> str:
    if source := part.get("lark_grammar"):
        return f"%lark {{\n{source}\n}}"
    return f"%json {json.dumps(part['json_schema'], ensure_ascii=False)}"


def _constraint(grammar: str, hooks: Hooks) -> Any:
    if "vllm_grammars" not in hooks.on:
        return StructuredOutputsParams(grammar=as_lark(grammar))
    from serve_app.engines.vllm.hooks.grammar import wrap_grammar

    return StructuredOutputsParams(grammar=wrap_grammar(grammar))


def resume_hooks(request: Request) -> Iterator[tuple[str, str, str]]:
    """Each hook that it would take to continue this reply: its name, its argument, and what it is for."""
    sampling = request.sampling
    if request.grammar is not None:
        yield "vllm_resume_constraints", REPLAYED, "a constraint"
    penalties = sampling.frequency_penalty or sampling.presence_penalty
    if penalties or any(len(word) > 1 for word in sampling.bad_word_ids):
        yield "vllm_resume_penalties", PENALISED, "frequency_penalty, presence_penalty or bad_words"


def _for_scheduler(request: Request, hooks: Hooks) -> dict[str, int]:
    extra = {}
    if request.prefill_step_tokens and "vllm_prefill_limit" in hooks.on:
        extra[STEP_TOKENS] = request.prefill_step_tokens
    for name, key, what in resume_hooks(request) if request.delivered_ids else ():
        if name not in hooks.on:
            raise GenerationFailed(
                f"This reply was interrupted, and one with {what} cannot be continued on this replica. "
                f"Send the request again from its start. {hooks.lost.get(name, '')}".rstrip()
            )
        extra[key] = len(request.delivered_ids)
    return extra
