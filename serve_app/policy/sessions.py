"""Which conversations each replica's cache is kept for, and whether there is room for one more.

An engine evicts the blocks that were used longest ago. When conversations outgrow its cache, those belong
to the one whose turn comes next, so every turn computes everything. A set that fits must keep its place.

Replicas tell every gateway of each turn, so all gateways have the same picture.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from serve_app.policy.prefixes import SharedPrefixes, tokens_in, tokens_of

LEAST_BLOCKS = 18  # 1,536 tokens; a shorter prompt costs too little to schedule
FOLLOW_UP_SHARE = 0.35
"""Sessions are scheduled while this much of the long prompts' tokens comes in quick follow-up turns."""
CROWDED_FROM, CROWDED_UNTIL = 0.35, 0.005
"""Sessions wait for room once so much of those turns has lost its cache and had to queue as well.

Before that, misses are few or the replicas have time for them, and to wait would gain nothing.
"""
KEEP_FILLS = 1.0
"""An idle session keeps its room for so many times the time that computing a whole cache takes.

Until then, losing it would cost more than the room could earn. So a replica is never left idle for long.
"""
ROTATION_SHARE = 0.15
"""The part of the replicas' time that goes to giving waiting sessions their turns. More, if they are late."""
HOME_MISSES = 3
"""A turn waits for its replica for so many times what a miss takes, since a miss delays others too."""
WAIT_SHARE = 0.8
"""The part of `queue_wait_s` after which a session gets room, whoever has to lose it."""

_EARLY = 0.9  # turns are spread over this part of that time, or sessions that came together would go together
_QUICK_S = 60
_KEEP_PAUSES, _LEAST_KEEP_S = 4, 1.0  # nor for longer than a few usual pauses
_FULL = 0.95  # the rest is for replies, growth and short requests
_SHORT = 8  # a prompt that adds less than this fraction of a usual session never waits for room
_UNFAIR = 1.25  # how much more one key must hold than another before it loses a session
_DECAY, _SPEED_DECAY = 1 - 1 / 128, 1 - 1 / 16
_MOST_IDLE = 8192

Standing = Callable[[str], tuple[int, float]]
"""A key's priority and weight."""


def tip_of(keys: Sequence[int]) -> int | None:
    """The prefix by which the next turn is known. Templates rewrite the end, so it stops a block short."""
    return keys[-2] if len(keys) >= LEAST_BLOCKS else None


@dataclass(slots=True, eq=False)
class _Session:
    key_name: str
    replica_id: str  # of its last turn
    running: int = 1  # on that replica; several choices, or questions about one document, are one session
    ended_s: float = 0.0
    keys: Sequence[int] = ()  # only while it has room there


@dataclass(slots=True)
class _Cache:
    size_tokens: int
    tokens: int = 0  # of its sessions, with what they share counted for each
    blocks: SharedPrefixes = field(default_factory=SharedPrefixes)
    idle: OrderedDict[_Session, None] = field(default_factory=OrderedDict)  # the stalest first

    @property
    def held_tokens(self) -> int:
        return self.tokens - self.blocks.repeated_tokens


@dataclass(slots=True)
class _Mean:
    """Weighted, of recent values."""

    decay: float
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float, weight: float = 1) -> None:
        self.total = self.total * self.decay + value * weight
        self.weight = self.weight * self.decay + weight

    @property
    def value(self) -> float:
        return self.total / self.weight if self.weight else 0.0


class Sessions:
    """A session is *resident* while room is kept for it. All `keys` are those of `prefixes`."""

    def __init__(self) -> None:
        self._by_tip: dict[int, _Session] = {}
        self._idle: OrderedDict[int, _Session] = OrderedDict()  # by tip, the stalest first
        self._caches: dict[str, _Cache] = {}
        self.residents = Counter[str]()  # by key
        self._follow_ups, self._usual_tokens, self._pause_s = _Mean(_DECAY), _Mean(_DECAY), _Mean(_DECAY)
        self._token_s, self._own, self._lost = _Mean(_SPEED_DECAY), _Mean(_DECAY), _Mean(_DECAY)
        self.are_crowded = False
        self._followed_s = 0.0  # when the last quick follow-up came

    @property
    def are_common(self) -> bool:
        return self._follow_ups.value >= FOLLOW_UP_SHARE

    def add_replica(self, replica_id: str, cache_tokens: int) -> None:
        self._caches[replica_id] = _Cache(cache_tokens)

    def clear_replica(self, replica_id: str) -> None:
        for tip in [tip for tip, each in self._by_tip.items() if each.replica_id == replica_id]:
            self._forget(tip)

    def remove_replica(self, replica_id: str) -> None:
        self.clear_replica(replica_id)
        del self._caches[replica_id]

    def arrived(self, keys: Sequence[int], now_s: float) -> int:
        """Returns the tokens that a turn repeats if it came soon enough for its room to be kept, or 0."""
        if tip_of(keys) is None:
            return 0
        last, tokens = self._by_tip.get(found := self._find(keys)), tokens_of(len(keys))
        pause_s = now_s - last.ended_s if last and not last.running else _QUICK_S
        self._follow_ups.add(pause_s < _QUICK_S, tokens)
        if last is None or pause_s >= _QUICK_S:
            return 0
        self._usual_tokens.add(tokens, tokens)
        self._pause_s.add(pause_s)
        self._followed_s = now_s
        if pause_s > self._keep_s(self._caches[last.replica_id]):
            self.followed_up(tokens, tokens, 0)  # it counts as a hit, since no waiting would save its cache
            return 0
        return tokens_of(keys.index(found) + 1)

    def followed_up(self, repeated_tokens: int, cached_tokens: int, queued_s: float) -> None:
        lost = 2 * cached_tokens < repeated_tokens and queued_s > self.miss_s(repeated_tokens)
        self._lost.add(lost, repeated_tokens)
        self.are_crowded = self._lost.value >= (CROWDED_UNTIL if self.are_crowded else CROWDED_FROM)

    def started(self, replica_id: str, keys: Sequence[int], key_name: str, *, own: bool) -> None:
        """A replica has accepted a turn, from this gateway or another."""
        if (tip := tip_of(keys)) is None:
            return
        self._own.add(own)
        session = _Session(key_name, replica_id)
        if (last := self._by_tip.get(found := self._find(keys))) and (found == tip or not last.running):
            # A replica that a stream has left may be gone, and then never tells of the end.
            session.running += last.running if last.replica_id == replica_id else 0
            self._forget(found)
        if tip in self._by_tip:  # a longer prompt was found first
            self._forget(tip)
        self._by_tip[tip] = session
        if not self.are_common:
            return
        session.keys = keys
        self._count(session, 1)
        self._trim(self._caches[replica_id])

    def ended(self, replica_id: str, tip: int | None, now_s: float) -> None:
        if tip is None or (session := self._by_tip.get(tip)) is None:
            return
        if session.replica_id != replica_id or not session.running:
            return
        session.running -= 1
        if not session.running:
            session.ended_s, self._idle[tip] = now_s, session
            if session.keys:
                self._caches[session.replica_id].idle[session] = None
                self._trim(self._caches[session.replica_id])
            if len(self._idle) > _MOST_IDLE:
                self._forget(next(iter(self._idle)))

    def computed(self, tokens: int, took_s: float) -> None:
        """The time to a first token after a miss. It is short where a slower tier has the blocks."""
        self._token_s.add(took_s / tokens, tokens)

    def miss_s(self, tokens: int) -> float:
        return tokens * self._token_s.value

    def is_cheap(self, tokens: int, running: int) -> bool:
        """Whether a miss stalls the running replies for less than the rest of the evicted one's pause."""
        return running * self.miss_s(tokens) <= self._pause_s.value / 2

    def turn_every_s(self, tokens: int, waiting: int, replicas: int, limit_s: float) -> float:
        """How often this gateway lets a session in at another's cost, so that none waits for `limit_s`."""
        affordable_s = self.miss_s(tokens) / (ROTATION_SHARE * replicas * (self._own.value or 1))
        return min(affordable_s, _EARLY * limit_s / waiting)

    def expire(self, now_s: float) -> None:
        if now_s - self._followed_s > _QUICK_S:  # the sessions are over
            self._lost, self.are_crowded = _Mean(_DECAY), False
        for cache in self._caches.values():
            since_s = now_s - self._keep_s(cache)
            while cache.idle and (stalest := next(iter(cache.idle))).ended_s < since_s:
                self._evict(stalest)
        while self._idle and next(iter(self._idle.values())).ended_s < now_s - max(
            self._long_pause_s, _QUICK_S
        ):
            self._forget(next(iter(self._idle)))

    def home(self, keys: Sequence[int]) -> str | None:
        """Where room is kept for this turn."""
        last = self._by_tip.get(self._find(keys))
        return last.replica_id if last and last.keys and not last.running else None

    def is_running(self, keys: Sequence[int]) -> bool:
        """Whether the same prompt runs already, as for another choice of one request."""
        session = self._by_tip.get(tip_of(keys) or 0)
        return bool(session and session.keys and session.running)

    def is_short(self, keys: Sequence[int]) -> bool:
        """Whether it adds too little to some cache to push a session out."""
        shared_tokens = max((tokens_in(each.blocks.keys, keys) for each in self._caches.values()), default=0)
        return _SHORT * (tokens_of(len(keys)) - shared_tokens) <= self._usual_tokens.value

    def room_after(self, replica_id: str, keys: Sequence[int]) -> float:
        """Below zero, the prompt does not fit beside the residents. An empty cache takes anything."""
        cache = self._caches[replica_id]
        new_tokens = tokens_of(len(keys)) - tokens_in(cache.blocks.keys, keys)
        room = _FULL * cache.size_tokens - cache.held_tokens - new_tokens
        return room if cache.tokens else max(room, 0)

    def take_from_rival(self, key_name: str, standing: Standing) -> bool:
        """Evict a session of a key that has a lower priority, or more than its share. False if none has."""
        priority, weight = standing(key_name)

        def excess(rival: str) -> tuple[int, float]:
            its_priority, its_weight = standing(rival)
            ours = (_UNFAIR * self.residents[key_name] + 1) / weight
            return priority - its_priority, (self.residents[rival] - 1) / its_weight - ours

        rival = max(self.residents, key=excess, default=None)
        if rival is None or excess(rival) < (0, 0):
            return False
        stalest_first: Iterable[_Session] = (*self._idle.values(), *self._by_tip.values())
        self._evict(next(each for each in stalest_first if each.keys and each.key_name == rival))
        return True

    @property
    def _long_pause_s(self) -> float:
        return _KEEP_PAUSES * self._pause_s.value + _LEAST_KEEP_S

    def _keep_s(self, cache: _Cache) -> float:
        return min(KEEP_FILLS * self.miss_s(cache.size_tokens), self._long_pause_s)

    def _find(self, keys: Sequence[int]) -> int:
        return next(filter(self._by_tip.__contains__, reversed(keys)), 0)

    def _trim(self, cache: _Cache) -> None:
        """The stalest goes, as in the engine."""
        while cache.idle and cache.held_tokens > cache.size_tokens:
            self._evict(next(iter(cache.idle)))

    def _forget(self, tip: int) -> None:
        self._idle.pop(tip, None)
        self._evict(self._by_tip.pop(tip))

    def _evict(self, session: _Session) -> None:
        if session.keys:
            self._caches[session.replica_id].idle.pop(session, None)
            self._count(session, -1)
            session.keys = ()

    def _count(self, session: _Session, sign: int) -> None:
        cache = self._caches[session.replica_id]
        cache.tokens += sign * _tokens(session)
        cache.blocks.count(session.keys, sign)
        if count := self.residents.pop(session.key_name, 0) + sign:
            self.residents[session.key_name] = count


def _tokens(session: _Session) -> int:
    return tokens_of(len(session.keys))
