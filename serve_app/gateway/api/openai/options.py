"""The request fields that completions and chat share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from serve_app.config.live import Http, Limits
from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Constraint, Prompt
from serve_app.core.request import OPTIONS
from serve_app.gateway.api.http.constraints import ResponseFormat, StructuredOutputs, sole_constraint
from serve_app.gateway.api.http.fields import FROZEN, Body, Integer, Number, TokenIds
from serve_app.gateway.api.http.sampling import SamplingFields
from serve_app.gateway.frontend.task import Task

# These steer a provider's storage, billing, caches and speed, or only nudge the reply.
_OPENAI_HINTS = """
    store metadata service_tier prompt_cache_key prompt_cache_retention
    prompt_cache_options prediction verbosity
"""
# Other servers' fields that would pass for a misspelling of one of ours.
_LOOK_ALIKES = """
    top_a top_n_sigma min_keep repeat_penalty repetition_range repetition_penalty_range repetition_detection
    encoder_repetition_penalty presence_penalty_range models n_probs stream_interval reasoning_format
    temperature_last parse_tool_calls return_tokens repetition_penalty_slope frequency_penalty_range mode
"""
_IGNORED_WITH_BEAMS = {name for name, option in OPTIONS.items() if option.with_beams == "ignored"}


def check_model_named(model: str | None, http: Http) -> None:
    if not model and http.require_model:
        raise InvalidRequest("'model' is required (http.require_model). /v1/models lists the names.", "model")


class StreamOptions(Body):
    model_config = FROZEN
    tolerant: ClassVar[bool] = True
    hints: ClassVar[frozenset[str]] = frozenset({"include_obfuscation"})

    include_usage: bool = False
    """Send a last chunk with `usage` and no choices."""
    continuous_usage_stats: bool = False
    """With `include_usage`, put the usage so far in every chunk."""
    include_obfuscation: bool = False


class GenerationOptions(SamplingFields):
    tolerant: ClassVar[bool] = True
    hints: ClassVar[frozenset[str]] = frozenset((_OPENAI_HINTS + _LOOK_ALIKES).split() - OPTIONS.keys())
    # To ignore one of these would give another kind of reply than the client asked for.
    unsupported: ClassVar[dict[str, str]] = {
        "guided_json": "Use 'structured_outputs': {\"json\": ...}.",
        "guided_regex": "Use 'structured_outputs': {\"regex\": ...}.",
        "guided_choice": "Use 'structured_outputs': {\"choice\": [...]}.",
        **dict.fromkeys(("guided_grammar", "grammar"), "Use 'structured_outputs': {\"grammar\": ...}."),
        **dict.fromkeys(
            ("json_schema", "format", "regex", "ebnf"), "Use 'response_format' or 'structured_outputs'."
        ),
        **dict.fromkeys(("max_new_tokens", "max_output_tokens"), "Did you mean 'max_tokens'?"),
        "stop_sequences": "Did you mean 'stop'?",
        "system": "Send it as a message with the role 'system'.",
        "chat_template": "Set it in the server's config.",
        "audio": "Replies are text.",
        "images": "Send each as an 'image_url' part of a message.",
        "prompt_embeds": "Send text or token ids.",
        "web_search_options": "Offer a search tool in 'tools'.",
        "moderation": "Nothing here moderates. Leave it out.",
    }

    model: str | None = None
    """By default, the first model that generates."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: Integer | None = None
    """Give each prompt token's log-probability, and this many alternatives. Not when streaming."""
    logprob_token_ids: TokenIds = []
    """With `logprobs`, give these tokens and the chosen one as the alternatives, and not the likeliest."""
    return_token_ids: bool = False
    """Give the prompt's and the reply's token ids."""
    return_tokens_as_token_ids: bool = False
    """In log-probabilities, write each token as `token_id:N`."""
    use_beam_search: bool = False
    """The choices are the best of a search with `n` beams. They come at the end, also in a stream."""
    length_penalty: Number = 1.0
    """A beam's log-probability is divided by its length, prompt included, to this power."""
    user: str | None = None
    """Who the request is for. It labels the request's usage, and has no effect on the reply."""
    safety_identifier: str | None = None
    """The same, where there is no `user`."""

    @property
    def ignored(self) -> list[str]:
        unused = set() if self.stream else {"stream_options"}
        unused |= _IGNORED_WITH_BEAMS if self.use_beam_search else {"length_penalty"}
        if self.logprob_token_ids:
            unused.add("top_logprobs")
        return [*self._ignored, *sorted(unused & self.model_fields_set)]

    @abstractmethod
    def task(self, key_name: str, limits: Limits) -> Task: ...

    def own_names(self) -> dict[str, str]:
        """The names that this request gave to a task's fields, where they differ."""
        return {}

    def generation_task(self, prompts: Sequence[Prompt], **task_fields: Any) -> Task:
        return self.build_task(
            prompts,
            model=self.model or None,
            logprob_token_ids=self.logprob_token_ids,
            beam_length_penalty=self.length_penalty if self.use_beam_search else None,
            **task_fields,
        )

    def take_defaults(self, http: Http) -> None:
        if http.force_include_usage and self.stream:
            self.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        if http.return_tokens_as_token_ids and "return_tokens_as_token_ids" not in self.model_fields_set:
            self.return_tokens_as_token_ids = True

    def checked_prompt_logprobs(self) -> int | None:
        if self.stream and self.prompt_logprobs:
            raise InvalidRequest("'prompt_logprobs' cannot stream. Leave out one of them.", "prompt_logprobs")
        return None if self.stream else self.prompt_logprobs

    def constraint(self) -> Constraint | None:
        by_format = self.response_format.constraint() if self.response_format else None
        return sole_constraint(by_format, "response_format", self.structured_outputs)
