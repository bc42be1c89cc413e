"""From a `Task` to a `CheckedTask`: every range and limit. What passes here cannot harm an engine."""

import dataclasses
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

from msgspec.structs import replace

from serve_app.config.live import Limits
from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat, Prompt
from serve_app.core.request import GREEDY_BELOW, NO_SEED, OPTIONS, Sampling
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.task import NO_LIMIT, CheckedTask, Task
from serve_app.gateway.text.model import ModelText
from serve_app.gateway.text.tokenizer.tokenizer import check_unicode

# On a GPU vLLM keeps these in tables of a fixed size, and an overflow stops the engine.
MAX_SCORED_TOKENS = 128
MAX_BAD_WORD_TOKENS = 1024

MAX_SALT_CHARS = 1024
REASONING_SWITCHES = ("enable_thinking", "thinking")  # templates know one name or the other

_USUAL_ALTERNATIVES = 20  # OpenAI's limit. Up to it, only the context bounds a reply's size.
_INT32_MAX = 2**31 - 1
_MAX_LENGTH_PENALTY = 10  # beyond it, a length to that power can overflow
_KEPT = [field.name for field in dataclasses.fields(CheckedTask)]


async def checked_task(
    task: Task, model: ServedModel, limits: Limits, read_attachments: Callable[[Prompt], Awaitable[Prompt]]
) -> CheckedTask:
    _check_sizes(task, limits)
    if task.beam_length_penalty is not None:
        _check_beams(task, model)
    defaults = model.sampling_defaults
    if not task.uses_generation_config:
        defaults = model.settings.sampling_defaults.model_dump(exclude_none=True)
    fields = {name: getattr(task, name) for name in _KEPT}
    fields["sampling"] = _final_sampling(task, defaults, model, limits)
    fields["fit_max_tokens"] |= limits.clamp_max_tokens
    if task.max_tokens == NO_LIMIT:
        fields["max_tokens"] = None
    elif task.max_tokens is None and "max_tokens" in defaults:
        fields |= {"max_tokens": defaults["max_tokens"], "fit_max_tokens": True}
    # Last, because images can take seconds.
    fields["prompts"] = [await read_attachments(prompt) for prompt in _with_switches(task)]
    return CheckedTask(**fields)


def check_reply_size(task: CheckedTask, prompt_tokens: int, reply_tokens: int, limits: Limits) -> None:
    """The limits that need the prompts' lengths. The tokens are those of one choice for each prompt."""
    sampling = task.sampling
    each = len(sampling.logprob_token_ids) or sampling.logprobs or 0
    each_in_prompt = sampling.prompt_logprobs or 0
    total = task.n * (each * reply_tokens + each_in_prompt * prompt_tokens)
    if max(each, each_in_prompt) > _USUAL_ALTERNATIVES and total > limits.logprobs:
        raise InvalidRequest(
            f"The reply could hold {total} log-probabilities, and the limit is {limits.logprobs} "
            "(limits.logprobs). Ask for fewer alternatives, or for fewer tokens.",
            "logprobs" if each >= each_in_prompt else "prompt_logprobs",
        )
    if task.beam_length_penalty is not None and (steps := task.n * reply_tokens) > limits.beam_tokens:
        raise InvalidRequest(
            f"The beams could run to {steps} tokens together, and the limit is {limits.beam_tokens} "
            "(limits.beam_tokens). Give a lower 'max_tokens'.",
            "max_tokens",
        )


def _check_sizes(task: Task, limits: Limits) -> None:
    check_prompt_count(len(task.prompts), 1, limits, "prompt")
    if not 1 <= task.n <= limits.choices:
        raise InvalidRequest(
            f"'n' must be from 1 to {limits.choices} (limits.choices), not {_shown(task.n)}.", "n"
        )
    check_prompt_count(len(task.prompts), task.n, limits, "n")
    if task.max_tokens is not None:
        _check_range("max_tokens", task.max_tokens, NO_LIMIT, _INT32_MAX)
    if task.keep_prompt_tokens not in (None, NO_LIMIT):
        _check_range("truncate_prompt_tokens", task.keep_prompt_tokens or 0, 1, _INT32_MAX)
    check_salt(task.cache_salt)
    _check_count("stop", len(task.stop), "strings", limits.stop_strings, "stop_strings")
    for stop in task.stop:
        _check_count(
            "stop", len(stop), "characters in one string", limits.stop_string_chars, "stop_string_chars"
        )
        check_unicode(stop, "stop")


def check_beside_constraint(sampling: Sampling) -> None:
    for name in ("ignore_eos", "min_tokens", "allowed_token_ids"):
        if getattr(sampling, name):
            raise InvalidRequest(
                f"'{name}' cannot go with a constraint, a forced call or a strict tool. Remove one.", name
            )


def check_salt(salt: str | None) -> None:
    if salt is not None and not 0 < len(salt) <= MAX_SALT_CHARS:
        raise InvalidRequest(f"'cache_salt' must have 1 to {MAX_SALT_CHARS} characters.", "cache_salt")


def check_prompt_count(prompts: int, n: int, limits: Limits, param: str) -> None:
    check_text_count(prompts, limits.prompts, "prompts", param)
    if prompts * n > limits.queue_requests:
        raise InvalidRequest(
            f"The request needs {prompts * n} places in the queue, which has {limits.queue_requests} "
            "(limits.queue_requests). Split it into smaller requests.",
            param,
        )


def check_document_count(documents: int, limits: Limits) -> None:
    check_text_count(documents, limits.documents, "documents", "documents")


def check_text_count(texts: int, limit: int, setting: str, param: str) -> None:
    if texts == 0:
        raise InvalidRequest(f"'{param}' is an empty list. Give at least one text.", param)
    _check_count(param, texts, "texts", limit, setting)


def _check_beams(task: Task, model: ServedModel) -> None:
    """Call it before the model's sampling defaults are filled in: a search does without them."""
    sampling, chat = task.sampling, task.prompts[0]
    # The search reads the model's own probabilities, which none of these changes.
    unusable = {name: OPTIONS[name].with_beams == "refused" for name in sampling.options_in_use()}
    unusable["logprob_token_ids"] = bool(sampling.logprob_token_ids)
    unusable["prompt_logprobs"] = sampling.prompt_logprobs is not None
    unusable["bad_words"] = bool(task.bad_words)
    unusable["tools"] = isinstance(chat, Chat) and bool(chat.tools)
    unusable["response_format"] = task.constraint is not None
    unusable["thinking_token_budget"] = task.thinking.max_tokens is not None
    if name := next(filter(unusable.get, unusable), None):
        what = {"response_format": "A constraint", "prompt_logprobs": "Scoring the prompt"}.get(name)
        raise InvalidRequest(f"{what or repr(name)} cannot go with beam search. Remove one.", name)
    if abs(task.beam_length_penalty or 0) > _MAX_LENGTH_PENALTY:
        raise InvalidRequest(
            f"'length_penalty' must be from -{_MAX_LENGTH_PENALTY} to {_MAX_LENGTH_PENALTY}.",
            "length_penalty",
        )
    if (most := model.settings.max_logprobs) != NO_LIMIT and 2 * task.n > most:
        raise InvalidRequest(
            f"{task.n} beams need {2 * task.n} alternatives for each token, and the model's max_logprobs "
            f"is {most}. Lower 'n', or raise that setting.",
            "n",
        )


def _with_switches(task: Task) -> Sequence[Prompt]:
    """The prompts, with what the task asks of reasoning among their template variables."""
    thinking = task.thinking
    if thinking.max_tokens is not None and thinking.max_tokens < 0:
        raise InvalidRequest("The cap on reasoning tokens must be 0 or more.", "thinking_token_budget")
    if thinking.enabled is None and not thinking.effort:
        return task.prompts
    enabled = thinking.effort != "none" if thinking.enabled is None else thinking.enabled
    switches: dict[str, Any] = dict.fromkeys(REASONING_SWITCHES, enabled)
    switches |= {"reasoning_effort": thinking.effort} if thinking.effort else {}
    return [
        dataclasses.replace(chat, template_kwargs={**switches, **chat.template_kwargs})
        if isinstance(chat, Chat)
        else chat
        for chat in task.prompts
    ]


def _final_sampling(task: Task, defaults: dict[str, Any], model: ServedModel, limits: Limits) -> Sampling:
    sampling = task.sampling
    given = sampling.options_in_use() if task.given is None else task.given
    if silent := {name: value for name, value in defaults.items() if name in OPTIONS and name not in given}:
        sampling = replace(sampling, **silent)
    if task.bad_words:
        sampling = replace(sampling, bad_word_ids=_bad_word_ids(task, model.text, limits))
    sampling = _checked_sampling(sampling, model.text.vocab_size)
    sampling = _checked_logprobs(sampling, model.text.vocab_size, model.settings.max_logprobs)
    if sampling.logprob_token_ids and task.max_tokens == 0:
        raise InvalidRequest(
            "'logprob_token_ids' is for generated tokens, and 'max_tokens' is 0.", "logprob_token_ids"
        )
    if model.settings.vllm_arguments.get("speculative_config"):
        _check_for_speculation(sampling)
    if sampling.allowed_token_ids is not None:
        _check_some_token_is_left(sampling, model.text)
    return sampling


def _checked_sampling(sampling: Sampling, vocab_size: int) -> Sampling:
    """The same settings, with one spelling for "greedy" and one for "off"."""
    for name, value in sampling.options_in_use().items():
        if (option := OPTIONS[name]).most_tokens:
            _check_count(name, len(value), "tokens", option.most_tokens)
            check_token_ids(value, vocab_size, name)
        if option.low is not None and option.high is not None:
            for number in value.values() if isinstance(value, dict) else [value]:
                _check_range(name, number, option.low, option.high)
    if sampling.temperature < GREEDY_BELOW or sampling.top_p < GREEDY_BELOW:
        sampling = replace(sampling, temperature=0.0, top_p=1.0)
    if not 0 <= sampling.top_k < vocab_size:
        sampling = replace(sampling, top_k=0)
    if sampling.seed == NO_SEED:
        sampling = replace(sampling, seed=None)
    return sampling


def _checked_logprobs(sampling: Sampling, vocab_size: int, max_logprobs: int) -> Sampling:
    """The same settings, with the size of the vocabulary in place of -1."""
    most = vocab_size if max_logprobs == NO_LIMIT else min(max_logprobs, vocab_size)
    for name in ("logprobs", "prompt_logprobs"):
        if (count := getattr(sampling, name)) == NO_LIMIT and most == vocab_size:
            sampling = replace(sampling, **{name: vocab_size})
        elif count is not None and not 0 <= count <= most:
            advice = " For more, raise the model's max_logprobs." if most < vocab_size else ""
            raise InvalidRequest(f"'{name}' must be from 0 to {most}, not {_shown(count)}.{advice}", name)
    if scored := sampling.logprob_token_ids:
        if sampling.logprobs is None:
            raise InvalidRequest("'logprob_token_ids' needs log-probabilities on.", "logprob_token_ids")
        _check_count("logprob_token_ids", len(scored), "tokens", MAX_SCORED_TOKENS)
        check_token_ids(scored, vocab_size, "logprob_token_ids")
    return sampling


def check_token_ids(token_ids: Collection[int], vocab_size: int, param: str) -> None:
    if not set(map(type, token_ids)) <= {int}:
        raise InvalidRequest(f"The token ids in '{param}' must be integers.", param)
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise InvalidRequest(
                f"'{param}' has the token id {_shown(token_id)}, which is out of vocabulary. "
                f"The model has {vocab_size} tokens (0 to {vocab_size - 1}).",
                param,
            )


def _check_for_speculation(sampling: Sampling) -> None:
    """vLLM would refuse these too, but only once the request has waited for a replica."""
    for name, neutral in (("min_p", "0"), ("logit_bias", "none"), ("logprob_token_ids", "none")):
        if getattr(sampling, name):
            raise InvalidRequest(
                f"This model is served with speculative decoding, where vLLM cannot apply '{name}'. "
                f"Send {neutral}.",
                name,
            )


def _bad_word_ids(task: Task, text: ModelText, limits: Limits) -> tuple[tuple[int, ...], ...]:
    """Each word as it opens a text and as it follows a space."""
    _check_count("bad_words", len(task.bad_words), "entries", limits.bad_words, "bad_words")
    spellings: dict[tuple[int, ...], None] = {}
    for word in task.bad_words:
        check_unicode(word, "bad_words")
        if not word.strip():
            raise InvalidRequest("'bad_words' has an entry that is empty or only white space.", "bad_words")
        for spelling in (word.lstrip(), f" {word.lstrip()}"):
            ids = text.tokenizer.encode_within(spelling, special=False, limit=MAX_BAD_WORD_TOKENS)
            spellings[tuple(ids or ())] = None
            if ids is None or sum(map(len, spellings)) > MAX_BAD_WORD_TOKENS:
                raise InvalidRequest(
                    f"'bad_words' makes more than {MAX_BAD_WORD_TOKENS} tokens. Send less.", "bad_words"
                )
    return tuple(ids for ids in spellings if ids and max(ids) < text.vocab_size)


def _check_some_token_is_left(sampling: Sampling, text: ModelText) -> None:
    """With every token forbidden, vLLM would write the first of the vocabulary."""
    name = "allowed_token_ids"
    left = set(sampling.allowed_token_ids or ()) - {ids[-1] for ids in sampling.bad_word_ids}
    if sampling.min_tokens:
        left -= {*sampling.stop_token_ids, *text.tokenizer.eos_ids}
    if not left:
        raise InvalidRequest(
            f"'{name}' needs at least one token that 'bad_words' and 'min_tokens' do not forbid.", name
        )


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # also true of NaN
        raise InvalidRequest(f"'{name}' must be from {low} to {high}, not {_shown(value)}.", name)


def _check_count(param: str, count: int, things: str, limit: int, setting: str = "") -> None:
    if count > limit:
        named = f" (limits.{setting})" if setting else ""
        raise InvalidRequest(
            f"'{param}' has {count} {things}, and the limit is {limit}{named}. Send fewer.", param
        )


def _shown(number: float) -> str:
    # Python refuses to print an integer of thousands of digits.
    return "a number of over 30 digits" if isinstance(number, int) and abs(number) >= 10**30 else str(number)
