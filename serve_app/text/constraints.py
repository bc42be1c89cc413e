"""Checking constraints off the event loop, and checking replies against them."""

import asyncio
import hashlib
import json
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from serve_app.core.errors import InvalidRequest, Unavailable
from serve_app.core.prompt import Constraint
from serve_app.text.grammar import kind_of, write_grammar
from serve_app.text.tokenizer import Tokenizer, check_unicode
from serve_app.text.tools import ToolFormat

_CACHED_GRAMMARS = 128
_COMPILING_AT_ONCE = 2
_QUIET = LLParserLimits(verbose_errors=False)


class Constraints:
    """One model's constraint compiler. Making it blocks while it indexes the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, form: ToolFormat) -> None:
        self._tokenizer = tokenizer
        self._form = form
        self._cache: OrderedDict[bytes, str] = OrderedDict()
        self._turns = asyncio.Semaphore(_COMPILING_AT_ONCE)
        try:
            self._vocabulary: LLTokenizer | str = LLTokenizer(
                tokenizer.backend.to_str(),
                n_vocab=max(vocab_size, tokenizer.size),
                eos_token=list(tokenizer.eos_ids) or None,
                slices=[],  # they speed up masks, of which the gateway makes one a grammar
            )
        except ValueError as error:
            self._vocabulary = str(error)  # the model still serves plain text

    async def compile(self, constraint: Constraint, *, max_bytes: int, timeout_s: float) -> str:
        """The serialised grammar, which has compiled here as it will in the engine."""
        kind = kind_of(constraint)
        key = _checked_key(constraint, kind, max_bytes)
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        try:
            async with asyncio.timeout(5 * timeout_s):
                await self._turns.acquire()
        except TimeoutError:
            raise Unavailable(
                "Too many constraints are being compiled. Try again shortly.", timeout_s
            ) from None
        if key in self._cache:  # a request that was ahead of this one had the same constraint
            self._turns.release()
            return self._cache[key]
        # A thread cannot be stopped, so it keeps its turn until it ends, also after a time-out.
        work = asyncio.get_running_loop().run_in_executor(None, self._compile, constraint, kind)
        work.add_done_callback(self._end_turn)
        if not (await asyncio.wait([work], timeout=timeout_s))[0]:
            raise InvalidRequest(
                f"The {kind} took more than {timeout_s:g} s to compile (limits.constraint_compile_s). "
                "Simplify it: large repetition counts cost the most.",
                kind,
            )
        grammar = self._cache[key] = work.result()
        if len(self._cache) > _CACHED_GRAMMARS:
            self._cache.popitem(last=False)
        return grammar

    async def satisfied(self, grammar: str, token_ids: Sequence[int]) -> bool:
        """Whether the tokens are a complete value. An engine whose matcher gives up ends the reply early."""
        return await asyncio.to_thread(self._satisfied, grammar, list(token_ids))

    def _end_turn(self, work: asyncio.Future[str]) -> None:
        self._turns.release()
        if not work.cancelled():
            work.exception()  # or asyncio logs the failure of work that nobody waits for

    def _compile(self, constraint: Constraint, kind: str) -> str:
        grammar = write_grammar(constraint, self._form, partial(self._special_id, self._indexed()))
        check_unicode(grammar, kind)
        matcher = LLMatcher(self._indexed(), grammar, log_level=0, limits=_QUIET)
        if not matcher.is_error():
            matcher.compute_bitmask()
        problem = matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1])
        if problem.startswith("NoExtension"):
            raise InvalidRequest(f"Nothing satisfies the {kind}.", kind)
        if problem:
            raise InvalidRequest(f"The {kind} cannot be enforced: {_brief(problem)}", kind)
        return grammar

    def _satisfied(self, grammar: str, token_ids: list[int]) -> bool:
        matcher = LLMatcher(self._indexed(), grammar, log_level=0, limits=_QUIET)
        # In pieces, because consuming holds the GIL.
        pieces = (token_ids[start : start + 64] for start in range(0, len(token_ids), 64))
        return all(map(matcher.consume_tokens, pieces)) and matcher.is_accepting()

    def _indexed(self) -> LLTokenizer:
        if isinstance(self._vocabulary, str):
            raise InvalidRequest(f"This model's tokenizer cannot be constrained: {_brief(self._vocabulary)}")
        return self._vocabulary

    def _special_id(self, vocabulary: LLTokenizer, tag: str) -> int | None:
        token_id: int | None = self._tokenizer.backend.token_to_id(tag)
        return token_id if token_id is not None and vocabulary.is_special_token(token_id) else None


def _checked_key(constraint: Constraint, kind: str, max_bytes: int) -> bytes:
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
