"""Chat messages from the blocks and items in which agents' API formats keep a conversation."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import ImagePart
from serve_app.gateway.text.chat.attachments import Attachments

Piece = str | ImagePart

_DATA_URL = re.compile(r"data:[\w/+.;=-]*;base64,")


def function_tool(
    name: str, description: str | None, parameters: Mapping[str, Any] | None, *, strict: bool = False
) -> dict[str, Any]:
    """A tool in the form that chat templates take."""
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": (function | {"strict": True}) if strict else function}


def no_media(kind: str, where: str) -> InvalidRequest:
    return InvalidRequest(
        f"'{where}' has the type '{kind[:40]}', but only text and images are supported.", where
    )


def joined(pieces: Iterable[Piece], between: str) -> list[Piece]:
    """Neighbouring texts become one. Nothing goes between a text and an image."""
    if len(pieces := list(pieces)) < 2:
        return pieces
    result: list[Piece] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        alike = list(run)
        result += [between.join(map(str, alike))] if is_text else alike
    return result


class Conversation:
    """Builds the plain form that every template takes: one system message, first, and no role twice in a row.

    A later system text stays where it is, as the user's, so the prompt before it stays in the prefix cache.
    """

    def __init__(self) -> None:
        self.attachments = Attachments()
        self._turns: list[dict[str, Any]] = []
        self._calls: dict[str, tuple[int, str]] = {}  # by id: the call's place, and the tool's name

    def add_content(self, role: str, *pieces: Piece) -> None:
        if role == "system" and not any(pieces):
            return
        if role == "system" and self._turns and self._turns[-1]["role"] != "system":
            role = "user"
        self._turn(role)["content"].extend(pieces)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Mapping[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        calls = self._turn("assistant").setdefault("tool_calls", [])
        self._calls[call_id] = len(calls), name
        calls.append(call)

    def has_call(self, call_id: str | None) -> bool:
        return call_id in self._calls

    def as_text(self, value: Any, kind: str, where: str) -> str:
        """What another server's own tool gave, as JSON, with a note for what only that server can read."""

        def readable(item: Any, key: str = "") -> Any:
            if isinstance(item, dict):
                return {name: readable(each, name) for name, each in item.items() if each is not None}
            if isinstance(item, list):
                return [readable(each) for each in item]
            if key.startswith("encrypted_"):
                return self.attachments.note("encrypted content", key, where)
            media = isinstance(item, str) and _DATA_URL.match(item)
            return self.attachments.note("a file", kind, where) if media else item

        return value if isinstance(value, str) else json.dumps(readable(value), ensure_ascii=False)

    def add_result(self, call_id: str, pieces: Sequence[Piece], where: str) -> None:
        if call_id not in self._calls:
            raise InvalidRequest(
                f"'{where}' answers the call '{call_id[:64]}', but no call before it has that id.", where
            )
        place, name = self._calls[call_id]
        turn = {"role": "tool", "tool_call_id": call_id, "name": name, "content": pieces, "place": place}
        self._turns.append(turn)

    def messages(self) -> list[dict[str, Any]]:
        # Most templates drop the ids, so only its place tells a model which call a result answers.
        runs = (run for _, run in groupby(self._turns, itemgetter("role")))
        return [_message(turn) for run in runs for turn in sorted(run, key=lambda turn: turn.get("place", 0))]

    def _turn(self, role: str) -> dict[str, Any]:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _content(value) if key in ("content", "reasoning_content") else value
        for key, value in turn.items()
        if key != "place"
    }


def _content(pieces: Iterable[Piece]) -> str | list[Piece]:
    match merged := joined(filter(None, pieces), "\n\n"):
        case []:
            return ""
        case [str(text)]:
            return text
    return merged
