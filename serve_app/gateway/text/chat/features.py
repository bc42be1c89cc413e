"""What a chat template does with tools, calls and reasoning, found by trying it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.text.chat.messages import Message
from serve_app.gateway.text.chat.sandbox import Render

MARK = "forebay_4f1c9e_mark"  # given to a template, to see whether and where it comes out
SAMPLE_CALL = ("forebay_tool", {"forebay_key": "forebay_value"})

_USER = {"role": "user", "content": "Hi"}
_PARAMETERS = {
    "type": "object",
    "properties": {"forebay_key": {"type": "string", "description": ""}},
    "required": [],
}
_TOOL = {
    "type": "function",
    "function": {"name": SAMPLE_CALL[0], "description": "", "parameters": _PARAMETERS},
}
_THINKING_ON = {"enable_thinking": True, "thinking": True}


@dataclass(frozen=True, kw_only=True)
class TemplateFeatures:
    knows_system: bool
    roles_with_names: frozenset[str]  # those whose messages' `name` it shows
    tools_in: Literal["variable", "system_message"] | None
    knows_calls: bool
    opens_turn: str  # what it writes between a question and the reply
    sample_turn: str  # what it writes for a turn that makes `SAMPLE_CALL`; empty if it leaves calls out
    arguments_as_text: bool
    one_call_a_turn: bool  # it refuses a turn's second call, or leaves it out
    reasoning_in: str | None  # a message's key, or "content" for a thinking part
    refuses_text_beside_reasoning: bool  # in a turn with calls


def taking_plain_text(render: Render) -> Render:
    """A vision model's template may read only a list of parts, and skip a plain string without a word."""

    def in_parts(messages: list[Message], tools: Any, prompt: bool, extra: Mapping[str, Any]) -> str:
        listed = [
            {**each, "content": [{"type": "text", "text": text}]}
            if isinstance(text := each.get("content"), str)
            else each
            for each in messages
        ]
        return render(listed, tools, prompt, extra)

    for candidate in (render, in_parts):
        with suppress(InvalidRequest):
            if MARK in candidate([{"role": "user", "content": MARK}], None, True, {}):
                return candidate
    return render


def find_features(render: Render, source: str) -> TemplateFeatures:
    def shown(messages: list[Message], *, tools: bool = True, prompt: bool = False, **extra: Any) -> str:
        try:
            return render(messages, [_TOOL] if tools else None, prompt, extra)
        except InvalidRequest:
            return ""

    def turn(arguments: Any) -> Message:
        function = {"name": SAMPLE_CALL[0], "arguments": arguments}
        call = {"id": "forebay01", "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    tools_in: Literal["variable", "system_message"] | None = None
    if SAMPLE_CALL[0] in shown([_USER], prompt=True):
        tools_in = "variable"
    elif MARK in shown([{"role": "system", "content": "", "tools": MARK}, _USER], prompt=True):
        tools_in = "system_message"

    reply, sample, as_text = {"role": "assistant", "content": "Hello"}, "", False
    for arguments in (SAMPLE_CALL[1], json.dumps(SAMPLE_CALL[1])):
        # A template that prints an object as Python does was written for arguments as text.
        text = shown([_USER, turn(arguments)]).rpartition(_USER["content"])[2]
        if not sample and "forebay_value" in text and str(SAMPLE_CALL[1]) not in text:
            reply, sample, as_text = turn(arguments), text, isinstance(arguments, str)

    thoughts: dict[str, Any] = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), MARK)
    thoughts["content"] = [{"type": "thinking", "thinking": MARK}]
    texts = {key: shown([_USER, {**reply, key: value}], **_THINKING_ON) for key, value in thoughts.items()}
    # A template that does not know a thinking part may print it whole, quotes and all.
    key = next((key for key, text in texts.items() if re.search(f"(?<![\"']){MARK}", text)), None)
    doubled = shown([_USER, {**reply, "tool_calls": reply.get("tool_calls", []) * 2}])
    speaker = {"content": "Hi", "name": MARK}
    named = {role: [speaker | {"role": role}, _USER] for role in ("system", "developer")}
    named |= {"user": [speaker | {"role": "user"}], "assistant": [_USER, speaker | {"role": "assistant"}]}
    return TemplateFeatures(
        roles_with_names=frozenset(role for role in named if MARK in shown(named[role], tools=False)),
        knows_system=MARK in shown([{"role": "system", "content": MARK}, _USER], tools=False, prompt=True),
        tools_in=tools_in,
        knows_calls=bool(sample) or (tools_in == "variable" and "tool_calls" in source),
        opens_turn=shown([_USER], prompt=True).rpartition(_USER["content"])[2],
        sample_turn=sample,
        arguments_as_text=as_text,
        one_call_a_turn=bool(sample) and doubled.count("forebay_value") < 2,
        reasoning_in=key,
        refuses_text_beside_reasoning=bool(key and not shown([_USER, {**reply, key: MARK, "content": "Hi"}])),
    )
