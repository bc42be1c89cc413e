"""Jinja, set up as Transformers sets it up for chat templates."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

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


_as_json = json.JSONEncoder(ensure_ascii=False).encode


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    return (
        json.dumps(value, ensure_ascii=ensure_ascii, **options)
        if ensure_ascii or options
        else _as_json(value)
    )


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same rules, with short ways to what a template does for every message.

    Jinja's general checks would take most of the time that a long conversation needs.
    """

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_NAMES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            try:
                if not callable(value := getattr(obj, attribute)):
                    return value
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is Macro or (kind is BuiltinMethodType and type(function.__self__) in (str, dict)):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(context.eval_ctx, *args, **kwargs) if kind is Macro else function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)


_DICT_NAMES = frozenset(dir(dict))
_HARMLESS: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace"}),
    LoopContext: frozenset({"index", "index0", "first", "last", "length", "previtem", "nextitem"}),
}
_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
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
