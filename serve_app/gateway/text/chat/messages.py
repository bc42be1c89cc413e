"""OpenAI's messages, checked and put in the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from serve_app.core.errors import InvalidRequest

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {"function": "tool"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")


def normalise(messages: Any, *, knows_developer: bool) -> list[Message]:
    """Every content becomes a string, and the arguments of a tool call an object if they can."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequest("'messages' must be a list of at least one message.", "messages")
    result = []
    for index, given in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str) or not given["role"]:
            raise InvalidRequest(f"{where} must be an object with a 'role' and a 'content'.", "messages")
        # Templates ask `'tool_calls' in message`, so a null must not look like a value.
        message = {key: value for key, value in given.items() if value is not None}
        message["role"] = _ROLES.get(message["role"].strip().lower(), message["role"])
        if message["role"] == "assistant":
            _modernise_reply(message, where)
        if message["role"] == "developer" and not knows_developer:
            message["role"] = "system"
        if "content" not in message and message["role"] not in ("assistant", "tool"):
            raise InvalidRequest(f"{where} has no 'content'.", "messages")
        message["content"] = _text_of(message.get("content", ""), where)
        if calls := message.pop("tool_calls", None):
            if not isinstance(calls, list | tuple):
                raise InvalidRequest(f"{where}.tool_calls must be a list.", "messages")
            message["tool_calls"] = [_parsed_call(call, where) for call in calls]
        result.append(message)
    return result


def with_instruction(messages: list[Message], instruction: str, *, knows_system: bool) -> list[Message]:
    first = messages[0]
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instruction}"}, *messages[1:]]
    if knows_system:
        return [{"role": "system", "content": instruction}, *messages]
    return [{**first, "content": f"{instruction}\n\n{first['content']}"}, *messages[1:]]


def _modernise_reply(message: Message, where: str) -> None:
    """Move thinking parts to `reasoning_content`, and the older `function_call` to `tool_calls`."""
    if function := message.pop("function_call", None):
        message.setdefault("tool_calls", [{"id": "call_0", "type": "function", "function": function}])
    if isinstance(refusal := message.get("refusal"), str) and not message.get("content"):
        message["content"] = refusal
    if not isinstance(parts := message.get("content"), list | tuple):
        return
    thoughts, message["content"] = [], []
    for part in parts:
        if isinstance(part, Mapping) and part.get("type") in _THOUGHT_PARTS:
            thoughts.append(_text_of(part.get(part["type"]) or part.get("text") or "", where))
        else:
            message["content"].append(part)
    if any(thoughts) and not (message.get("reasoning_content") or message.get("reasoning")):
        message["reasoning_content"] = "\n".join(filter(None, thoughts))


def _text_of(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{where}.content must be a string or a list of text parts.", "messages")
    return "\n".join(text_of_part(part, where) for part in content)


def text_of_part(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(kind, str) or kind not in _TEXT_PARTS:
        raise InvalidRequest(
            f"{where}.content has a part of type '{str(kind)[:40]}', but only text and images are supported.",
            "messages",
        )
    if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        raise InvalidRequest(f"A part of {where}.content has no string in '{_TEXT_PARTS[kind]}'.", "messages")
    return text


def _parsed_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if isinstance(call, Mapping) and isinstance(custom := call.get("custom"), Mapping) and not function:
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
        call = {"id": call.get("id", ""), "type": "function"}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidRequest(f"Each of {where}.tool_calls needs a 'function' with a 'name'.", "messages")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # The model may have written them badly, and must be able to hear so in the next turn.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**function, "arguments": arguments}}
