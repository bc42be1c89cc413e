"""Making sure that no message is lost. Many templates skip, without a word, a role that they do not know."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat

_ALWAYS_SHOWN = ("user", "assistant", "tool", "function")
_INSTRUCTIONS = ("system", "developer")
_MARK = re.compile(r"forebay_\d+_reached")


def render_all(chat: Chat, render: Callable[[Chat], str]) -> str:
    """A late instruction that the template skips becomes a user's turn. Any other skipped role is refused."""
    try:
        text = render(chat)  # which also checks the messages' form
    except InvalidRequest:
        if (joined := _with_remarks_in_results(chat)) is None:
            raise
        text = render(chat := joined)
    roles = [message["role"].strip().lower() for message in chat.messages]
    marks = {
        index: f"forebay_{index}_reached"
        for index, role in enumerate(roles)
        if role not in _ALWAYS_SHOWN and (index or role not in _INSTRUCTIONS)
    }
    if not marks:
        return text
    messages: list[Mapping[str, object]] = list(chat.messages)
    marked = [{**each, "content": marks[at]} if at in marks else each for at, each in enumerate(messages)]
    shown = set(_MARK.findall(render(replace(chat, messages=marked))))
    skipped = [index for index, mark in marks.items() if mark not in shown]
    for index in skipped:
        if roles[index] not in _INSTRUCTIONS:
            raise InvalidRequest(
                f"messages[{index}] has the role '{roles[index][:40]}', which this model's chat template "
                "would leave out. Use system, user, assistant or tool.",
                "messages",
            )
        messages[index] = {**messages[index], "role": "user"}
    return render(replace(chat, messages=messages)) if skipped else text


def _with_remarks_in_results(chat: Chat) -> Chat | None:
    """Agents add text after a tool's result, where a template whose roles must alternate refuses it."""
    if not isinstance(chat.messages, list):
        return None
    messages: list[Mapping[str, object]] = []
    for message in chat.messages:
        match messages[-1:], message:
            case [{"role": "tool", "content": str(result)}], {"role": "user", "content": str(remark)}:
                messages[-1] = {**messages[-1], "content": f"{result}\n\n{remark}"}
            case _:
                messages.append(message)
    return replace(chat, messages=messages) if len(messages) < len(chat.messages) else None
