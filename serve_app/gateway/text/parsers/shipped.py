"""Reading a reply by the response template that ships with its model, through Transformers."""

import json
from collections.abc import Mapping
from typing import Any

from serve_app.core.errors import GenerationFailed, StartFailed
from serve_app.gateway.text.parsers.parts import Call, Content, Part, Reasoning
from serve_app.gateway.text.parsers.reply import Reading

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")
_MISFIT = "The reply does not fit the model's response template."


def load_shipped(response_template: Mapping[str, Any], *, needed: bool) -> Any:
    """None if it cannot be used and the settings did not ask for it."""
    try:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        return load_response_template(dict(response_template))
    except (ImportError, ValueError, TypeError, KeyError) as error:
        if needed:
            raise StartFailed(
                f"The model's 'response_template' needs `pip install transformers`, or is faulty: {error}"
            ) from error
        return None


class ShippedParser:
    """As `ReplyParser`, but a call comes only once it is whole."""

    def __init__(self, reading: Reading) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        tools = [{"name": name, "parameters": dict(schema)} for name, schema in reading.tools.items()]
        self._parser = ResponseParser(reading.shipped, prefix=reading.prompt, tools=tools)
        self._tools = reading.tools
        self._calls = 0
        self._hidden: set[str] = set()
        self.reasoning = self.calling = False
        self._parts(self._parser.initial_events)

    def hold_calls(self) -> None:
        pass

    def feed(self, text: str, *, special: bool = False) -> list[Part]:
        if special:
            self._hidden.add(text)
        try:
            return self._parts(self._parser.feed(text))
        except (ValueError, KeyError, TypeError):
            raise GenerationFailed(_MISFIT) from None

    def finish(self, *, cut: bool = False) -> list[Part]:
        try:
            parts = self._parts(self._parser.finalize()[1])
        except (ValueError, KeyError, TypeError):
            if cut:
                return []
            raise GenerationFailed(_MISFIT) from None
        return [part for part in parts if not (cut and isinstance(part, Call))]

    def _parts(self, events: list[dict[str, Any]]) -> list[Part]:
        parts: list[Part] = []
        for event in events:
            kind, field = event["type"], event["field"]
            if field in _REASONING_FIELDS:
                self.reasoning = kind != "region_close"
            if kind == "region_chunk" and field in (*_REASONING_FIELDS, "content"):
                if event["text"] not in self._hidden:
                    parts.append((Content if field == "content" else Reasoning)(event["text"]))
            elif kind == "region_close" and field == "tool_calls":
                value = event["value"]
                parts += map(self._call, value if isinstance(value, list) else [value])
        return parts

    def _call(self, call: Any) -> Part:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or str(function.get("name")) not in self._tools:
            return Content(json.dumps(function or call))
        self._calls += 1
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return Call(self._calls - 1, function["name"], text)
