"""The ranges and limits of a request. What passes here cannot harm an engine."""

from collections.abc import Collection

from msgspec.structs import replace

from serve_app.config.live import Limits
from serve_app.core.errors import InvalidRequest
from serve_app.core.request import GREEDY_BELOW, NO_SEED, OPTIONS, Sampling
from serve_app.frontend.task import NO_LIMIT, Task
from serve_app.text.tokenizer.tokenizer import check_unicode

# On a GPU vLLM keeps these in a table of a fixed size, and an overflow stops the engine.
MAX_SCORED_TOKENS = 128
MAX_SALT_CHARS = 1024

_USUAL_ALTERNATIVES = 20  # OpenAI's limit. Up to it, only the context bounds a reply's size.
_INT32_MAX = 2**31 - 1


def check_task(task: Task, limits: Limits) -> None:
    """The checks that need no model."""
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
    _check_count("stop", len(task.stop), "strings", limits.stop_strings, " (limits.stop_strings)")
    for stop in task.stop:
        limit = limits.stop_string_chars
        _check_count("stop", len(stop), "characters in one string", limit, " (limits.stop_string_chars)")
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
    _check_count(param, texts, "texts", limit, f" (limits.{setting})")


def checked_sampling(sampling: Sampling, vocab_size: int) -> Sampling:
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


def checked_logprobs(sampling: Sampling, vocab_size: int, max_logprobs: int) -> Sampling:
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


def check_logprob_total(task: Task, prompt_tokens: int, reply_tokens: int, limits: Limits) -> None:
    """The tokens are those of one choice for each prompt."""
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


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # also true of NaN
        raise InvalidRequest(f"'{name}' must be from {low} to {high}, not {_shown(value)}.", name)


def _check_count(param: str, count: int, things: str, limit: int, setting: str = "") -> None:
    if count > limit:
        raise InvalidRequest(
            f"'{param}' has {count} {things}, and the limit is {limit}{setting}. Send fewer.", param
        )


def _shown(number: float) -> str:
    # Python refuses to print an integer of thousands of digits.
    return "a number of over 30 digits" if isinstance(number, int) and abs(number) >= 10**30 else str(number)
