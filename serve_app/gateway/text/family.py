"""Which formats a model writes: as its settings say, or as its chat template shows."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from serve_app.config.formats import SHIPPED, NamedToolFormat, ReasoningFormat, ToolFormat, families
from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.core.prompt import Chat
from serve_app.gateway.text.chat.features import SAMPLE_CALL, TemplateFeatures
from serve_app.gateway.text.chat.template import ChatTemplate, template_source
from serve_app.gateway.text.parsers.patterns import call_syntax
from serve_app.gateway.text.parsers.shipped import load_shipped
from serve_app.gateway.text.parsers.tools import write_calls


@dataclass(frozen=True, kw_only=True)
class Family:
    templates: dict[str, ChatTemplate]  # "default", and for a few models "tool_use"
    tool_format: ToolFormat
    reasoning_format: ReasoningFormat | None
    reasons: bool  # whether the model is known to reason. If not, `reasoning_format` is only a guess
    shipped: Any = None  # the model's own response template, where that is what reads its replies
    warning: str | None = None

    def template_for(self, chat: Chat) -> ChatTemplate | None:
        return (self.templates.get("tool_use") if chat.tools else None) or self.templates.get("default")

    def unread(self, chat: Chat) -> list[str]:
        """The names of the chat's parts that the template has no place for."""
        if (template := self.template_for(chat)) is None or not isinstance(chat.messages, list | tuple):
            return []  # it is refused later
        messages = [each for each in chat.messages if isinstance(each, dict)]
        named_roles = {str(each.get("role")).strip().lower() for each in messages if each.get("name")}
        unread = {
            "documents": "documents" in chat.template_kwargs and "documents" not in template.source,
            # A tool result's name only repeats that of its call.
            "messages.name": named_roles - {"tool", "function"} - template.features.roles_with_names,
            "messages.audio": any(each.get("audio") for each in messages),
        }
        return [name for name, found in unread.items() if found]

    def patterns(self) -> str:
        """All the text of its formats, in which to look for special tokens."""
        formats = (self.tool_format, self.reasoning_format)
        return "\0".join(text for form in formats if form for text in _strings(form.model_dump()))


def load_family(
    settings: ModelSettings,
    sources: Mapping[str, str],
    named_tokens: Mapping[str, str],
    response_template: Mapping[str, Any] | None = None,
) -> Family:
    if settings.chat_template:
        sources = {"default": template_source(settings.chat_template)}

    def compiled(*names: str) -> dict[str, ChatTemplate]:
        defaults = settings.chat_template_kwargs
        return {
            name: ChatTemplate(sources[name], named_tokens, defaults) for name in names if name in sources
        }

    templates = compiled("tool_use", "default") if settings.task == "generate" else {}
    template = next(iter(templates.values()), None)
    source = "".join(one.source for one in templates.values())
    tools = _tool_format(settings.tool_format, source, template.features if template else None)
    reasoning = _reasoning_format(settings.reasoning_format, source, tools)
    asked = SHIPPED in (settings.tool_format, settings.reasoning_format)
    if asked and not response_template:
        raise StartFailed(
            f"The format '{SHIPPED}' reads replies by the 'response_template' in tokenizer_config.json, and "
            f"'{settings.model}' has none. Use 'auto'."
        )
    shipped = (
        load_shipped(response_template, needed=asked) if response_template and (asked or not tools) else None
    )
    warning = None
    if template and not (tools or shipped) and (template.features.tools_in or template.features.sample_turn):
        warning = (
            f"The chat template of '{settings.name}' has tools in a form that Forebay does not know, so its "
            "calls may come back as plain text. Name or declare a 'tool_format' (docs/tools.md)."
        )
    if settings.task == "embed":
        try:
            templates = compiled("default")
        except StartFailed as error:  # plain texts need no template
            warning = f"'{settings.name}' cannot embed messages. {error}"
    guess = None if settings.reasoning_format == "none" else families().reasoning["think"]
    return Family(
        templates=templates,
        tool_format=tools or families().tools["hermes"],
        reasoning_format=reasoning or guess,
        reasons=reasoning is not None,
        shipped=shipped,
        warning=warning,
    )


def _tool_format(
    setting: str | ToolFormat, source: str, features: TemplateFeatures | None
) -> ToolFormat | None:
    if not isinstance(setting, str):
        return setting
    declared = families().tools
    named = [form for name, form in declared.items() if setting == name or setting in form.names]
    named.sort(key=lambda form: form is not declared.get(setting))
    best = max(named or declared.values(), key=lambda form: _fit(form, source, features))
    return best if named or any(_fit(best, source, features)) else None


def _fit(form: NamedToolFormat, source: str, features: TemplateFeatures | None) -> tuple[int, bool, bool]:
    """How much of the template's own call the format explains, whether exactly, and whether by its sign."""
    sample, opens_turn = (features.sample_turn, features.opens_turn) if features else ("", "")
    written, signed = write_calls(form, [SAMPLE_CALL]), bool(form.sign) and form.sign in source
    before, found, _ = _loosely(sample).partition(_loosely(written))
    # A format with no tags is part of many that have them, so the turn must begin with it.
    if found and (signed or not call_syntax(form).bare or before == _loosely(opens_turn)):
        return len(found), written in sample, signed
    plausible = not sample or (
        form.arguments == "json" and _loosely(json.dumps(SAMPLE_CALL[1])) in _loosely(sample)
    )
    return 0, False, signed and plausible


def _loosely(text: str) -> str:
    """For comparing texts whatever their white space and quotes."""
    return "".join(text.split()).replace("'", '"')


def _reasoning_format(
    setting: str | ReasoningFormat, source: str, tools: ToolFormat | None
) -> ReasoningFormat | None:
    if not isinstance(setting, str) or setting == "none":
        return None if isinstance(setting, str) else setting
    declared = families().reasoning
    named = [form for name, form in declared.items() if setting == name or setting in form.names]
    shown = [form for form in named or declared.values() if (form.sign or form.close) in source]
    # Calls that begin with a block's header cannot be read without the blocks around them.
    implied = [form for form in declared.values() if tools and form.header and form.header in tools.call]
    return next(iter((*shown, *named, *implied)), None)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from () if key == "sign" else _strings(item)
