"""From what a chat asks of tools and reasoning, to how its reply is constrained and read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import regex

from serve_app.config.formats import SHIPPED, ReasoningFormat
from serve_app.config.live import Limits
from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat, Constraint
from serve_app.gateway.frontend.checks import REASONING_SWITCHES, check_beside_constraint
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.stages import Branches
from serve_app.gateway.frontend.task import CheckedTask
from serve_app.gateway.text.constraints.compiler import Grammar
from serve_app.gateway.text.constraints.shape import ReplyShape
from serve_app.gateway.text.parsers.patterns import NAME
from serve_app.gateway.text.parsers.reply import Place, Reading
from serve_app.gateway.text.parsers.tools import function_of


@dataclass(frozen=True)
class ReplyPlan:
    grammar: Grammar | None
    reading: Reading | None  # None if the reply is all text, which costs no parser
    branches: Branches | None  # where a draft must choose between calls and an answer


@dataclass(frozen=True)
class _Outline:
    """A plan whose grammars are not compiled yet."""

    constraint: Constraint | ReplyShape | None
    reading: Reading | None = None
    branches: tuple[ReplyShape, ...] = ()  # only calls, and only the answer


async def plan_reply(
    task: CheckedTask, model: ServedModel, prompt: str, limits: Limits, salt: str | None
) -> ReplyPlan:
    outline = _outline(task, model, prompt)
    if outline.constraint is None:
        return ReplyPlan(None, outline.reading, None)
    check_beside_constraint(task.sampling)
    compiled = partial(
        model.constraints.compile,
        max_bytes=limits.constraint_bytes,
        timeout_s=limits.constraint_compile_s,
        salt=salt,
    )
    grammar = await compiled(outline.constraint)
    branches = [(await compiled(shape)).for_engine for shape in outline.branches]
    return ReplyPlan(grammar, outline.reading, Branches(*branches) if branches else None)


def _outline(task: CheckedTask, model: ServedModel, prompt: str) -> _Outline:
    if not isinstance(chat := task.prompts[0], Chat):
        return _Outline(task.constraint)
    family, settings, required = model.family, model.settings, task.tool_choice.required
    functions = callable_functions(chat, task, model)
    answer = None if required else task.constraint
    forced = required or answer is not None
    # The tools whose arguments a grammar keeps to their schemas.
    held = [one["name"] for one in functions if forced or settings.strict_tools or one.get("strict") is True]
    tools = {one["name"]: one.get("parameters") or {} for one in functions}
    opted_in = task.thinking.split or settings.reasoning_format not in ("auto", "none")
    known = family.reasons or bool(family.shipped)
    splits = known if settings.split_reasoning is None else settings.split_reasoning
    wants_parts = functions or opted_in or splits or settings.tool_format == SHIPPED
    if family.shipped and wants_parts and not forced:
        if held or task.thinking.max_tokens is not None:
            raise InvalidRequest(
                f"The replies of '{settings.name}' are read by its own response template, which allows no "
                "strict tool and no cap on reasoning. Leave those out, or declare the model's formats."
            )
        return _Outline(
            None, Reading(tool_format=family.tool_format, tools=tools, shipped=family.shipped, prompt=prompt)
        )

    reasoning = family.reasoning_format
    place = place_after(reasoning, chat, prompt)
    # Whether the format puts marks around the answer too, which even a constrained reply must write.
    framed = reasoning is not None and bool(reasoning.answer_open)
    drafts = functions and answer is not None and not framed and place != "reasoning"
    # Reasoning that ends with a special token, which the client never sees, would run into the answer.
    unmarked = reasoning is not None and any(mark in reasoning.close for mark in model.marks.values())
    split = framed or unmarked or opted_in or splits
    reasons_first = opted_in or settings.reason_before_constraint or _asks_to_reason(task, chat)
    if forced and not framed and not (split and reasons_first and (family.reasons or place == "reasoning")):
        reasoning, place = None, "answer"

    constraint: Constraint | ReplyShape | None = answer
    if held or (forced and reasoning and (framed or place != "answer")):
        constraint = ReplyShape(
            tool_format=family.tool_format,
            reasoning_format=reasoning,
            place=place,
            functions=functions,
            held=held,
            required=required,
            parallel=task.parallel_calls,
            answer=answer,
        )
    elif not functions and (forced or not reasoning or not (split or task.thinking.max_tokens is not None)):
        return _Outline(answer)
    reading = Reading(
        tool_format=family.tool_format,
        reasoning_format=reasoning,
        tools=tools,
        place=place,
        split=split,
        constrained=forced,
    )
    if drafts and isinstance(constraint, ReplyShape):
        branches = replace(constraint, answer=None, required=True), replace(constraint, functions=(), held=())
        return _Outline(constraint, reading, branches)
    return _Outline(constraint, reading)


def callable_functions(chat: Chat, task: CheckedTask, model: ServedModel) -> list[Mapping[str, Any]]:
    """The chat's tools that the reply may call. Raises if `tool_choice` asks for one that it cannot."""
    functions: dict[str, Mapping[str, Any]] = {}
    for function in map(function_of, chat.tools or ()):
        functions.setdefault(function["name"], function)
    names = list(functions) if task.tool_choice.names is None else task.tool_choice.names
    if task.tool_choice.required and not names:
        raise InvalidRequest("'tool_choice' asks for a call, but 'tools' lists none to call.", "tool_choice")
    for name in names:
        if name not in functions:
            raise InvalidRequest(
                f"'tool_choice' names '{name[:64]}', which is not in 'tools'.", "tool_choice"
            )
        if "{name}" in model.family.tool_format.call and not regex.fullmatch(NAME, name):
            raise InvalidRequest(
                f"This model cannot call a tool named '{name[:64]}'. Use up to 128 letters, digits, "
                "underscores, dots and hyphens.",
                "tools",
            )
    return [functions[name] for name in dict.fromkeys(names)]


def place_after(form: ReasoningFormat | None, chat: Chat, prompt: str) -> Place:
    """Where in a reply the prompt leaves the model."""
    prompt_end = prompt[-256:].rstrip()
    if form is None:
        return "answer"
    if prompt_end.endswith(form.open.strip()):
        return "reasoning"
    if chat.continue_final_message:
        text = str(chat.messages[-1].get("content")).lstrip()
        if text.startswith(form.open.strip()) and form.close not in text:
            return "reasoning"
        return "answer" if form.answer_open or text else "start"
    return "answer" if prompt_end.endswith((form.answer_open or form.close).strip()) else "start"


def _asks_to_reason(task: CheckedTask, chat: Chat) -> bool:
    return task.thinking.max_tokens is not None or any(
        chat.template_kwargs.get(name) for name in REASONING_SWITCHES
    )
