"""A task's sampling: the model's defaults where the client was silent, and bad words as token ids."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from pydantic import ValidationError

from serve_app.config.live import Limits
from serve_app.config.model import ModelSettings
from serve_app.config.sampling import SamplingDefaults
from serve_app.core.errors import InvalidRequest, StartFailed
from serve_app.core.request import Sampling
from serve_app.frontend.checks import checked_logprobs, checked_sampling
from serve_app.frontend.task import NO_LIMIT, Task
from serve_app.models.files import read_json
from serve_app.text.model import ModelText
from serve_app.text.tokenizer.tokenizer import check_unicode

if TYPE_CHECKING:
    from serve_app.frontend.served_model import ServedModel

# On a GPU vLLM keeps bad words in a table of this size, and an overflow stops the engine.
MAX_BAD_WORD_TOKENS = 1024
_NEUTRAL = Sampling()


def load_sampling_defaults(settings: ModelSettings, text: ModelText) -> dict[str, Any]:
    """Like vLLM, this reads the numbers of a `generation_config.json` and not its `do_sample`."""
    if settings.task != "generate":
        return {}
    if (source := settings.generation_config).lower() == "auto":
        stored = text.description.generation if text.description else {}
    elif source.lower() in ("none", "vllm"):
        stored = {}
    elif (path := Path(source).expanduser() / "generation_config.json").is_file():
        stored = read_json(path)
    else:
        raise StartFailed(f"'generation_config' must be auto, none or a folder, and {path} does not exist.")
    own = settings.sampling_defaults.model_dump(exclude_none=True)
    names = {"max_new_tokens" if name == "max_tokens" else name for name in SamplingDefaults.model_fields}
    try:
        read = SamplingDefaults.model_validate({name: stored.get(name) for name in names - own.keys()})
    except ValidationError as error:
        first = error.errors()[0]
        raise StartFailed(
            f"'{first['loc'][0]}' in the generation_config.json of '{settings.name}' is not valid. "
            f"{first['msg']}. Give another in 'sampling_defaults'."
        ) from None
    return read.model_dump(exclude_none=True) | own


def settle_sampling(task: Task, model: "ServedModel", limits: Limits) -> Task:
    """The task with its final, checked sampling and length."""
    sampling, changes = task.sampling, dict[str, Any]()
    if limits.clamp_max_tokens:
        changes["fit_max_tokens"] = True
    if task.max_tokens == NO_LIMIT:
        changes["max_tokens"] = None
    for name, value in model.sampling_defaults.items():
        if not task.uses_generation_config and getattr(model.settings.sampling_defaults, name) is None:
            continue
        if name == "max_tokens":
            if task.max_tokens is None:
                changes |= {"max_tokens": value, "fit_max_tokens": True}
        elif name not in task.given if task.given is not None else _is_neutral(sampling, name):
            sampling = replace(sampling, **{name: value})
    if task.bad_words:
        sampling = replace(sampling, bad_word_ids=_bad_word_ids(task, model.text, limits))
    sampling = checked_sampling(sampling, model.text.vocab_size)
    sampling = checked_logprobs(sampling, model.text.vocab_size, model.settings.max_logprobs)
    if sampling.logprob_token_ids and task.max_tokens == 0:
        raise InvalidRequest(
            "'logprob_token_ids' is for generated tokens, and 'max_tokens' is 0.", "logprob_token_ids"
        )
    if model.settings.vllm_arguments.get("speculative_config"):
        _check_for_speculation(sampling)
    if sampling.allowed_token_ids is not None:
        _check_some_token_is_left(sampling, model.text)
    return (
        dataclasses.replace(task, sampling=sampling, **changes)
        if changes or sampling is not task.sampling
        else task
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


def _is_neutral(sampling: Sampling, name: str) -> bool:
    return bool(getattr(sampling, name) == getattr(_NEUTRAL, name))


def _bad_word_ids(task: Task, text: ModelText, limits: Limits) -> tuple[tuple[int, ...], ...]:
    """Each word as it opens a text and as it follows a space."""
    if len(task.bad_words) > limits.bad_words:
        raise InvalidRequest(
            f"'bad_words' has {len(task.bad_words)} entries, and the limit is {limits.bad_words} "
            "(limits.bad_words). Send fewer.",
            "bad_words",
        )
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
