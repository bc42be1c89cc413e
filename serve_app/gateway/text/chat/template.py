"""A chat as the text of a prompt."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from serve_app.config.formats import ToolFormat
from serve_app.core.errors import InvalidRequest, StartFailed
from serve_app.core.prompt import Chat
from serve_app.gateway.text.chat.features import MARK, find_features, taking_plain_text
from serve_app.gateway.text.chat.history import adapt_history
from serve_app.gateway.text.chat.images import filling_slots
from serve_app.gateway.text.chat.messages import Message, normalise, with_instruction
from serve_app.gateway.text.chat.sandbox import Render, compile_template
from serve_app.gateway.text.parsers.tools import describe, function_of
from serve_app.gateway.text.tokenizer.controls import ESCAPE, ControlTokens
from serve_app.models.files import read_text

_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")
_DEFAULT_SYSTEM = "You are a helpful assistant with some tools."
_ALWAYS_SHOWN = ("user", "assistant", "tool", "function")
_INSTRUCTIONS = ("system", "developer")
_REACHED = re.compile(r"forebay_\d+_reached")


def template_source(setting: str) -> str:
    """The template that a `chat_template` setting holds or names."""
    if "{{" in setting or "{%" in setting:
        return setting
    if (source := read_text(Path(setting).expanduser())) is None:
        raise StartFailed(f"'chat_template' is neither a Jinja template nor an existing file: {setting}")
    return source


class ChatTemplate:
    def __init__(
        self, source: str, named_tokens: Mapping[str, str], defaults: Mapping[str, Any] = {}
    ) -> None:
        self.source = source
        self._defaults = defaults  # the operator's variables, which may hold control tokens
        self._render = taking_plain_text(compile_template(source, named_tokens))
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._words = frozenset(re.findall(r"""['".](\w+)""", source))  # the keys and values that it knows
        self.features = find_features(self._render, source)

    def prompt(self, chat: Chat, form: ToolFormat, controls: ControlTokens) -> str:
        """The whole chat, with only those control tokens that the template and the assistant wrote."""
        escaped = _render_all(chat, lambda each: self.render(each, form, controls))
        if ESCAPE in escaped:
            # Most escapes, as of a `<` that ends a message, turn out to have been needless.
            with suppress(InvalidRequest):
                plain = _render_all(chat, lambda each: self.render(each, form))
                return escaped if controls.changes_tokens(escaped, plain) else plain
        return escaped

    def render(self, chat: Chat, form: ToolFormat, controls: ControlTokens | None = None) -> str:
        """With `controls`, their spellings are escaped in all but the assistant's own turns."""
        for name in _RESERVED:
            if name in chat.template_kwargs:
                raise InvalidRequest(f"'chat_template_kwargs' may not set '{name}'.", "chat_template_kwargs")
        messages = normalise(chat.messages, knows_developer=self._knows_developer)
        tools = [_shown(tool) for tool in chat.tools or ()] or None
        variables = dict(chat.template_kwargs)
        if controls:
            messages = [_escaped_message(each, controls.escape) for each in messages]
            tools = tools and _escaped(
                tools, lambda text: text if text in self._words else controls.escape_name(text)
            )
            variables = {name: _escaped(value, controls.escape) for name, value in variables.items()}
        variables = {**self._defaults, **variables}
        if not self.features.knows_system and [each["role"] for each in messages[:2]] == ["system", "user"]:
            messages = with_instruction(messages[1:], messages[0]["content"], knows_system=False)
        messages = adapt_history(messages, self.features, form)
        if tools and self.features.tools_in is None:
            messages = with_instruction(
                messages, describe(form, tools), knows_system=self.features.knows_system
            )
        elif tools and self.features.tools_in == "system_message":
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": _DEFAULT_SYSTEM})
            messages[0]["tools"] = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        render = filling_slots(self._render, chat.image_text) if chat.image_text else self._render
        if chat.continue_final_message:
            return self._continue(render, messages, tools, variables)
        return render(messages, tools, chat.add_generation_prompt, variables)

    def _continue(self, render: Render, messages: list[Message], tools: Any, variables: Any) -> str:
        """Render up to the end of the last message's text, without the tokens that close its turn."""
        if isinstance(content := messages[-1]["content"], str):
            messages[-1]["content"] += f"{MARK} "
        else:
            content[-1][content[-1]["type"]] += f"{MARK} "
        text, found, rest = render(messages, tools, False, variables).rpartition(MARK)
        if not found:
            raise InvalidRequest(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        # A template that trims the space after the mark would have trimmed the message's own.
        return text if rest.startswith(" ") else text.rstrip()


def _shown(tool: Mapping[str, Any]) -> dict[str, Any]:
    """`strict` is for the grammar. The prompt is the same with it and without."""
    return {**tool, "function": {key: value for key, value in function_of(tool).items() if key != "strict"}}


def _escaped_message(message: Message, escape: Callable[[str], str]) -> Message:
    role = message["role"]
    if role != "assistant":
        escaped = {escape(key): _escaped(value, escape) for key, value in message.items()}
        return escaped | {"role": role} if role.isalpha() else escaped
    # The model wrote the rest of its turn, but not these.
    for labelled in (message, *message.get("tool_calls", ())):
        labelled |= {key: _escaped(labelled[key], escape) for key in ("id", "name") if key in labelled}
    return message


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, dict):
        return {_escaped(key, escape): _escaped(item, escape) for key, item in value.items()}
    return [_escaped(item, escape) for item in value] if isinstance(value, list | tuple) else value


def _render_all(chat: Chat, render: Callable[[Chat], str]) -> str:
    """Many templates skip, without a word, a role that they do not know.

    A late instruction that this one skips becomes a user's turn. Any other skipped role is refused.
    """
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
    shown = set(_REACHED.findall(render(replace(chat, messages=marked))))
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
