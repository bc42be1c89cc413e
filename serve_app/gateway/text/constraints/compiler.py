"""Compiling constraints within their limits, and checking replies against them."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from cachetools import LRUCache

from serve_app.core.errors import InvalidRequest, Unavailable
from serve_app.core.prompt import Constraint, JsonSchema, Regex
from serve_app.gateway.text.constraints.checker import Rule, find_problem, violates
from serve_app.gateway.text.constraints.grammar import KINDS, write_grammar
from serve_app.gateway.text.constraints.schema import final_check
from serve_app.gateway.text.constraints.shape import ReplyShape, parameters_of, write_shape
from serve_app.gateway.text.parsers.arguments import loads
from serve_app.gateway.text.tokenizer.tokenizer import Tokenizer, check_unicode

T = TypeVar("T")

_CACHED_GRAMMARS = 128
_CHECKS_AT_ONCE = 2


@dataclass(frozen=True)
class Grammar:
    for_engine: str
    answer: str | None = None  # the grammar of the answer alone
    original: Rule | None = None  # the schema or regex that `answer` was made from
    arguments: Mapping[str, Rule] = field(default_factory=dict)  # for each tool that is held to its schema
    needs_call: bool = False
    salt: str | None = None


class Constraints:
    """One model's constraint compiler. `patterns` is the text of its formats."""

    def __init__(self, tokenizer: Tokenizer, patterns: str = "") -> None:
        self._tokenizer = tokenizer
        # To llguidance every added token in angle brackets is special too.
        self._special_ids = {
            token.content: token_id
            for token_id, token in tokenizer.backend.get_added_tokens_decoder().items()
            if token.content in patterns and (token.special or token.content[0] + token.content[-1] == "<>")
        }
        self._cache: LRUCache[bytes, Grammar] = LRUCache(_CACHED_GRAMMARS)
        # Apart, so that slow schemas do not hold up the end of other replies.
        self._compile_turns = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self._reply_turns = asyncio.Semaphore(_CHECKS_AT_ONCE)

    async def compile(
        self,
        constraint: Constraint | ReplyShape,
        *,
        max_bytes: int,
        timeout_s: float,
        salt: str | None = None,
    ) -> Grammar:
        """Only requests with the same salt share a compiled grammar, here or in an engine."""
        key = _checked_key(constraint, max_bytes) + (salt or "").encode()
        if key in self._cache:
            return self._cache[key]
        try:
            async with asyncio.timeout(max(5 * timeout_s, 10)):
                await self._compile_turns.acquire()
        except TimeoutError:
            raise Unavailable(
                "Too many constraints are being compiled. Try again shortly.", timeout_s
            ) from None
        if key in self._cache:  # a request ahead of this one had the same constraint
            self._compile_turns.release()
            return self._cache[key]
        work = partial(self._compile, constraint, timeout_s, salt)
        grammar = self._cache[key] = await _in_turn(self._compile_turns, work)
        return grammar

    async def satisfied(self, grammar: Grammar, answer: bytes, calls: Sequence[tuple[str, str]] = ()) -> bool:
        """Whether a reply is all that was asked. An engine whose matcher gives up ends it early."""
        await self._reply_turns.acquire()
        return await _in_turn(self._reply_turns, partial(_satisfies, grammar, answer, calls))

    def _compile(self, constraint: Constraint | ReplyShape, timeout_s: float, salt: str | None) -> Grammar:
        if not isinstance(constraint, ReplyShape):
            grammar = _checked(partial(write_grammar, constraint), KINDS[type(constraint)], timeout_s, salt)
            return Grammar(grammar, grammar, _original(constraint), salt=salt)
        shape = constraint
        answer = self._compile(shape.answer, timeout_s, salt) if shape.answer else Grammar("", salt=salt)
        # The checker's tokens are bytes, so it is given the formats' tags as text.
        _checked(partial(write_shape, shape, {}, ()), "tools", timeout_s, salt)
        held = (function for function in shape.functions if function["name"] in shape.held)
        return replace(
            answer,
            for_engine=_salted(write_shape(shape, self._special_ids, self._tokenizer.eos_ids[1:]), salt),
            arguments={function["name"]: final_check(parameters_of(function)) for function in held},
            needs_call=shape.required,
        )


def _salted(grammar: str, salt: str | None) -> str:
    """The checker and the engines cache a grammar by its text, and a quick answer would reveal a hit."""
    if salt is None:
        return grammar
    if not grammar.startswith("{"):
        return f"{grammar}\n// {salt}\n"  # a comment, in Lark
    document = json.loads(grammar)
    document["grammars"][0]["name"] = f"salt_{salt}"  # nothing refers to the first by its name
    return json.dumps(document, ensure_ascii=False)


def _checked(write: Callable[[], str], kind: str, timeout_s: float, salt: str | None) -> str:
    try:
        grammar = _salted(write(), salt)
    except RecursionError:
        raise InvalidRequest(f"The {kind} is nested too deeply.", kind) from None
    check_unicode(grammar, kind)
    problem = find_problem(("grammar", grammar), None, timeout_s)
    if problem is None:
        raise InvalidRequest(
            f"The {kind} is too complex: compiling it takes more than {timeout_s:g} s "
            "(limits.constraint_compile_s) or too much memory. Lower its repetition counts and nesting.",
            kind,
        )
    if problem.startswith("NoExtension"):
        raise InvalidRequest(f"Nothing satisfies the {kind}.", kind)
    if problem:
        raise InvalidRequest(f"The {kind} cannot be enforced: {_brief(problem)}", kind)
    return grammar


def _satisfies(grammar: Grammar, answer: bytes, calls: Sequence[tuple[str, str]]) -> bool:
    if calls or grammar.needs_call:
        held = [(grammar.arguments[name], text) for name, text in calls if name in grammar.arguments]
        if not calls or any(loads(text) is ... for _, text in held):
            return False
        return not violates([(rule, text.encode()) for rule, text in held], grammar.salt)
    rules: list[Rule | None] = [("grammar", grammar.answer) if grammar.answer else None, grammar.original]
    return not violates([(rule, answer) for rule in rules if rule], grammar.salt)


def _original(constraint: Constraint) -> Rule | None:
    if isinstance(constraint, JsonSchema):
        return final_check(constraint.schema)
    return ("regex", constraint.pattern) if isinstance(constraint, Regex) else None


async def _in_turn(turns: asyncio.Semaphore, work: Callable[[], T]) -> T:
    """Run in a thread, which keeps the turn that the caller took until it ends, even if the caller leaves."""

    def end_turn(future: asyncio.Future[T]) -> None:
        turns.release()
        if not future.cancelled():
            future.exception()  # or asyncio logs the failure of work that nobody waits for

    future = asyncio.get_running_loop().run_in_executor(None, work)
    future.add_done_callback(end_turn)
    await asyncio.wait([future])
    return future.result()


def _checked_key(constraint: Constraint | ReplyShape, max_bytes: int) -> bytes:
    if isinstance(constraint, ReplyShape):
        # Descriptions of tools are no part of a grammar, so they do not count against its limit.
        kind, shape = "tools", constraint
        value = [[one["name"], one.get("strict"), one.get("parameters")] for one in shape.functions]
        answer = shape.answer and _checked_key(shape.answer, max_bytes)
        may_reason = shape.reasoning_format is not None
        options = [answer, shape.held, shape.place, shape.required, shape.parallel, may_reason]
    else:
        kind = KINDS[type(constraint)]
        value, *options = vars(constraint).values()
    try:
        compact = partial(json.dumps, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text = value if isinstance(value, str) else compact(value)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The {kind} is not valid JSON: {error}.", kind) from None
    check_unicode(text, kind)
    if len(data := text.encode()) > max_bytes:
        raise InvalidRequest(
            f"The {kind} has {len(data)} bytes, and the limit is {max_bytes} (limits.constraint_bytes). "
            "Shorten it.",
            kind,
        )
    return hashlib.sha256(f"{kind}{options}".encode() + data).digest()


def _brief(problem: str) -> str:
    """llguidance's message, without its drawing of the grammar."""
    lines = problem.strip().splitlines()
    line = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
    line = line.partition(". Enable '")[0]  # advice about an option that clients cannot set
    return line if len(line) <= 300 else f"{line[:100]} ... {line[-200:]}"
