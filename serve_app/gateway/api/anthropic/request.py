"""The body of a Messages request, and the task that it asks for."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat, JsonSchema
from serve_app.core.request import Sampling
from serve_app.gateway.api.anthropic.content import System, Transcript, Turn
from serve_app.gateway.api.http.conversation import function_tool
from serve_app.gateway.api.http.fields import (
    FIRST_ERROR,
    FROZEN,
    Body,
    Integer,
    Number,
    Strings,
    stop_strings,
)
from serve_app.gateway.frontend.task import Task, Thinking, ToolChoice


class _TolerantBody(Body):
    """Anthropic adds fields with every beta, and agents send them to any server."""

    tolerant: ClassVar[bool] = True


class AnthropicTool(_TolerantBody):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Annotated[list[dict[str, Any]], FIRST_ERROR] = []
    """The model reads them after the description."""
    strict: bool = False
    defer_loading: bool = False
    """Leave it out of the prompt until a `tool_reference` or `tool_addition` block names it."""


class ToolOptions(Body):
    model_config = FROZEN
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice(required=True, names=[self.name or ""])
        return ToolChoice(required=self.type == "any", names=[] if self.type == "none" else None)


class ThinkingOptions(_TolerantBody):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Integer | None = Field(None, ge=0)
    display: str = "summarized"
    """With `omitted`, thinking blocks have a signature and no text."""


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(_TolerantBody):
    model_config = FROZEN
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesCountRequest(_TolerantBody):
    hints: ClassVar[frozenset[str]] = frozenset({"cache_control", "speed"})
    unsupported: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            ("mcp_servers", "container"), "Run the tools in the client, and list them in 'tools'."
        ),
        **dict.fromkeys(("thread", "resumption", "compaction"), "Send the conversation in 'messages'."),
    }

    metadata: Any = None
    """Its `user_id` labels the request's usage."""
    model: str | None = None
    """By default, the first model that generates."""
    messages: Annotated[list[Turn], FIRST_ERROR] = Field(min_length=1)
    """If the last is the assistant's, the reply continues it."""
    system: System = []
    tools: Annotated[list[AnthropicTool], FIRST_ERROR] = []
    tool_choice: ToolOptions = ToolOptions()
    thinking: ThinkingOptions | None = None
    """By default, as the model's template has it."""
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    chat_template_kwargs: dict[str, Any] = {}

    def task(self, key_name: str, **task_fields: Any) -> Task:
        transcript = Transcript(self.system, self.messages)
        last = transcript.messages[-1] if transcript.messages else {"role": "system"}
        if last["role"] == "system":
            raise InvalidRequest("'messages' needs a user's turn with some content.", "messages")
        if "tool_calls" in last:
            raise InvalidRequest("'messages' ends with a tool_use block. Add its tool_result.", "messages")
        prefilled = last["role"] == "assistant" and bool(last["content"])
        choice, form = self.tool_choice.choice(), self.output_config.format or self.output_format
        if prefilled and (choice.required or form):
            raise InvalidRequest(
                "'messages' ends with the start of an answer, which a forced call or an output format "
                "cannot continue. Leave one of them out.",
                "messages",
            )
        chat = Chat(
            messages=transcript.messages[: -1 if last["role"] == "assistant" and not prefilled else None],
            tools=self._offered(transcript) or None,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            ignored=transcript.ignored,
        )
        return Task(
            prompts=[chat],
            model=self.model or None,
            key_name=key_name,
            constraint=JsonSchema(form.json_schema) if form else None,
            tool_choice=choice,
            thinking=self._thinking(),
            parallel_calls=not (
                self.tool_choice.disable_parallel_tool_use or self.tool_choice.type == "tool"
            ),
            **task_fields,
        )

    def _thinking(self) -> Thinking:
        asked = self.thinking
        return Thinking(
            enabled=asked.type != "disabled" if asked else None,
            effort=self.output_config.effort,
            max_tokens=asked.budget_tokens if asked else None,
            split=True,
        )

    def _offered(self, transcript: Transcript) -> list[dict[str, Any]]:
        offered, loaded, defined = {}, transcript.tools_loaded, transcript.tools_defined
        listed = [(f"tools[{at}]", tool) for at, tool in enumerate(self.tools) if tool.name not in defined]
        listed += [
            ("tool_addition.tool", AnthropicTool.parse(tool))
            for name, tool in defined.items()
            if loaded[name]
        ]
        for where, tool in listed:
            if tool.type != "custom":
                raise InvalidRequest(
                    f"'{where}' is Anthropic's own tool '{tool.type[:64]}', which this server does not have. "
                    "Give a tool with a 'name' and an 'input_schema'.",
                    where,
                )
            if not tool.name or tool.input_schema is None:
                raise InvalidRequest(f"'{where}' needs a 'name' and an 'input_schema'.", where)
            if tool.name in offered:
                raise InvalidRequest(f"'{where}' repeats the name '{tool.name[:64]}'.", where)
            if loaded.get(tool.name, not tool.defer_loading or tool.name == self.tool_choice.name):
                examples = [
                    f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples
                ]
                about = "\n".join(filter(None, (tool.description, *examples)))
                offered[tool.name] = function_tool(tool.name, about, tool.input_schema, strict=tool.strict)
        return list(offered.values())


class MessagesRequest(MessagesCountRequest):
    max_tokens: Integer = Field(ge=0)
    """A reply also ends where the context does."""
    stream: bool = False
    stop_sequences: Strings = []
    temperature: Number = 1.0
    top_p: Number = 1.0
    top_k: Integer = 0
    seed: Integer | None = None
    cache_salt: str | None = None
    """Only requests with the same salt share a cached prefix."""

    def generation_task(self, key_name: str) -> Task:
        return self.task(
            key_name,
            max_tokens=self.max_tokens,
            fit_max_tokens=True,
            sampling=Sampling(
                temperature=self.temperature, top_p=self.top_p, top_k=self.top_k, seed=self.seed
            ),
            given=self.model_fields_set,
            cache_salt=self.cache_salt,
            stop=stop_strings(self.stop_sequences),
        )
