"""Earlier calls and reasoning, in the form that a model's template takes."""

import hashlib
import json
import re
from collections import deque
from typing import Any

from serve_app.config.formats import ToolFormat
from serve_app.gateway.text.chat.features import TemplateFeatures
from serve_app.gateway.text.chat.messages import Message
from serve_app.gateway.text.parsers.tools import write_calls
from serve_app.gateway.text.tokenizer.controls import ESCAPE


def adapt_history(messages: list[Message], features: TemplateFeatures, form: ToolFormat) -> list[Message]:
    """It changes the messages, which `normalise` has copied."""
    if not features.knows_calls:
        messages = _with_calls_as_text(messages, form)
    elif form.call_ids != "any":
        _rename_calls(messages, form)
    if features.one_call_a_turn:
        messages = _with_calls_in_turn(messages)
    for message in messages:
        if message["role"] != "assistant":
            continue
        for call in message.get("tool_calls", ()) if features.arguments_as_text else ():
            if not isinstance(arguments := call["function"]["arguments"], str):
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if features.reasoning_in and reasoning and isinstance(reasoning, str):
            _place_reasoning(message, reasoning, features.reasoning_in, features)
    return messages


def _place_reasoning(message: Message, reasoning: str, key: str, features: TemplateFeatures) -> None:
    text = message["content"]
    if key == "content":
        parts = [{"type": "text", "text": text}] if text else []
        message["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]
    elif features.refuses_text_beside_reasoning and text and "tool_calls" in message:
        message[key], message["content"] = f"{reasoning}\n\n{text}", ""
    else:
        message.setdefault(key, reasoning)


def _with_calls_in_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls as one turn each, followed by its result."""
    result: list[Message] = []
    pending = deque(messages)
    while pending:
        message = pending.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        answers = []
        while pending and pending[0]["role"] == "tool":
            answers.append(pending.popleft())
        order = {str(call.get("id")): position for position, call in enumerate(calls)}
        answers.sort(key=lambda answer: order.get(str(answer.get("tool_call_id")), len(calls)))
        for position, call in enumerate(calls):
            turn = {"role": message["role"], "content": ""} if position else message
            result += ({**turn, "tool_calls": [call]}, *answers[position : position + 1])
        result += answers[len(calls) :]
    return result


def _rename_calls(messages: list[Message], form: ToolFormat) -> None:
    """A conversation may have begun on another model, so its ids are whatever the client kept."""
    renamed: dict[str, str] = {}
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            given = str(call.get("id", ""))
            if form.call_ids == "nine_characters":
                call["id"] = renamed[given] = _nine_characters(given)
            else:
                call["id"] = renamed[given] = f"functions.{call['function']['name']}:{count}"
            count += 1
        if message["role"] == "tool" and (given := str(message.get("tool_call_id", ""))) in renamed:
            message["tool_call_id"] = renamed[given]


def _nine_characters(call_id: str) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.replace(ESCAPE, "").encode(errors="replace")).hexdigest()[:9]


def _with_calls_as_text(messages: list[Message], form: ToolFormat) -> list[Message]:
    """Write calls and their results as ordinary turns, for a template that would drop them."""
    result: list[Message] = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            # Many templates insist that roles alternate.
            if previous_role == "tool":
                result[-1]["content"] += f"\n{text}"
            else:
                result.append({"role": "user", "content": text})
        elif "tool_calls" in message:
            functions: list[dict[str, Any]] = [call["function"] for call in message["tool_calls"]]
            calls = write_calls(form, [(function["name"], function["arguments"]) for function in functions])
            text = "\n".join(filter(None, (message["content"], calls)))
            result.append({"role": message["role"], "content": text})
        else:
            result.append(message)
        previous_role = message["role"]
    return result
