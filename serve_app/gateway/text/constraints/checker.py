"""Running llguidance in child processes.

A schema well under the size limit can make it overflow its stack (a long chain of `$ref`) or ask for
gigabytes (`"minItems": 1000000000`). A thread would take the gateway with it, and cannot be stopped.
"""

import atexit
import json
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Literal, NamedTuple

from serve_app.core.errors import Unavailable

_Child = subprocess.Popen[bytes]
Rule = tuple[Literal["grammar", "schema", "whole_schema", "regex"], str]
"""A kind and a text. A `whole_schema` has keywords that its grammar does not enforce; a `schema` has none."""

# A child keeps the memory of its hardest grammar, so one that worked this long is not used again.
_RETIRE_AFTER_S = 0.5
# A second opinion gets little time, since Python's regexes can backtrack for ever.
_REPLY_CHECK_S = {"grammar": 30, "whole_schema": 5, "schema": 0.5, "regex": 0.5}

# Shared by all models. Callers bound how many children work at once, and so how many rest here.
_idle: deque[_Child] = deque()


class Check(NamedTuple):
    rule: Rule
    reply: bytes | None  # with none, the grammar itself is checked
    timeout_s: float


def violates(replies: Sequence[tuple[Rule, bytes]], salt: str | None = None) -> bool:
    """Whether any reply breaks its rule. It blocks.

    A check that gives no answer counts as a breach, unless a grammar has enforced all of its rule already.
    Only checks with the same salt share what the child has compiled.
    """
    checks = [Check(rule, reply, _REPLY_CHECK_S[rule[0]]) for rule, reply in replies]
    while checks:
        problems = _ask(checks, salt)
        for check, problem in zip(checks, problems, strict=False):
            if problem or (problem is None and check.rule[0] in ("grammar", "whole_schema")):
                return True
        checks = checks[len(problems) :]
    return False


def find_problem(rule: Rule, reply: bytes | None, timeout_s: float) -> str | None:
    """What is wrong with the reply under the rule, or with a grammar if there is no reply. It blocks.

    Empty if nothing is, and None if the check ran out of time, memory or stack, or could not judge.
    """
    return _ask([Check(rule, reply, timeout_s)], None)[0]


def _ask(checks: Sequence[Check], salt: str | None) -> list[str | None]:
    """One round trip. The answers stop at the first problem, or at the check that ended the child."""
    child = _take()
    assert child.stdin is not None and child.stdout is not None
    started, answer = monotonic(), b""
    problems: list[str | None] = []
    asked = [[*rule, None if reply is None else reply.hex(), timeout_s] for rule, reply, timeout_s in checks]
    with suppress(BrokenPipeError):
        child.stdin.write(json.dumps([salt, asked]).encode() + b"\n")
        child.stdin.flush()
        while len(problems) < len(checks) and (answer := child.stdout.readline()).endswith(b"\n"):
            problems.append(problem := json.loads(answer))
            if problem:
                break
    alive = answer.endswith(b"\n")
    if alive and monotonic() - started < _RETIRE_AFTER_S:
        _idle.append(child)
    else:
        _end(child)
    return problems if alive else [*problems, None]


def _take() -> _Child:
    with suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            _end(child)
        return child
    command = [sys.executable, "-P", str(Path(__file__).with_name("checker_main.py"))]
    try:
        # Its errors would quote the client's schema.
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError as error:
        raise Unavailable(f"The process that checks constraints did not start: {error.strerror}.") from error
    if child.stdout is None or not child.stdout.readline():
        _end(child)
        raise Unavailable("The process that checks constraints ended as it started.")
    return child


def _end(child: _Child) -> None:
    child.kill()
    with suppress(BrokenPipeError), child:  # closes its pipes and waits for it
        pass


@atexit.register
def _end_idle() -> None:
    while _idle:
        _end(_idle.pop())
