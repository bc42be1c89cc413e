"""The grammar of a whole chat reply: its reasoning, and then calls or an answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from serve_app.config.formats import ReasoningFormat, ToolFormat
from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Constraint, JsonSchema
from serve_app.gateway.text.constraints.arguments import ArgumentRules
from serve_app.gateway.text.constraints.grammar import write_grammar
from serve_app.gateway.text.constraints.lark import ANY_TEXT, Lark, literal
from serve_app.gateway.text.constraints.schema import prepare_schema
from serve_app.gateway.text.parsers.patterns import PLACEHOLDER, call_syntax, words
from serve_app.gateway.text.parsers.reply import Place

MAX_PARALLEL_CALLS = 16

_GAP = '"\\n"? "\\n"?'
_LEADING_SPACE = r"/[ \n]{0,2}/"
_OPEN_OBJECT = {"type": "object", "additionalProperties": True}


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    tool_format: ToolFormat
    reasoning_format: ReasoningFormat | None = None  # None if the reply may not reason
    place: Place = "start"
    functions: Sequence[Mapping[str, Any]] = ()  # those that it may call
    held: Sequence[str] = ()  # the names of those whose arguments must satisfy their schema
    required: bool = False
    parallel: bool = True
    answer: Constraint | None = None  # with none, and no call required, it may be any text


def write_shape(shape: ReplyShape, special_ids: Mapping[str, int], other_ends: Sequence[int]) -> str:
    """`other_ends` are the tokens that end a turn, beside the one that llguidance knows."""
    lark = Lark(special_ids)
    form = shape.reasoning_format
    body = _blocks(lark, shape, form) if form and form.answer_open else _plain(lark, shape)
    end = f"{lark.either([f'<[{token_id}]>' for token_id in other_ends])}?" if other_ends else ""
    grammars = [{"name": "reply", "lark_grammar": lark.source(f"{_reasoning(lark, shape)} {body} {end}")}]
    if shape.answer is not None:
        answer = write_grammar(shape.answer)
        is_schema = isinstance(shape.answer, JsonSchema)
        entry = json.loads(answer)["grammars"][0] if is_schema else {"lark_grammar": answer}
        grammars.append({**entry, "name": "answer"})
    return json.dumps({"grammars": grammars}, ensure_ascii=False)


def parameters_of(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or {})}
    if schema["type"] != "object":
        raise InvalidRequest("The 'parameters' of a tool must have the type 'object'.", "tools")
    if not any(
        value for key, value in schema.items() if key not in ("type", "title", "description", "$schema")
    ):
        schema["additionalProperties"] = False  # a function that takes no arguments
    return schema


def _reasoning(lark: Lark, shape: ReplyShape) -> str:
    if (form := shape.reasoning_format) is None or shape.place == "answer":
        return ""
    thought = f"{lark.until(form.close)} {lark.text(form.header) if form.answer_open else _GAP}"
    if shape.place == "reasoning":
        return thought
    return f"({'' if form.answer_open else _GAP} {lark.text(form.open.rstrip())} {thought})?"


def _plain(lark: Lark, shape: ReplyShape) -> str:
    if shape.required or shape.answer is not None:
        options = [_calls(lark, shape, "")] if shape.functions else []
        return lark.either(options if shape.required else [*options, "@answer"])
    text, syntax = lark.terminal(ANY_TEXT), call_syntax(shape.tool_format)
    if syntax.bare:
        return lark.either([text, _calls(lark, shape, "", led=True)])
    # Free text runs up to the tag that opens a call, and from there the grammar holds.
    opening = PLACEHOLDER.split(shape.tool_format.open + syntax.head)[0]
    trigger = opening.rstrip() if lark.has_special(opening) else opening[: len(_first_tag(opening))]
    calls = f"{lark.until(trigger)} {_calls(lark, shape, trigger)}"
    return f"({calls})* {text}" if shape.parallel else lark.either([text, calls])


def _first_tag(opening: str) -> str:
    """A tag may have a space in it, as DeepSeek's do."""
    before, end, _ = opening.partition(">")
    return before + end if end else opening[: opening.index(word := words(opening)[0]) + len(word)]


def _blocks(lark: Lark, shape: ReplyShape, form: ReasoningFormat) -> str:
    """The body in a family that marks every block. Its first header is written already."""
    opening, closing = "" if shape.place == "answer" else lark.text(form.answer_open), form.answer_close
    free = not shape.required and shape.answer is None
    options = []
    if not shape.required:
        ending = f"({lark.text(closing)})?" if closing else ""
        options.append(f"{opening} {lark.terminal(ANY_TEXT) if free else '@answer'} {ending}")
    if shape.functions:
        calls = _calls(lark, shape, form.header)
        if shape.place != "answer":
            options.append(calls)
        if closing and (free or not form.header):
            before = lark.until(closing) if free else lark.text(closing)
            options.append(f"{opening} {before} {lark.text(form.header)} {calls}")
    return lark.either(options)


def _calls(lark: Lark, shape: ReplyShape, written: str, *, led: bool = False) -> str:
    """One call or several, less the start that is `written`. `led` is for calls with no tag to open them."""
    form = shape.tool_format
    syntax = call_syntax(form)
    firsts, others = [], []
    for function in shape.functions:
        name, head, tail = function["name"], syntax.head, syntax.tail
        if syntax.wrapped:
            head += f'{{"{form.name_key}": {{json}}, "{form.arguments_key}": '
            tail = "}" + tail
        rest = f"{_arguments(lark, shape, function)} {_filled(lark, tail, name)}"
        others.append(f"{_filled(lark, head, name)} {rest}")
        opening = (form.open + head).removeprefix(written)
        if led:
            # Free text would swallow any shorter lexeme, and a lazy one wins as soon as it matches.
            lead = opening.replace("{json}", literal(name)).replace("{name}", name)
            firsts.append(f"{lark.until(lead, _LEADING_SPACE)} {rest}")
        else:
            firsts.append(f"{_filled(lark, opening, name)} {rest}")
    more = f"({lark.text(form.separator)} {lark.either(others)}){{0,{MAX_PARALLEL_CALLS - 1}}}"
    return f"{lark.either(firsts)} {more if shape.parallel and form.parallel else ''} {lark.text(form.close)}"


def _filled(lark: Lark, pattern: str, name: str) -> str:
    values = {"{name}": literal(name), "{json}": literal(literal(name))}
    values |= dict.fromkeys(("{index}", "{number}"), "/[0-9]{1,4}/")
    pieces = PLACEHOLDER.split(pattern)
    return " ".join(values.get(piece, "") if at % 2 else lark.text(piece) for at, piece in enumerate(pieces))


def _arguments(lark: Lark, shape: ReplyShape, function: Mapping[str, Any]) -> str:
    try:
        given = parameters_of(function) if function["name"] in shape.held else _OPEN_OBJECT
        schema = prepare_schema(given, strict=function.get("strict") is True)
        return lark.rule(ArgumentRules(lark, shape.tool_format, schema).write())
    except InvalidRequest as error:
        raise InvalidRequest(f"The tool '{function['name'][:64]}': {error}", "tools") from None
    except (TypeError, ValueError, AttributeError):
        raise InvalidRequest(
            f"The 'parameters' of the tool '{function['name'][:64]}' are not a valid JSON Schema.", "tools"
        ) from None
