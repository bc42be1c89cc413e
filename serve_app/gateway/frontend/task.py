"""What an API format asks of the frontend, and what it gets back."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from serve_app.core.events import Finish
from serve_app.core.prompt import Constraint, Prompt
from serve_app.core.request import ANONYMOUS, Sampling
from serve_app.gateway.text.parsers.parts import Part

NO_LIMIT = -1


@dataclass(frozen=True, kw_only=True)
class ToolChoice:
    """What a reply may do with its chat's tools. A tool whose function says `strict: true` is held to
    its schema, and `Task.constraint` holds only for a reply that calls none."""

    required: bool = False
    names: Sequence[str] | None = None  # the tools that may be called; None is all, and empty is none


@dataclass(frozen=True, kw_only=True)
class Thinking:
    """What a chat asks of the model's reasoning. None leaves a choice to the template and the settings."""

    enabled: bool | None = None
    effort: str | None = None  # "none" is the same as not enabled
    max_tokens: int | None = None  # then the reasoning is closed, and the answer follows
    split: bool = False  # give it apart from the answer, whatever `split_reasoning` says


@dataclass(frozen=True, kw_only=True)
class _TaskFields:
    """What a task says both before and after it is checked."""

    prompts: Sequence[Prompt]
    key_name: str = ANONYMOUS
    # None is the model's default, or else, like NO_LIMIT, the end of the context. 0 is allowed.
    max_tokens: int | None = None
    fit_max_tokens: bool = False  # lower a `max_tokens` that exceeds the context, and do not refuse it
    n: int = 1  # choice c of prompt p has the index p * n + c
    # If set, a prompt's choices are the best of a search with `n` beams. Higher favours long ones.
    beam_length_penalty: float | None = None
    sampling: Sampling = field(default_factory=Sampling)
    constraint: Constraint | None = None
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    parallel_calls: bool = True  # if false, only a reply's first call counts
    stop: Sequence[str] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    add_special_tokens: bool = True  # for text prompts; a chat template writes its own
    truncate_prompt: bool = False  # drop the oldest tokens, but BOS, of a prompt that is too long
    keep_prompt_tokens: int | None = None  # cut each prompt to this many; NO_LIMIT is as many as fit
    keep_prompt_start: bool = False  # and keep its first tokens, not its last
    # For each choice, the ids that an earlier run of this task made. They come out again as
    # the first deltas, and generation continues after them.
    delivered_ids: Sequence[Sequence[int]] = ()
    prompt_ids: Sequence[list[int]] = ()  # what that run made of `prompts`, to be used again as it is
    image_digests: Sequence[str] = ()  # and the images that it saw


@dataclass(frozen=True, kw_only=True)
class Task(_TaskFields):
    """One client request. The frontend checks every range and limit, so API formats need not."""

    model: str | None = None  # None is the default model
    # The fields of `sampling` that the client set. The rest take the model's defaults.
    given: Collection[str] | None = None  # None is those that differ from a plain `Sampling()`
    uses_generation_config: bool = True  # an older wire format has defaults of its own
    bad_words: Sequence[str] = ()
    cache_salt: str | None = None


@dataclass(frozen=True, kw_only=True)
class CheckedTask(_TaskFields):
    """Only `checks.checked_task` makes one, and all that follows takes it on trust.

    Its sampling is in range and has the model's defaults and the bad words. `max_tokens` is never NO_LIMIT.
    Its chats have their reasoning switches, and their attachments have been read.
    """


@dataclass(slots=True)
class TokenText:
    text: str
    raw: bytes  # a token may hold part of a character
    logprob: float | None  # None only for a prompt's first token
    top: Sequence["TokenText"] = ()
    token_id: int = 0
    rank: int | None = None  # known for the token that was chosen or given

    def likeliest(self, count: int | None) -> Sequence["TokenText"]:
        return self.top if count == NO_LIMIT else self.top[:count]


class Delta(Struct, gc=False):
    """The next part of one choice. `text` may be empty while a character or stop string is open."""

    index: int
    text: str
    token_ids: list[int]  # exactly the tokens that count as usage
    finish: Finish | None = None
    logprobs: list[TokenText] | None = None
    prompt_logprobs: list[TokenText] | None = None  # on the choice's first delta, when asked for
    stop_string: str | None = None  # on the last, if one ended the choice
    cached_tokens: int = 0  # on the first: prompt tokens that the engine found in its cache
    parts: list[Part] | None = None  # `text` as a chat reply's parts; None if it is all content
    reasoning_tokens: int = 0  # on the last


@dataclass(frozen=True)
class Embeddings:
    model: str
    vectors: list[list[float]]
    prompt_tokens: int
    truncated: list[bool]  # for each input, whether the model read only its start


@dataclass(frozen=True)
class Scores:
    model: str
    values: list[float]
    prompt_tokens: int
    truncated: list[bool]  # for each pair, whether the model read only part of it
