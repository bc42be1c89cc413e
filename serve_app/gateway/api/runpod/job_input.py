"""The `input` of a RunPod job, which the job API and the worker both read."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat, Choice, Constraint, Ebnf, JsonSchema, Prompt, Regex
from serve_app.gateway.api.http.constraints import ResponseFormat, StructuredOutputs
from serve_app.gateway.api.http.fields import (
    FIRST_ERROR,
    Body,
    Integer,
    ModelHint,
    Schema,
    Strings,
    described_as,
)
from serve_app.gateway.api.http.sampling import OutlinesSampling

Messages = Annotated[list[dict[str, Any]], FIRST_ERROR]


_OF_OPENAI = "A job's output is text alone. For OpenAI's API, serve the model with 'forebay serve'."
_CONSTRAINTS: dict[str, Callable[[Any], Constraint | None]] = {
    "json_schema": JsonSchema,
    "regex": Regex,
    "guided_json": JsonSchema,
    "guided_regex": Regex,
    "guided_choice": Choice,
    "guided_grammar": Ebnf,
    "guided_decoding": StructuredOutputs.constraint,
    "structured_outputs": StructuredOutputs.constraint,
    "response_format": ResponseFormat.constraint,
}


class SamplingParams(OutlinesSampling):
    """Outlines' sampling fields, and at most one constraint. Each may also stand beside the prompt."""

    tolerant: ClassVar[bool] = True
    hints: ClassVar[frozenset[str]] = frozenset(
        {"logprobs", "prompt_logprobs", "length_penalty", "early_stopping", "guided_decoding_backend"}
    )
    # To ignore one of these would give another reply than the client asked for.
    unsupported: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            ("max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_length"),
            "Did you mean 'max_tokens'?",
        ),
        **dict.fromkeys(
            ("json_schema", "json_object", "choice", "grammar", "ebnf", "format", "structural_tag"),
            "Use 'structured_outputs'.",
        ),
        **dict.fromkeys(
            ("guided_whitespace_pattern", "guided_json_object"), "Give it in 'structured_outputs'."
        ),
        **dict.fromkeys(
            "tools tool_choice functions function_call documents reasoning_effort thinking_token_budget "  # noqa: SIM905
            "echo suffix add_special_tokens add_generation_prompt continue_final_message openai_input "
            "openai_route route use_openai_format".split(),
            _OF_OPENAI,
        ),
        **dict.fromkeys(
            ("model", "prompt", "messages", "apply_chat_template"), "Put it directly in 'input'."
        ),
        **dict.fromkeys(
            ("logits_processors", "extra_args", "vllm_xargs", "repetition_detection", "prompt_embeds"),
            "Leave it out.",
        ),
        **dict.fromkeys(("parameters", "extra_body"), "Put its fields in 'sampling_params'."),
        **dict.fromkeys(("system", "system_prompt"), "Send it as a message with the role 'system'."),
        "images": "Send each as an 'image_url' part of a message.",
        "stop_sequences": "Did you mean 'stop'?",
        "do_sample": "Use 'temperature', where 0 is greedy.",
        "chat_template": "Set it in the server's config.",
    }

    json_schema: Schema | None = Field(None, alias="schema")
    regex: str | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None
    guided_decoding: StructuredOutputs | None = None
    """An older name of `structured_outputs`."""
    structured_outputs: StructuredOutputs | None = None
    response_format: ResponseFormat | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""

    def constraint(self) -> Constraint | None:
        given = {
            name.removeprefix("json_"): constraint
            for name, make in _CONSTRAINTS.items()
            if (value := getattr(self, name)) is not None and (constraint := make(value)) is not None
        }
        if len(given) > 1:
            first, second, *_ = given
            raise InvalidRequest(f"'{first}' and '{second}' both constrain the reply. Keep one.", second)
        return next(iter(given.values()), None)


class JobInput(Body):
    tolerant: ClassVar[bool] = True
    hints: ClassVar[frozenset[str]] = frozenset(
        {"max_batch_size", "min_batch_size", "batch_size_growth_factor", "stream_options"}
    )

    messages: Messages | None = None
    """Always templated. It wins over `prompt`."""
    prompt: Annotated[str | Messages, described_as("a string or a list of messages")] | None = None
    apply_chat_template: bool = False
    """Take `prompt` as one user message, or a list as the messages."""
    streaming: bool = False
    stream: bool = False
    """The same as `streaming`."""
    batch_size: Integer | None = Field(None, ge=1)
    """Items in each yield when streaming."""
    sampling_params: SamplingParams = Field(default_factory=SamplingParams)
    model: ModelHint = None

    @classmethod
    def read(cls, document: object) -> Self:
        if not isinstance(document, dict):
            raise InvalidRequest("""'input' must be an object, such as {"prompt": "Hello"}.""", "input")
        params = {} if document.get("sampling_params") is None else document["sampling_params"]
        if not isinstance(params, dict):
            return cls.parse(document)  # which refuses it
        beside = {name: document[name] for name in SamplingParams.wire_names() & document.keys()}
        for name, value in beside.items():
            if value is not None and params.get(name) not in (None, value):
                raise InvalidRequest(f"'{name}' and 'sampling_params.{name}' differ. Keep one.", name)
        params = beside | {
            key: value for key, value in params.items() if value is not None or key not in beside
        }
        rest = {key: value for key, value in document.items() if key not in beside}
        return cls.parse(rest | {"sampling_params": params})

    @classmethod
    def _objection(cls, key: str, ignored: int) -> str | None:
        return super()._objection(key, ignored) or SamplingParams._objection(key, ignored)

    def as_prompt(self) -> Prompt:
        chat = partial(Chat, template_kwargs=self.sampling_params.chat_template_kwargs)
        if self.messages:
            return chat(self.messages)
        if not self.prompt:
            raise InvalidRequest("Must specify prompt or messages", "input")
        if isinstance(self.prompt, str):
            return (
                chat([{"role": "user", "content": self.prompt}]) if self.apply_chat_template else self.prompt
            )
        if not self.apply_chat_template:
            raise InvalidRequest("A list in 'prompt' needs 'apply_chat_template': true.", "prompt")
        return chat(self.prompt)
