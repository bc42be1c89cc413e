"""Input items, and the conversation that they spell."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, ModelWrapValidatorHandler, model_validator

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import ImagePart
from serve_app.gateway.api.http.conversation import Conversation, Piece, joined, no_media
from serve_app.gateway.api.http.fields import FIRST_ERROR, LenientBody
from serve_app.gateway.api.openai.responses.tools import ResponsesTool, flat_name
from serve_app.gateway.text.chat.attachments import MEDIA, Attachments, labelled

_TEXT_PARTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text", "refusal")
# The items of OpenAI's own tools. Those that ran on its servers hold their result, in one of `_RESULTS`.
_CALLS = ("program", "mcp_approval_request", "mcp_list_tools")  # and all that end in `_call`
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "mcp_list_tools")
_RESULTS = ("results", "result", "outputs", "output", "error", "tools")
_BOOKKEEPING = {"type", "id", "call_id", "status", "execution", "caller", "created_by", "fingerprint"}
_BOOKKEEPING |= {"approval_request_id", "container_id", "svg_usage"}


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


class ItemPart(LenientBody):
    model_config = ConfigDict(extra="allow")

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    """A data URL, or an address on a host that the server lists."""
    detail: str | None = None


Parts = Annotated[list[ItemPart], FIRST_ERROR, BeforeValidator(_as_parts, str | list[ItemPart])]


class Item(LenientBody):
    """Its type says which of the fields it needs."""

    model_config = ConfigDict(extra="allow")

    type: str | None = None
    """By default a message, or with nothing but an id an item_reference."""
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Parts | None = None
    tools: Annotated[list[ResponsesTool], FIRST_ERROR] | None = None

    __slots__ = ("_given", "_stored")
    if TYPE_CHECKING:
        _given: dict[str, Any]  # for an item of one of OpenAI's own tools
        _stored: dict[str, Any] | None

    @classmethod
    def from_store(cls, listed: dict[str, Any]) -> Self:
        """Every turn stores the whole conversation again, and this spares it making the same form anew."""
        item = cls.parse(listed)
        object.__setattr__(item, "_stored", listed)
        return item

    @model_validator(mode="wrap")
    @classmethod
    def _keep_foreign_shapes(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """OpenAI's own tools use some of the same names for values of other shapes."""
        if not isinstance(data, dict) or not _is_foreign(kind := str(data.get("type"))):
            item = handler(data)
        else:
            checked = ("type", "id", "call_id", "name", *["tools"] * (kind == "tool_search_output"))
            item = handler({key: data[key] for key in checked if key in data})
            item._given = data
        object.__setattr__(item, "_stored", None)  # pydantic's own way is ten times as slow
        return item

    @property
    def brings_tools(self) -> bool:
        return self.kind in ("additional_tools", "tool_search_output")

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    @property
    def lasts(self) -> bool:
        """Whether it stays when the oldest turns are dropped."""
        return self.role in ("system", "developer") or self.brings_tools

    def listed(self, default_id: str) -> dict[str, Any]:
        """As `input_items` shows it, which is also how it is stored."""
        if self._stored:
            return self._stored
        item: dict[str, Any] = {"id": default_id, "type": self.kind, "status": "completed"}
        if _is_foreign(self.kind):
            return item | {key: value for key, value in self._given.items() if value is not None}
        item |= self.model_dump(exclude_unset=True)
        if self.role == "assistant":
            item["content"] = [
                {"type": "output_text", "text": part.text or part.refusal or "", "annotations": []}
                if part.type in _TEXT_PARTS
                else part.model_dump(exclude_unset=True)
                for part in self.content or ()
            ]
        for part in (*(item.get("content") or ()), *(item.get("output") or ())):
            if part["type"] == "input_image":
                part["detail"] = part.get("detail") or "auto"
        if self.output is not None and all(part.type in _TEXT_PARTS for part in self.output):
            item["output"] = "\n".join(part.text or "" for part in self.output)
        return item


def _is_foreign(kind: str) -> bool:
    own = kind.startswith(("function_call", "custom_tool_call"))
    return not own and (kind.endswith(("_call", "_output")) or kind in (*_CALLS, "mcp_approval_response"))


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Input = Annotated[list[Item], FIRST_ERROR, BeforeValidator(_as_items, str | list[Item])]


def conversation_of(instructions: str | None, items: Sequence[Item], earlier: int) -> Conversation:
    """The first `earlier` items did not come in this request's `input`."""
    conversation = Conversation()
    conversation.add_content("system", instructions or "")
    newest = max((at for at, item in enumerate(items, -earlier) if item.role == "user"), default=-1)
    last_calls: dict[str, str] = {}
    for index, item in enumerate(items, -earlier):
        conversation.attachments.newest = index == newest >= 0
        where = f"input[{index}]" if index >= 0 else "previous_response_id"
        if _is_foreign(item.kind):
            _add_foreign(conversation, item, where, last_calls)
        else:
            _add(conversation, item, where)
    return conversation


def _add(conversation: Conversation, item: Item, where: str) -> None:
    attachments = conversation.attachments

    def needed(field: str) -> Any:
        if (value := getattr(item, field, None)) is None:
            raise InvalidRequest(f"'{where}.{field}' is required.", f"{where}.{field}")
        return value

    def pieces(field: str) -> list[Piece]:
        parts = enumerate(needed(field))
        return joined((_piece(part, attachments, f"{where}.{field}[{at}]") for at, part in parts), "\n")

    match item.kind:
        case "message":
            role = "system" if item.role == "developer" else needed("role")
            conversation.add_content(role, *pieces("content"))
        case "reasoning":
            if parts := item.content or item.summary:
                conversation.add_reasoning("\n".join(_text(part, where) for part in parts))
            elif getattr(item, "encrypted_content", None):
                attachments.ignore("encrypted_content", where)
        case "function_call" | "custom_tool_call":
            arguments = needed("arguments") if item.kind == "function_call" else {"input": needed("input")}
            conversation.add_call(needed("call_id"), flat_name(needed("name"), item.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            if conversation.has_call(item.call_id) or (item.call_id and not item.name):
                conversation.add_result(needed("call_id"), pieces("output"), where)
            else:  # an agent may pass on a tool's output that no call of this conversation asked for
                head = labelled("", Tool=item.name and flat_name(item.name, item.namespace))
                conversation.add_content("user", *joined([head, *pieces("output")], ""))
        case "compaction":
            conversation.add_content(
                "user", attachments.note("a summary of the conversation so far", item.kind, where)
            )
        case "current_time_reminder":
            conversation.add_content("system", f"The time is {needed('current_time')}.")
        case "reasoning_deadline":
            attachments.ignore(item.kind, where)
        case "additional_tools":
            needed("tools")
        case kind:
            raise InvalidRequest(
                f"'{where}' has the type '{kind[:40]}', which is not supported. Send messages, reasoning, "
                "and tools' calls and outputs.",
                where,
            )


def _add_foreign(conversation: Conversation, item: Item, where: str, last_calls: dict[str, str]) -> None:
    """The call or the output of one of OpenAI's own tools, as if that tool were a function."""
    kind, given = item.kind, item._given
    tool = kind.removesuffix("_output").removesuffix("_call")
    fields = {key: value for key, value in given.items() if key not in _BOOKKEEPING and value is not None}
    if kind.endswith("_call") or kind in _CALLS:
        if not (fields or item.id or item.call_id):
            raise InvalidRequest(f"'{where}' is a {kind[:40]} with no 'id' or 'call_id'.", where)
        call_id = last_calls[tool] = item.call_id or item.id or f"{tool}_{where}"
        result = {key: fields.pop(key) for key in _RESULTS if key in fields and tool in _HOSTED}
        name, arguments = tool, fields
        if item.name and "arguments" in fields:
            name, arguments = flat_name(item.name, fields.get("server_label")), fields["arguments"]
        elif list(fields) == ["arguments"]:
            arguments = fields["arguments"]
        conversation.add_call(call_id, name, arguments if isinstance(arguments, str | dict) else fields)
        if tool not in _HOSTED:
            return
        if tool == "image_generation" and result.get("result"):
            result["result"] = conversation.attachments.note("an image", kind, where)
        fields = result or {"status": given.get("status") or "completed"}
    else:
        named = (item.call_id, given.get("approval_request_id"), item.id, last_calls.get(tool))
        call_id = next((each for each in named if isinstance(each, str) and conversation.has_call(each)), "")
        if given.get("status") in ("failed", "incomplete"):
            fields["status"] = given["status"]

    pieces: list[Piece]
    match fields:
        case {"tools": _} if kind == "tool_search_output":
            found = [(one, each.name) for each in item.tools or () for one in each.tools]
            names = [each.name or each.type for each in item.tools or () if not each.tools]
            names += [flat_name(one.name, namespace) for one, namespace in found]
            pieces = [f"Tools found: {', '.join(names) or 'none'}."]
        case {"output": {"image_url": str(url)}}:
            pieces = [ImagePart(url, f"{where}.output", newest=False)]
        case {"output": {"type": "computer_screenshot"}}:
            pieces = [conversation.attachments.note("an image", "computer_screenshot", where)]
        case _:
            [value] = fields.values() if list(fields) in (["output"], ["result"]) else [fields]
            pieces = [conversation.as_text(value, kind, where)]
    if call_id:
        conversation.add_result(call_id, pieces, where)
    else:
        conversation.add_content("user", *joined([labelled("", Tool=tool), *pieces], ""))


def _piece(part: ItemPart, attachments: Attachments, where: str) -> Piece:
    if part.type == "input_file":
        return attachments.file(part.as_dict(), part.type, where)
    if part.type in MEDIA:
        return attachments.unreadable(MEDIA[part.type], part.type, where)
    if part.type != "input_image":
        return _text(part, where)
    if part.image_url is not None:
        return ImagePart(part.image_url, where, part.detail, part.type, attachments.newest)
    if attachments.newest:
        raise InvalidRequest(f"'{where}' needs an 'image_url'. An image cannot be named by 'file_id'.", where)
    return attachments.note("an image", part.type, where)


def _text(part: ItemPart, where: str) -> str:
    if part.type not in _TEXT_PARTS:
        raise no_media(part.type, where)
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise InvalidRequest(f"'{where}' has no text.", where)
    return text
