"""What a gateway has learned of recent turns: whether there are sessions, and whether they should wait.

Room and time are traded through the *fill*, the time that computing a whole cache takes. A miss stalls
its replica for as long as the same tokens would take of the cache if they sat idle for one fill.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from serve_app.policy.prefixes import tokens_of

FOLLOW_UP_SHARE = 0.35
"""Sessions are scheduled while this much of the long prompts' tokens comes in quick follow-up turns."""
KEEP_PAUSES = 6
"""An idle session keeps its room for so many usual pauses, and for one fill at most."""
CROWDED_FROM, CROWDED_UNTIL = 0.35, 0.005
"""The share of turns whose cache is gone though it could have been kept."""
GAIN_FROM, GAIN_UNTIL = 1.1, 0.9
"""What keeping room saves, over what it costs. For short chats it is low, so they never wait for room."""
FIRST_TURN_SHARE = 0.1
"""First turns may skip the wait for room while they are less than this of the long prompts' tokens."""

# A prompt is too cheap to schedule if it is under so many tokens, and also under that part of a cache.
_LONG_TOKENS, _LONG_SHARE = 1536, 1 / 64
_QUICK_S = 60
_SHORT = 8  # a prompt that adds less than this fraction of a usual session never waits for room


@dataclass(slots=True)
class _Mean:
    """Weighted, of about so many recent values."""

    memory: int = 128
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float, weight: float = 1) -> None:
        self.total += value * weight - self.total / self.memory
        self.weight += weight - self.weight / self.memory

    @property
    def value(self) -> float:
        return self.total / self.weight if self.weight else 0.0


class SessionTraffic:
    def __init__(self) -> None:
        self.cache_tokens = 0  # of one replica
        self.is_crowded = False  # then sessions wait for room
        self._follow_ups, self._usual_tokens, self._token_s = _Mean(), _Mean(), _Mean(16)
        self._first_turns = _Mean()
        self._log_pause = _Mean()  # a plain mean would follow the few pauses that last for hours
        # Of long prompts: those that came while room could be kept, and for how long it would be.
        self._in_time, self._kept_s = _Mean(), _Mean()
        self._lost = _Mean()  # of those in time
        self._own = _Mean()  # of the turns that replicas accept, those from this gateway
        self._followed_s = 0.0  # when the last quick follow-up came

    @property
    def has_sessions(self) -> bool:
        return self._follow_ups.value >= FOLLOW_UP_SHARE

    @property
    def keep_s(self) -> float:
        """Even with no pause, a turn may be held up while its replica computes another's miss."""
        return min(KEEP_PAUSES * self._pause_s + self.usual_miss_s / 2, self.miss_s(self.cache_tokens))

    @property
    def usual_miss_s(self) -> float:
        return self.miss_s(self._usual_tokens.value)

    @property
    def own_share(self) -> float:
        return max(self._own.value, 1 / self._own.memory)

    def is_long(self, keys: Sequence[int]) -> bool:
        return len(keys) > 1 and tokens_of(len(keys)) >= min(_LONG_TOKENS, _LONG_SHARE * self.cache_tokens)

    def arrived(self, tokens: int, pause_s: float, now_s: float) -> bool:
        """Returns whether room could have been kept for it. A first turn's pause is endless."""
        self._follow_ups.add(pause_s < _QUICK_S, tokens)
        self._first_turns.add(pause_s == math.inf, tokens)
        if pause_s < math.inf:
            self._log_pause.add(math.log(max(pause_s, 0.001)))
            self._usual_tokens.add(tokens, tokens)
        if pause_s < _QUICK_S:
            self._followed_s = now_s
        # A first turn counts twice: it waits for room, and its session's last turn keeps room in vain.
        self._kept_s.add(min(pause_s, keep_s := self.keep_s) * (2 if pause_s == math.inf else 1), tokens)
        self._in_time.add(pause_s <= keep_s, tokens)
        return pause_s <= keep_s

    def started(self, *, own: bool) -> None:
        self._own.add(own)

    def followed_up(self, repeated_tokens: int, cached_tokens: int) -> None:
        """A turn that came in time has its first token."""
        self._lost.add(2 * cached_tokens < repeated_tokens, repeated_tokens)
        # The longer that sessions last, the less room is kept in vain, and the fewer losses are too many.
        most_lost = min(1 - self._in_time.value + CROWDED_UNTIL, CROWDED_FROM)
        self.is_crowded |= self._lost.value >= most_lost and self._gains(GAIN_FROM)

    def computed(self, tokens: int, took_s: float) -> None:
        """The time that a miss took. It is short where a slower tier has the blocks."""
        self._token_s.add(took_s / tokens, tokens)

    def tick(self, now_s: float, *, some_wait: bool) -> None:
        if now_s - self._followed_s > _QUICK_S:  # the sessions are over
            self._lost, self.is_crowded = _Mean(), False
        # While sessions wait for room, losses are rare because they do.
        self.is_crowded &= (some_wait or self._lost.value >= CROWDED_UNTIL) and self._gains(GAIN_UNTIL)

    def miss_s(self, tokens: float) -> float:
        return tokens * self._token_s.value

    def is_cheap(self, tokens: int, running: int) -> bool:
        """Whether a miss stalls the running replies for less than the rest of the evicted one's pause."""
        return running * self.miss_s(tokens) <= self._pause_s

    def lets_in(self, first_turn_tokens: int) -> bool:
        """It must be computed some time. With short pauses, whoever it evicts would miss at once."""
        return self._first_turns.value < FIRST_TURN_SHARE and self.is_cheap(first_turn_tokens, running=1)

    def is_short(self, new_tokens: int) -> bool:
        """Whether that is too little to push a session out of a cache."""
        return _SHORT * new_tokens <= self._usual_tokens.value

    def _gains(self, factor: float) -> bool:
        return self._in_time.value * self.miss_s(self.cache_tokens) > factor * self._kept_s.value

    @property
    def _pause_s(self) -> float:
        return math.exp(self._log_pause.value)
