"""vLLM's sampling fields, which the OpenAI, Outlines and RunPod API formats all take."""

from collections.abc import Sequence
from dataclasses import replace
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args, get_origin

import msgspec
from pydantic import Field, create_model

from serve_app.config.live import Limits
from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Constraint, Prompt
from serve_app.core.request import ANONYMOUS, OPTION_TYPES, OPTIONS, PLAIN, Sampling
from serve_app.gateway.api.http.fields import FIRST_ERROR, Body, Integer, Number, Stop, Strings, stop_strings
from serve_app.gateway.frontend.task import Delta, Task

DEFAULT_MAX_TOKENS = 16


def _in_json(kind: Any) -> Any:
    """The type that a client sends for a field of `Sampling`."""
    container, inner = get_origin(kind), [*map(_in_json, get_args(kind))]
    if container is UnionType:
        return inner[0] | inner[1]
    if container in (tuple, dict):
        items = list[inner[0]] if container is tuple else dict[int, inner[1]]  # type: ignore[valid-type]
        return Annotated[items, FIRST_ERROR]
    return {int: Integer, float: Number}.get(kind, kind)


# A field for each of the options that `Sampling` declares, so that a new one needs no line here.
if TYPE_CHECKING:
    _Options = Body
else:
    _Options = create_model(
        "Options",
        __base__=Body,
        **{
            name: (_in_json(OPTION_TYPES[name]), Field(getattr(PLAIN, name), description=option.meaning))
            for name, option in OPTIONS.items()
        },
    )


class ReplyFields(_Options):
    """How one reply is drawn and where it ends."""

    stop: Stop | None = None
    bad_words: Strings = Field(default_factory=list)
    """Words that the reply may not hold, in the tokenizer's usual spelling of them."""
    cache_salt: str | None = None
    """Only requests with the same salt share a cached prefix."""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    def reply_options(self, **scoring: Any) -> dict[str, Any]:
        """These as a task's fields. `scoring` is what `Sampling` takes about log-probabilities."""
        given = {name: getattr(self, name) for name in OPTIONS.keys() & self.model_fields_set}
        given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
        return {
            "sampling": Sampling(**given, **scoring),
            "given": self.model_fields_set,
            "bad_words": self.bad_words,
            "cache_salt": self.cache_salt,
            "stop": stop_strings(self.stop),
            "include_stop_str_in_output": self.include_stop_str_in_output,
            "skip_special_tokens": self.skip_special_tokens,
            "spaces_between_special_tokens": self.spaces_between_special_tokens,
        }


class SamplingFields(ReplyFields):
    n: Integer = 1
    """Choices for each prompt."""
    truncate_prompt_tokens: Integer | None = None
    """Keep only this many of the prompt's last tokens. -1 keeps as many as fit."""
    truncation_side: Literal["left", "right"] = "left"
    """The end of the prompt that `truncate_prompt_tokens` cuts."""

    def build_task(
        self,
        prompts: Sequence[Prompt],
        *,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        logprob_token_ids: Sequence[int] = (),
        **task_fields: Any,
    ) -> Task:
        options = self.reply_options(
            logprobs=logprobs, prompt_logprobs=prompt_logprobs, logprob_token_ids=tuple(logprob_token_ids)
        )
        return Task(
            prompts=prompts,
            n=self.n,
            keep_prompt_tokens=self.truncate_prompt_tokens,
            keep_prompt_start=self.truncation_side == "right",
            **options,
            **task_fields,
        )


class OutlinesSampling(SamplingFields):
    """The fields of Outlines' `/generate`, which are also a RunPod job's `sampling_params`."""

    null_has_meaning: ClassVar[frozenset[str]] = frozenset({"max_tokens"})

    max_tokens: Integer | None = DEFAULT_MAX_TOKENS
    """null runs to the end of the context. With a constraint, so does leaving it out."""
    best_of: Integer | None = None
    """Sample this many, and return the `n` with the highest log-probability. Not when streaming."""
    logprobs: Integer | None = None
    """Accepted, and never in the reply."""
    prompt_logprobs: Integer | None = None
    """Accepted, and never in the reply."""
    use_beam_search: bool = False
    """Only false."""
    length_penalty: Number = 1.0
    """Accepted. It belongs to beam search."""
    early_stopping: bool | str = False
    """Accepted. It belongs to beam search."""

    def task(
        self,
        prompts: Sequence[Prompt],
        limits: Limits,
        *,
        stream: bool,
        model: str | None = None,
        key_name: str = ANONYMOUS,
        constraint: Constraint | None = None,
    ) -> Task:
        """With `best_of` the task has more choices than `n`: pass its results to `likeliest`."""
        if self.use_beam_search:
            raise InvalidRequest(
                "'use_beam_search' is not supported. Use 'best_of' to keep the likeliest of several samples.",
                "use_beam_search",
            )
        unbounded = constraint is not None and "max_tokens" not in self.model_fields_set
        max_tokens = None if unbounded else self.max_tokens
        task = self.build_task(
            prompts,
            model=model,
            key_name=key_name,
            max_tokens=max_tokens,
            constraint=constraint,
            uses_generation_config=False,
        )
        return with_best_of(task, self.best_of, limits, stream=stream)


def with_best_of(task: Task, best_of: int | None, limits: Limits, *, stream: bool) -> Task:
    """Widen a task to `best_of` choices, with the log-probabilities that rank them."""
    if best_of is None or best_of == task.n or task.n < 1:
        return task
    if best_of < task.n:
        raise InvalidRequest(f"'best_of' ({best_of}) must be at least 'n' ({task.n}).", "best_of")
    if best_of > limits.choices:
        raise InvalidRequest(
            f"'best_of' is {best_of}, and the limit is {limits.choices}. Lower it, or raise limits.choices.",
            "best_of",
        )
    if stream:
        raise InvalidRequest("'best_of' above 'n' cannot stream: the best is known at the end.", "best_of")
    sampling = msgspec.structs.replace(task.sampling, logprobs=task.sampling.logprobs or 0)
    return replace(task, n=best_of, sampling=sampling)


def likeliest(choices: Sequence[Delta], n: int, *, per_token: bool = False) -> list[Delta]:
    """The best `n` of one prompt's whole choices, best first. With none to drop, all in their order."""

    def logprob(choice: Delta) -> float:
        tokens = choice.logprobs or []
        total = sum(token.logprob or 0.0 for token in tokens)
        return total / len(tokens) if per_token and tokens else total

    return list(choices) if len(choices) <= n else sorted(choices, key=logprob, reverse=True)[:n]
