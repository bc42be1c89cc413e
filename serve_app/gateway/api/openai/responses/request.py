"""The body of a Responses request, and the task that it asks for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat, Constraint, JsonSchema
from serve_app.core.request import Sampling
from serve_app.gateway.api.http.constraints import StructuredOutputs, sole_constraint
from serve_app.gateway.api.http.fields import FIRST_ERROR, FROZEN, Body, Integer, Schema, Strings
from serve_app.gateway.api.http.sampling import ReplyFields
from serve_app.gateway.api.openai.responses.items import Input, Item, conversation_of
from serve_app.gateway.api.openai.responses.tools import (
    GivenChoice,
    ResponsesTool,
    Toolbox,
    ToolByName,
    choice_of,
)
from serve_app.gateway.frontend.task import Task, Thinking

LOGPROBS = "message.output_text.logprobs"
_ECHOED = (
    *("background", "instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "prompt_cache_key", "safety_identifier", "store", "top_logprobs", "truncation"),
    "user",
)


class TextFormat(Body):
    model_config = FROZEN
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = Field(None, alias="schema")
    name: str = ""
    description: str | None = None
    strict: bool = True
    """The schema is enforced either way."""

    def constraint(self) -> Constraint | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidRequest(
                "'text.format.schema' must be given when the type is 'json_schema', and only then.",
                "text.format.schema",
            )
        if self.json_schema is not None:
            return JsonSchema(self.json_schema)
        return JsonSchema({"type": "object"}) if self.type == "json_object" else None

    def echoed(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True) if self.type == "json_schema" else {"type": self.type}


class TextOptions(Body):
    model_config = FROZEN
    hints: ClassVar[frozenset[str]] = frozenset({"verbosity"})

    format: TextFormat = TextFormat()


class ResponsesReasoning(Body):
    model_config = FROZEN
    tolerant: ClassVar[bool] = True
    hints: ClassVar[frozenset[str]] = frozenset({"context", "mode", "generate_summary"})

    effort: str | None = None
    summary: str | None = None
    """Any value but `none` gives the whole reasoning as the summary too."""


class ResponsesCountRequest(Body):
    tolerant: ClassVar[bool] = True
    unsupported: ClassVar[dict[str, str]] = {
        "conversation": "Use 'previous_response_id', or send the items in 'input'.",
        "prompt": "Send the text in 'instructions' and 'input'.",
        "moderation": "This server moderates nothing.",
        "messages": "Use 'input'.",
        "response_format": "Use 'text': {\"format\": ...}.",
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), "Use 'max_output_tokens'."),
        "n": "Use /v1/chat/completions.",
    }

    model: str | None = None
    input: Input = []
    instructions: str | None = None
    """A later response does not inherit them."""
    previous_response_id: str | None = None
    tools: Annotated[list[ResponsesTool], FIRST_ERROR] = []
    tool_choice: GivenChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    structured_outputs: StructuredOutputs | None = None
    reasoning: ResponsesReasoning = ResponsesReasoning()
    chat_template_kwargs: dict[str, Any] = {}

    def toolbox(self, items: Sequence[Item]) -> Toolbox:
        toolbox = Toolbox()
        toolbox.add(self.tools, "tools")
        for item in items:
            if item.brings_tools:
                toolbox.add(item.tools or (), f"{item.kind}.tools", found=item.kind == "tool_search_output")
        return toolbox

    def task(self, items: Sequence[Item], toolbox: Toolbox, key_name: str, **task_fields: Any) -> Task:
        """`items` is the whole conversation, which ends with this request's own input."""
        conversation = conversation_of(self.instructions, items, len(items) - len(self.input))
        if not (messages := conversation.messages()):
            raise InvalidRequest("'input' is required, and needs at least one message.", "input")
        chat = Chat(
            messages=messages,
            ignored=conversation.attachments.ignored,
            tools=list(toolbox.functions.values()) or None,
            template_kwargs=self.chat_template_kwargs,
        )
        return Task(
            prompts=[chat],
            model=self.model or None,
            key_name=key_name,
            constraint=sole_constraint(self.text.format.constraint(), "text.format", self.structured_outputs),
            tool_choice=choice_of(self.tool_choice),
            parallel_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, ToolByName),
            thinking=Thinking(effort=self.reasoning.effort, split=True),
            **task_fields,
        )


class ResponsesRequest(ResponsesCountRequest, ReplyFields):
    hints: ClassVar[frozenset[str]] = frozenset(
        {
            "prompt_cache_key",
            "max_tool_calls",
            "stream_options",
            "background_options",
        }
    )

    model: str
    stream: bool = False
    store: bool = True
    """Keep the response and its input, for retrieval and for `previous_response_id`."""
    background: bool = False
    """Run on without the client, and without this gateway."""
    max_output_tokens: Integer | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    """`auto` drops the oldest turns of a conversation that does not fit the context."""
    include: Strings = []
    top_logprobs: Integer = 0
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )
    include_reasoning: bool = True
    """If false, the model still reasons, but the output has no item for it."""
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    max_tool_calls: Integer | None = None
    """It counts only hosted tools."""

    def generation_task(
        self, items: Sequence[Item], toolbox: Toolbox, key_name: str, **task_fields: Any
    ) -> Task:
        scored = LOGPROBS in self.include or self.top_logprobs != 0
        if self.background and not self.store:
            raise InvalidRequest("'background' needs 'store' to be true.", "store")
        if self.background and scored:
            raise InvalidRequest("A background response cannot give log-probabilities.", "background")
        return self.task(
            items,
            toolbox,
            key_name,
            max_tokens=self.max_output_tokens,
            **self.reply_options(logprobs=self.top_logprobs if scored else None),
            **task_fields,
        )

    def unfinished_response(
        self, response_id: str, created_at: int, model: str, used: Sampling
    ) -> dict[str, Any]:
        choice = self.tool_choice
        return {
            "id": response_id,
            "object": "response",
            "created_at": created_at,
            "status": "queued" if self.background else "in_progress",
            "model": model,
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **{name: getattr(self, name) for name in _ECHOED},
            **{
                name: getattr(used, name)
                for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")
            },
            "reasoning": self.reasoning.model_dump(),
            "service_tier": "default",
            "text": {"format": self.text.format.echoed()},
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "tools": [tool.echoed() for tool in self.tools],
        }
