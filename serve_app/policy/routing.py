"""Which replica gets a request. A rule is a function in `RULES`, named by `LiveSettings.routing`.

Every request that is sent to a replica was chosen for it by the rule. None keeps the request waiting.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from serve_app.policy.capacity import PATIENCE, Need

_NOTICEABLE_TOKENS = 512  # less prefill than this does not outweigh a lighter load


class Candidate(NamedTuple):
    """A replica that has capacity for the request."""

    id: str
    running: int
    slots: int
    cached_tokens: int
    pending_tokens: int  # of other prompts, which it computes first
    need: Need


class Candidates(Protocol):
    """The replicas for one request. Each question looks at a few, however many there are."""

    def lightest(self) -> Candidate | None:
        """The one that runs the fewest requests. None if no replica has capacity."""

    def readiest(self) -> Candidate | None:
        """The lightest, or one that has the request's adapter or images and is not much busier."""

    def warm(self) -> list[Candidate]:
        """Some that hold a prefix of the prompt, the longest first."""

    def at_random(self, count: int) -> list[Candidate]:
        """At most so many."""


def least_loaded(candidates: Candidates) -> Candidate | None:
    return candidates.lightest()


def lighter_of_two(candidates: Candidates) -> Candidate | None:
    return min(candidates.at_random(2), key=lambda each: each.running, default=None) or candidates.lightest()


def warmest(candidates: Candidates) -> Candidate | None:
    """The replica that holds the prompt's prefix or its adapter, unless it is crowded or far behind."""
    readiest, warm = candidates.readiest(), candidates.warm()
    if not warm:
        return readiest
    contenders = [readiest, *warm] if readiest else warm
    fewest = min(each.running for each in contenders)
    # Without this bound, one popular system prompt would draw all traffic to one replica.
    light = [each for each in contenders if each.running - fewest <= min(max(each.slots // 4, 2), 8)]
    return min(light, key=_cost)


def _cost(candidate: Candidate) -> tuple[int, int]:
    delay_tokens = candidate.pending_tokens - PATIENCE * candidate.cached_tokens
    return round(delay_tokens / _NOTICEABLE_TOKENS), candidate.running


RULES: dict[str, Callable[[Candidates], Candidate | None]] = {
    "warmest": warmest,
    "least_loaded": least_loaded,
    "lighter_of_two": lighter_of_two,
}
