"""What work yields."""

from collections.abc import AsyncGenerator, Iterator
from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

Finish = Literal["stop", "length"]


class Logprob(Struct, array_like=True, gc=False):
    """A token's log-probability before any sampling setting, and the likeliest alternatives."""

    logprob: float
    top: list[tuple[int, float]] = []  # (token id, log-probability), best first
    rank: int | None = None  # 1 for the likeliest token


class Event(Struct, array_like=True, gc=False, tag=0):
    """New tokens. The last event, and only the last, has `finish`.

    With `stop`, the last id is the end-of-sequence or stop token itself.
    """

    token_ids: list[int]
    finish: Finish | None = None
    logprobs: list[Logprob] | None = None  # one a token, when asked for
    # When asked for: on the first event of a request with no delivered ids, one for each
    # prompt token but the first.
    prompt_logprobs: list[Logprob] | None = None
    cached_tokens: int = 0  # on that same first event: prompt tokens found in the prefix cache


class Vector(Struct, array_like=True, gc=False, tag=1):
    """The only result of work that makes no tokens."""

    values: list[float]
    token_ids: ClassVar[tuple[()]] = ()
    finish: ClassVar[Finish] = "stop"


Result = Event | Vector
"""All that work yields. The last result, and only the last, has `finish`."""

Events = AsyncGenerator[Event, None]
"""Closing the generator cancels the work."""


def one_by_one(event: Event) -> Iterator[Event]:
    """The same tokens, as an event each."""
    if (count := len(event.token_ids)) <= 1:
        yield event
        return
    for at, token_id in enumerate(event.token_ids):
        finish = event.finish if at == count - 1 else None
        logprobs = event.logprobs and event.logprobs[at : at + 1]
        first = replace(event, token_ids=[token_id], finish=finish, logprobs=logprobs)
        yield first if at == 0 else Event([token_id], finish, logprobs)
