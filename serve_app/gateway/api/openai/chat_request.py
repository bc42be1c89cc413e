"""The body of a chat request, and the task that it asks for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from serve_app.config.live import Limits
from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat
from serve_app.gateway.api.http.fields import FIRST_ERROR, FROZEN, Body, Integer, LenientBody, described_as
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
Messages = Annotated[list[Message], FIRST_ERROR]


class Function(LenientBody):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    """A JSON Schema for the arguments."""
    strict: bool | None = None
    """Hold the arguments to the schema also when the model chooses whether to call."""


class ChatTool(LenientBody):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(LenientBody):
    name: str


class NamedFunction(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedList(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedFunction], FIRST_ERROR]


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedList


GivenChoice = Annotated[
    Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions,
    described_as(
        '"none", "auto", "required", {"type": "function", "function": {"name": ...}} or allowed_tools'
    ),
]


class OpenRouterReasoning(Body):
    """The form that OpenRouter's clients send."""

    model_config = FROZEN
    tolerant: ClassVar[bool] = True

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Integer | None = None
    exclude: bool = False


class TemplateFields(Body):
    """What a request tells the chat template, beside the messages."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    """By default true, unless `continue_final_message` is."""
    continue_final_message: bool = False

    def chat(self, messages: list[Message], tools: Sequence[ChatTool] = (), **variables: Any) -> Chat:
        opens, continues = self.add_generation_prompt, self.continue_final_message
        if opens and continues:
            raise InvalidRequest(
                "'add_generation_prompt' and 'continue_final_message' exclude each other. Set only one.",
                "add_generation_prompt",
            )
        return Chat(
            messages=messages,
            tools=[tool.model_dump(exclude_none=True) for tool in tools] or None,
            template_kwargs=variables | self.chat_template_kwargs,
            add_generation_prompt=not continues if opens is None else opens,
            continue_final_message=continues,
        )


class ChatRequest(GenerationOptions, TemplateFields):
    messages: Messages
    max_completion_tokens: Integer | None = None
    """By default, to the end of the context."""
    max_tokens: Integer | None = None
    """The older name of `max_completion_tokens`, which wins over it."""
    logprobs: bool = False
    top_logprobs: Integer | None = None
    tools: Annotated[list[ChatTool], FIRST_ERROR] = Field(default_factory=list)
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
    reasoning_effort: str | None = None
    """Passed to the chat template under this name. `none` turns thinking off, and any other value on."""
    thinking_token_budget: Integer | None = None
    """After so many tokens of reasoning the answer begins. -1 is no cap."""
    include_reasoning: bool = True
    """If false, reasoning that is split from the answer is left out of the reply."""
    reasoning: OpenRouterReasoning = OpenRouterReasoning()
    modalities: Annotated[list[Literal["text"]], FIRST_ERROR] | None = None
    # These steer OpenAI's storage, billing and caches, and never the reply.
    store: bool = False
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None

    @model_validator(mode="after")
    def _functions_as_tools(self) -> Self:
        if self.functions or self.function_call != "auto":
            if self.tools:
                raise InvalidRequest("'functions' and 'function_call' cannot go with 'tools'.", "functions")
            self.tools = [ChatTool(function=function) for function in self.functions]
            choice = self.function_call
            self.tool_choice = choice if isinstance(choice, str) else NamedFunction(function=choice)
            self.parallel_tool_calls = False
        return self

    def echoed(self) -> str:
        """The text that `echo` puts before the reply."""
        if not self.echo or self.messages[-1].get("role") != "assistant":
            return ""
        return str(normalise(self.messages[-1:], knows_developer=True)[0]["content"])

    def task(self, key_name: str, limits: Limits) -> Task:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("'top_logprobs' needs 'logprobs': true.", "top_logprobs")
        documents = {"documents": self.documents} if self.documents else {}
        tools = [] if self.tool_choice == "none" else self.tools
        return self.generation_task(
            [self.chat(self.messages, tools, **documents)],
            key_name=key_name,
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            constraint=self.constraint(),
            tool_choice=self._tool_choice(),
            thinking=self._thinking(),
            parallel_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, NamedFunction),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            prompt_logprobs=self.checked_prompt_logprobs(),
        )

    def own_names(self) -> dict[str, str]:
        newer = {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}
        return {"logprobs": "top_logprobs", **newer}

    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude

    def _tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case NamedFunction(function=function):
                return ToolChoice(required=True, names=[function.name])
            case AllowedFunctions(allowed_tools=allowed):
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
