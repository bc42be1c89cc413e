"""The child process that runs llguidance for a gateway. It reads a salt and a list of checks from each
line, and writes a line for each check, up to the first that finds a problem.

It runs as a script and imports nothing of Forebay, so it starts fast and stays small. Its tokens are
the 256 bytes, so it serves every model.
"""

import json
import re
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from cachetools import LRUCache
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker
from jsonschema.validators import create, validator_for
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from referencing import Registry

_MEMORY_BYTES = 2**30
# Less than any thread of an engine has, so a grammar that passes here overflows no stack there.
_STACK_BYTES = 2**20
_KEPT_S, _KEPT_RULES = 0.5, 128

# The memory of a compiled rule is unknown, so the time that it took to build stands for it.
_built: LRUCache[tuple[str | None, ...], tuple[Any, float]] = LRUCache(_KEPT_S, lambda entry: entry[1])


def _once(key: tuple[str | None, ...], build: Callable[[], Any]) -> Any:
    if (entry := _built.get(key)) is None:
        started_s = time.process_time()
        entry = build(), max(time.process_time() - started_s, _KEPT_S / _KEPT_RULES)
        if entry[1] < _KEPT_S / 2:
            _built[key] = entry
    return entry[0]


class _Bytes:
    eos_token_id = 256
    bos_token_id = None
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    special_token_ids = (256,)

    def __call__(self, text: bytes | str) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)


def _problem(vocabulary: LLTokenizer, grammar: str, reply: str | None) -> str:
    limits = LLParserLimits(verbose_errors=False)
    fresh: LLMatcher = _once(
        ("grammar", grammar), lambda: LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    )
    if fresh.is_error():
        return fresh.get_error()
    matcher = fresh.deep_copy()
    if reply is not None:
        complete = matcher.consume_tokens(list(bytes.fromhex(reply))) and matcher.is_accepting()
        return "" if complete else "The reply is not a complete value."
    matcher.compute_bitmask()
    # The final check sees to it that a value matches only one option.
    warnings = (each for each in matcher.get_grammar_warnings() if not each.startswith("oneOf not fully"))
    return matcher.get_error() or next(warnings, "")


def _pattern(*arguments: Any) -> Iterator[Any]:
    with suppress(re.error):  # such as the class \p{L}, which only a pattern that the grammar holds may have
        yield from Draft202012Validator.VALIDATORS["pattern"](*arguments)


def _items(validator: Any, items: Any, *arguments: Any) -> Any:
    draft = Draft7Validator if isinstance(items, list) else Draft202012Validator
    return draft.VALIDATORS["items"](validator, items, *arguments)


def _validator(schema: dict[str, Any]) -> Any:
    # As in the grammar, every draft's keywords count. The declared draft only says how ids are written.
    draft = validator_for({"$schema": schema.pop("$schema", "")}, default=Draft202012Validator)
    keywords = {**Draft7Validator.VALIDATORS, **Draft202012Validator.VALIDATORS}
    keywords |= {"pattern": _pattern, "items": _items}
    validator = create(
        draft.META_SCHEMA, keywords, type_checker=Draft202012Validator.TYPE_CHECKER, id_of=draft.ID_OF
    )
    # An empty registry, since the default one fetches remote references.
    return validator(schema, registry=Registry(), format_checker=FormatChecker(["regex"]))


def _second_opinion(kind: str, original: str, reply: str, salt: str | None) -> str | None:
    """A grammar cannot show its own mistakes, and cannot see that an object repeats a key."""
    with suppress(Exception):
        text = bytes.fromhex(reply).decode()
        if kind == "regex":
            return "" if re.fullmatch(original, text) else "The reply does not match the regex."
        # As floats, 0.3 is no multiple of 0.1.
        validator = _once(
            ("schema", original, salt), lambda: _validator(json.loads(original, parse_float=Decimal))
        )
        value = json.loads(text, parse_float=Decimal)
        return "" if validator.is_valid(value) else "The reply does not satisfy the schema."
    return None


def _serve() -> None:
    tokens: Any = _Bytes()
    vocabulary = LLTokenizer(TokenizerWrapper(tokens))
    print(json.dumps("ready"), flush=True)
    last_salt = None
    for line in sys.stdin.buffer:
        salt, checks = json.loads(line)
        if salt != last_salt:  # a quick answer would reveal that another key has sent the same regex
            re.purge()
        last_salt = salt
        for kind, rule, reply, timeout_s in checks:
            # The signal ends the process. It counts CPU time, so a busy machine refuses nothing more.
            signal.setitimer(signal.ITIMER_PROF, timeout_s)
            if kind == "grammar":  # whose text holds the salt
                problem: str | None = _problem(vocabulary, rule, reply)
            else:
                problem = _second_opinion(kind, rule, reply, salt)
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(problem), flush=True)
            if problem:
                break


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input, after the gateway has drained
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # macOS refuses, and then time alone bounds it
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    (server := threading.Thread(target=_serve)).start()
    server.join()
