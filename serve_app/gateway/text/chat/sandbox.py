"""Jinja, set up as Transformers sets it up for chat templates."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from serve_app.core.errors import InvalidRequest, StartFailed
from serve_app.gateway.text.chat.messages import Message
from serve_app.gateway.text.tokenizer.controls import ESCAPE

Render = Callable[[list[Message], Any, bool, Mapping[str, Any]], str]
"""Takes messages, tools, whether to open the model's turn, and other variables."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _tojson
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda form: datetime.now().strftime(form)


def compile_template(source: str, named_tokens: Mapping[str, str]) -> Render:
    try:
        template = _SANDBOX.from_string(source, globals=dict(named_tokens))
    except jinja2.TemplateSyntaxError as error:
        raise StartFailed(
            f"The chat template has an error on line {error.lineno}: {error.message} "
            "Mend it, or set 'chat_template' to another."
        ) from error

    def render(messages: list[Message], tools: Any, prompt: bool, extra: Mapping[str, Any]) -> str:
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            return template.render({"documents": None, **extra, **variables})
        except Exception as error:  # a template is a program, and odd messages can break it anywhere
            why = str(error).replace(ESCAPE, "")[:300]
            raise InvalidRequest(
                f"The model's chat template refused these messages: {why}", "messages"
            ) from None

    return render
