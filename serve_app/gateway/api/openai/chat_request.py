"""The body of a chat request, and the task that it asks for."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat
from serve_app.gateway.api.http.fields import FIRST_ERROR, Body, Integer, LenientBody, described_as
from serve_app.gateway.api.openai.options import GenerationOptions
from serve_app.gateway.frontend.task import Task, Thinking, ToolChoice
from serve_app.gateway.text.chat.messages import normalise

_MESSAGE_SCHEMA = {
    "type": "object",
    "required": ["role"],
    "properties": {
        "role": {"enum": ["system", "developer", "user", "assistant", "tool"]},
        "content": {
            "type": ["string", "array", "null"],
            "items": {
                "type": "object",
                "required": ["type"],
                "properties": {
                    "type": {"enum": ["text", "image_url"]},
                    "text": {"type": "string"},
                    "image_url": {
                        "type": "object",
                        "required": ["url"],
                        "properties": {
                            "url": {"type": "string"},
                            "detail": {"enum": ["auto", "low", "high", "original"]},
                        },
                    },
                },
            },
        },
        "tool_calls": {"type": ["array", "null"], "items": {"type": "object"}},
        "tool_call_id": {"type": ["string", "null"]},
    },
}
# The frontend checks messages, because jobs bring them too.
Message = Annotated[dict[str, Any], WithJsonSchema(_MESSAGE_SCHEMA)]


class Function(LenientBody):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    """A JSON Schema for the arguments."""
    strict: bool | None = None
    """Hold the arguments to the schema also when the model chooses whether to call."""


class Tool(LenientBody):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(LenientBody):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedList(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], FIRST_ERROR]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedList


GivenChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTool | AllowedTools,
    described_as(
        '"none", "auto", "required", {"type": "function", "function": {"name": ...}} or allowed_tools'
    ),
]


class ReasoningOptions(Body):
    """The form that OpenRouter's clients send."""

    tolerant: ClassVar[bool] = True

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Integer | None = None
    exclude: bool = False


def opens_turn(add_generation_prompt: bool | None, continue_final_message: bool) -> bool:
    if add_generation_prompt and continue_final_message:
        raise InvalidRequest(
            "'add_generation_prompt' and 'continue_final_message' exclude each other. Set only one.",
            "add_generation_prompt",
        )
    return not continue_final_message if add_generation_prompt is None else add_generation_prompt


class ChatRequest(GenerationOptions):
    messages: Annotated[list[Message], FIRST_ERROR]
    max_completion_tokens: Integer | None = None
    """By default, to the end of the context."""
    max_tokens: Integer | None = None
    """The older name of `max_completion_tokens`, which wins over it."""
    logprobs: bool = False
    top_logprobs: Integer | None = None
    tools: Annotated[list[Tool], FIRST_ERROR] = Field(default_factory=list)
    tool_choice: GivenChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Function], FIRST_ERROR] = Field(default_factory=list)
    """The older form of `tools`. The reply then has one `function_call`."""
    function_call: Annotated[
        Literal["none", "auto"] | FunctionName, described_as('"none", "auto" or {"name": ...}')
    ] = "auto"
    documents: Annotated[list[dict[str, Any]], FIRST_ERROR] | None = None
    """Passed to the chat template under this name."""
    echo: bool = False
    """Put the last message's text before the reply, if it is the assistant's."""
    add_special_tokens: Literal[False] = False
    """The chat template writes its own."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    """Passed to the chat template under this name. `none` turns thinking off, and any other value on."""
    thinking_token_budget: Integer | None = None
    """After so many tokens of reasoning the answer begins. -1 is no cap."""
    include_reasoning: bool = True
    """If false, reasoning that is split from the answer is left out of the reply."""
    reasoning: ReasoningOptions = ReasoningOptions()
    add_generation_prompt: bool | None = None
    """By default true, unless `continue_final_message` is."""
    continue_final_message: bool = False
    modalities: Annotated[list[Literal["text"]], FIRST_ERROR] | None = None
    # These steer OpenAI's storage, billing and caches, and never the reply.
    store: bool = False
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None

    @model_validator(mode="after")
    def _functions_as_tools(self) -> Self:
        if self.functions or self.function_call != "auto":
            if self.tools:
                raise InvalidRequest("'functions' and 'function_call' cannot go with 'tools'.", "functions")
            self.tools = [Tool(function=function) for function in self.functions]
            choice = self.function_call
            self.tool_choice = choice if isinstance(choice, str) else NamedTool(function=choice)
            self.parallel_tool_calls = False
        return self

    def echoed(self) -> str:
        last = self.messages[-1] if self.echo else {}
        return (
            normalise([last], knows_developer=True)[0]["content"] if last.get("role") == "assistant" else ""
        )

    def task(self, key_name: str) -> Task:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("'top_logprobs' needs 'logprobs': true.", "top_logprobs")
        documents = {"documents": self.documents} if self.documents else {}
        chat = Chat(
            messages=self.messages,
            tools=self.offered_tools(),
            template_kwargs=documents | self.chat_template_kwargs,
            add_generation_prompt=opens_turn(self.add_generation_prompt, self.continue_final_message),
            continue_final_message=self.continue_final_message,
        )
        return self.build_task(
            [chat],
            model=self.model or None,
            key_name=key_name,
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            constraint=self.constraint(),
            tool_choice=self._tool_choice(),
            thinking=self._thinking(),
            parallel_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            prompt_logprobs=self.checked_prompt_logprobs(),
            logprob_token_ids=self.logprob_token_ids,
            beam_length_penalty=self.beam_length_penalty,
        )

    def own_names(self) -> dict[str, str]:
        newer = {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}
        return {"logprobs": "top_logprobs", **newer}

    def offered_tools(self) -> list[dict[str, Any]] | None:
        if self.tool_choice == "none" or not self.tools:
            return None
        return [tool.model_dump(exclude_none=True) for tool in self.tools]

    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude

    def _tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case NamedTool(function=function):
                return ToolChoice(required=True, names=[function.name])
            case AllowedTools(allowed_tools=allowed):
                names = [tool.function.name for tool in allowed.tools]
                return ToolChoice(required=allowed.mode == "required", names=names)
        return ToolChoice(required=self.tool_choice == "required")

    def _thinking(self) -> Thinking:
        options, budget = self.reasoning, self.thinking_token_budget
        cap = options.max_tokens if budget is None else budget
        return Thinking(
            enabled=options.enabled,
            effort=self.reasoning_effort or options.effort,
            max_tokens=None if cap == -1 else cap,
            split=not self.shows_reasoning(),
        )
