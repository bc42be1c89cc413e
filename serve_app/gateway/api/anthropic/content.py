"""A request's content blocks, and the conversation that they spell."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import ImagePart
from serve_app.gateway.api.http.conversation import Conversation, Piece, joined, no_media
from serve_app.gateway.api.http.fields import FIRST_ERROR, LenientBody
from serve_app.gateway.text.chat.attachments import labelled

_SIGNED = "forebay:"
# Claude Code starts its system prompt with this line for Anthropic's accounts. It is no instruction,
# and it differs between conversations, which would keep them from sharing a cached prefix.
_BILLING_LINE = "x-anthropic-billing-header:"
_PIECES = ("text", "image", "document", "search_result", "tool_reference")


def _as_blocks(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [content] if isinstance(content, dict) else content


class InnerBlock(LenientBody):
    """A block within a tool's result or the system prompt."""

    model_config = ConfigDict(extra="allow")

    type: str
    text: str | None = None
    tool_name: str | None = None
    source: Any = None


class ToolName(LenientBody):
    name: str | None = None
    definition: dict[str, Any] | None = None
    """A whole tool, in place of the name of one in `tools`."""


class ToolChange(LenientBody):
    type: str
    tool: ToolName | None = None


class ContentBlock(InnerBlock):
    """Its type says which of the fields it needs."""

    thinking: str = ""
    signature: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: Annotated[list[InnerBlock], FIRST_ERROR, BeforeValidator(_as_blocks, str | list[InnerBlock])] = (
        Field(default_factory=list)
    )
    is_error: bool = False
    tool: ToolName | None = None
    tool_changes: Annotated[list[ToolChange], FIRST_ERROR] = Field(default_factory=list)


System = Annotated[list[InnerBlock], FIRST_ERROR, BeforeValidator(_as_blocks, str | list[InnerBlock])]


class Turn(LenientBody):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[ContentBlock], FIRST_ERROR, BeforeValidator(_as_blocks, str | list[ContentBlock])
    ] = []
    clear_at: str | None = None
    """With `next_user_message`, a system turn's text is left out once a user's turn follows it."""
    output_config: dict[str, Any] | None = None
    """It is named as ignored."""

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if not self.model_fields_set & {"content", "output_config"}:
            raise ValueError("a turn needs 'content'")
        return self


def signature_for(hidden_thinking: str) -> str:
    """Thinking that a client asked not to see travels in the signature, so that it can come back."""
    return _SIGNED + b64encode(hidden_thinking.encode()).decode()


class Transcript:
    """`messages` for a chat template, and which tools the conversation has loaded, defined or removed."""

    def __init__(self, system: Sequence[InnerBlock], turns: Sequence[Turn]) -> None:
        self.tools_loaded: dict[str, bool] = {}
        self.tools_defined: dict[str, dict[str, Any]] = {}
        self._conversation = Conversation()
        self._attachments = attachments = self._conversation.attachments
        for index, part in enumerate(system):
            for piece in self._pieces(part.as_dict(), f"system[{index}]"):
                billing = isinstance(piece, str) and piece.startswith(_BILLING_LINE)
                self._conversation.add_content("system", str(piece).partition("\n")[2] if billing else piece)
        newest = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=-1)
        for at, turn in enumerate(turns):
            if turn.output_config:
                attachments.ignore("output_config", "messages")
            cleared = turn.role == "system" and turn.clear_at == "next_user_message" and at < newest
            for index, block in enumerate(turn.content):
                # The agent, and not its user, chose what a tool gave.
                attachments.newest = at == newest and block.type != "tool_result"
                if not (cleared and block.type == "text"):
                    self._add(turn.role, block, f"messages[{at}].content[{index}]")
        self.messages, self.ignored = self._conversation.messages(), attachments.ignored

    def _add(self, role: str, block: ContentBlock, where: str) -> None:
        conversation, fields = self._conversation, block.as_dict()
        match block.type, role:
            case "thinking", "assistant":
                conversation.add_reasoning(block.thinking or _hidden_thinking(block.signature, where))
            case ("redacted_thinking", "assistant") | ("fallback" | "mcp_tool_listing", _):
                self._attachments.ignore(block.type, where)  # they are for Anthropic's servers
            case "tool_use" | "server_tool_use" | "mcp_tool_use", "assistant":
                call_id, name = _needed(block.id, f"{where}.id"), _needed(block.name, f"{where}.name")
                owner = fields.get("server_name") or fields.get("toolset_name")
                conversation.add_call(call_id, f"{owner}__{name}" if owner else name, block.input)
            case kind, _ if kind.endswith("_tool_result") or (kind, role) == ("tool_result", "user"):
                self._add_result(block, where)
            case "tool_addition" | "tool_removal", "system":
                self._change_tools(block, where)
            case "compaction", _:
                for index, change in enumerate(block.tool_changes):
                    self._change_tools(change, f"{where}.tool_changes[{index}]")
                if summary := self._listed(block.content, f"{where}.content"):
                    conversation.add_content("user", "A summary of the conversation so far:", *summary)
                elif fields.get("encrypted_content"):
                    what = "a summary of the conversation so far"
                    conversation.add_content("user", self._attachments.note(what, block.type, where))
            case "thinking" | "tool_use" | "server_tool_use" | "mcp_tool_use" | "tool_result", _:
                raise InvalidRequest(f"'{where}' is a {block.type} block, which no {role} turn has.", where)
            case _:
                conversation.add_content(role, *self._pieces(fields, where))

    def _add_result(self, block: ContentBlock, where: str) -> None:
        pieces: list[Piece] = ["Error: "] if block.is_error else []
        given: list[Piece] = []
        for index, part in enumerate(block.content):
            fields, at = part.as_dict(), f"{where}.content[{index}]"
            if block.type == "tool_result" or part.type in _PIECES:
                given += self._pieces(fields, at)
                continue
            # Anthropic's own tools each have a shape, and two of them hold other blocks.
            inner = fields.pop("content" if part.type == "web_fetch_result" else "tool_references", None)
            given += self._conversation.as_text(fields, part.type, at), *self._listed(inner or [], at)
        pieces = joined(pieces + joined(given, "\n"), "")
        self._conversation.add_result(_needed(block.tool_use_id, f"{where}.tool_use_id"), pieces, where)

    def _change_tools(self, block: ContentBlock | ToolChange, where: str) -> None:
        tool = block.tool or ToolName()
        name = _needed(tool.name or (tool.definition or {}).get("name"), f"{where}.tool")
        self.tools_loaded[name] = block.type == "tool_addition"
        if tool.definition:
            self.tools_defined[name] = tool.definition

    def _listed(self, content: Any, where: str) -> list[Piece]:
        blocks = _as_blocks(content)
        if not isinstance(blocks, list) or not all(isinstance(each, dict | InnerBlock) for each in blocks):
            raise InvalidRequest(f"'{where}' must be a string or a list of blocks.", where)
        pieces = (self._pieces(dict(block), f"{where}[{at}]") for at, block in enumerate(blocks))
        return joined((piece for each in pieces for piece in each), "\n")

    def _pieces(self, block: Mapping[str, Any], where: str) -> list[Piece]:
        attachments, kind, source = self._attachments, str(block.get("type")), block.get("source")
        if (citations := block.get("citations")) and citations != {"enabled": False}:
            attachments.ignore("citations", where)
        match kind, source:
            case "text", _:
                return [_needed(block.get("text"), f"{where}.text")]
            case "document", _:
                head = labelled("", Document=block.get("title"), Context=block.get("context"))
                return joined([head, *self._document(source, where)], "")
            case "search_result", _:
                head = labelled("", Title=block.get("title"), Source=source)
                return joined([head, *self._listed(block.get("content") or [], f"{where}.content")], "")
            case "image", {"type": "base64", "data": str(data)}:
                return [ImagePart(f"data:;base64,{data}", where, newest=attachments.newest)]
            case "image", {"type": "url", "url": str(url)}:
                return [ImagePart(url, where, newest=attachments.newest)]
            case ("image", {"type": "file"}) | ("container_upload", _):
                return [attachments.unreadable("a file that is named by 'file_id'", kind, where)]
            case "image", _:
                raise InvalidRequest(
                    f"'{where}.source' must have the type 'base64' with 'data', or 'url' with 'url'.", where
                )
            case "tool_reference", _:
                self.tools_loaded[name := _needed(block.get("tool_name"), f"{where}.tool_name")] = True
                return [f"The tool {name} can now be called."]
            case "browser_state", _:
                state = {key: block.get(key) for key in ("type", "tabs", "state_changes")}
                return [self._conversation.as_text(state, kind, where)]
        raise no_media(kind, where)

    def _document(self, source: Any, where: str) -> list[Piece]:
        match source:
            case {"type": "text", "data": str(text)}:
                return [text]
            case {"type": "content", "content": content}:
                return self._listed(content, f"{where}.source.content")
            case {"type": "base64", "data": str(data)}:
                url = f"data:{source.get('media_type', '')};base64,{data}"
                return [self._attachments.text_at(url, "document", where)]
            case {"type": "url", "url": str(url)}:
                return [self._attachments.text_at(url, "document", where)]
            case {"type": "file"}:
                return [self._attachments.unreadable("a file that is named by 'file_id'", "document", where)]
        raise InvalidRequest(
            f"'{where}.source' must have the type 'text' with 'data', or 'content' with 'content'.", where
        )


def _needed(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"'{field}' is required.", field)
    return value


def _hidden_thinking(signature: str, where: str) -> str:
    try:
        return b64decode(signature.removeprefix(_SIGNED)).decode() if signature.startswith(_SIGNED) else ""
    except ValueError:
        raise InvalidRequest(f"'{where}.signature' was changed. Send it back as it came.", where) from None
