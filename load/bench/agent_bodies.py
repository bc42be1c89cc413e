"""One made-up conversation of a coding agent, as each API format sends it."""

import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from load.prompts import prose

Json = dict[str, Any]
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "The file."}}}
_TOOLS = [{"name": f"tool_{number}", "description": "Reads a file. " * 8} for number in range(12)]
_SYSTEM, _TASK = "You are a coding agent.", "Mend the tests."
_FRAME_TOKENS = 45  # about what a template and a call add to a step


class Step(NamedTuple):
    """The model says something and calls a tool, which answers."""

    id: str
    remark: str
    arguments: Json
    result: str


def step(chance: random.Random, tokens: int) -> Step:
    lines = (f"{prose(chance, 8)} <{chance.randrange(10)}" for _ in range((tokens - _FRAME_TOKENS) // 11 - 1))
    return Step(f"call{chance.getrandbits(20):05x}", prose(chance, 11), {"path": "a.py"}, "\n".join(lines))


def chat(steps: list[Step]) -> Json:
    messages: list[Json] = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": _TASK}]
    for each in steps:
        function = {"name": "tool_0", "arguments": json.dumps(each.arguments)}
        calls = [{"id": each.id, "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": each.remark, "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": each.id, "content": each.result})
    tools = [{"type": "function", "function": {**tool, "parameters": _SCHEMA}} for tool in _TOOLS]
    return {"messages": messages, "tools": tools, "max_tokens": 1}


def responses(steps: list[Step], previous_id: str | None = None, *, store: bool = False) -> Json:
    items: list[Json] = [] if previous_id else [{"role": "user", "content": _TASK}]
    for each in steps[-1:] if previous_id else steps:
        arguments = json.dumps(each.arguments)
        items += (
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": each.remark}],
            },
            {"type": "function_call", "call_id": each.id, "name": "tool_0", "arguments": arguments},
            {"type": "function_call_output", "call_id": each.id, "output": each.result},
        )
    tools = [{"type": "function", **tool, "parameters": _SCHEMA, "strict": False} for tool in _TOOLS]
    body = {"instructions": _SYSTEM, "input": items, "tools": tools, "max_output_tokens": 1}
    return body | {"store": store, "previous_response_id": previous_id}


def messages(steps: list[Step]) -> Json:
    turns: list[Json] = [{"role": "user", "content": _TASK}]
    for each in steps:
        call = {"type": "tool_use", "id": each.id, "name": "tool_0", "input": each.arguments}
        result = {"type": "tool_result", "tool_use_id": each.id, "content": each.result}
        turns.append({"role": "assistant", "content": [{"type": "text", "text": each.remark}, call]})
        turns.append({"role": "user", "content": [result]})
    tools = [{**tool, "input_schema": _SCHEMA} for tool in _TOOLS]
    return {"system": _SYSTEM, "messages": turns, "tools": tools, "max_tokens": 1}


FORMATS: dict[str, tuple[str, Callable[[list[Step], str | None], Json]]] = {
    "chat": ("/v1/chat/completions", lambda steps, _: chat(steps)),
    "Responses": ("/v1/responses", lambda steps, _: responses(steps)),
    "stored Responses": ("/v1/responses", lambda steps, last_id: responses(steps, last_id, store=True)),
    "Messages": ("/v1/messages", lambda steps, _: messages(steps)),
}
"""Each one's path, and its body for those steps and the id of the last reply."""
