"""Which conversations each replica's cache is kept for, and whether there is room for one more.

An engine evicts the blocks that were used longest ago. When conversations outgrow its cache, those belong
to the one whose turn comes next, so every turn computes everything. A set that fits must keep its place.

Replicas tell every gateway of each turn, so all gateways have the same picture.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from random import Random

from serve_app.core.engine import Capacity
from serve_app.policy.prefixes import SharedPrefixes, tokens_in, tokens_of
from serve_app.policy.ranking import Ranking

_FULL = 0.95  # the rest is for replies, growth and short requests
_UNFAIR = 1.25  # how much more one key must hold than another before it loses a session
_MOST_IDLE = 8192

Standing = Callable[[str], tuple[int, float]]
"""A key's priority and weight."""


def tip_of(keys: Sequence[int]) -> int | None:
    """The prefix by which the next turn is known. Templates rewrite the end, so it stops a block short."""
    return keys[-2] if len(keys) > 1 else None


@dataclass(slots=True, eq=False)
class _Session:
    key_name: str
    replica_id: str  # of its last turn
    running: int = 1  # on that replica; several choices, or questions about one document, are one session
    ended_s: float = 0.0
    tokens: int = 0  # of the room that is kept for it there
    keys: Sequence[int] = ()  # of that room, for others to share


@dataclass(slots=True)
class _Cache:
    capacity: Capacity
    tokens: int = 0  # of its sessions, with what they share counted for each
    blocks: SharedPrefixes = field(default_factory=SharedPrefixes)
    idle: OrderedDict[_Session, None] = field(default_factory=OrderedDict)  # the stalest first

    @property
    def free_tokens(self) -> int:
        return self.capacity.remembered_tokens - self.tokens + self.blocks.repeated_tokens

    def room_for(self, keys: Sequence[int]) -> tuple[int, Sequence[int]]:
        """Its tokens, with half a block for the end, and the keys. A sliding window keeps only the end."""
        tokens = (tokens_of(len(keys)) + tokens_of(len(keys) + 1)) // 2
        window_tokens = self.capacity.request_kv_tokens or tokens
        return (window_tokens, ()) if window_tokens < tokens_of(len(keys)) else (tokens, keys)


class Sessions:
    """A session is *resident* while room is kept for it. All `keys` are those of `prefixes`."""

    def __init__(self, random: Random) -> None:
        self._by_tip: dict[int, _Session] = {}
        self._idle: OrderedDict[int, _Session] = OrderedDict()  # by tip, the stalest first
        self._idle_residents: OrderedDict[_Session, None] = OrderedDict()
        self._caches: dict[str, _Cache] = {}
        self._by_room: Ranking[str] = Ranking(random)
        self.held_tokens = Counter[str]()  # by key

    def add_replica(self, replica_id: str, capacity: Capacity) -> None:
        self._caches[replica_id] = _Cache(capacity)
        self._by_room.put(replica_id, (-capacity.remembered_tokens,))

    def clear_replica(self, replica_id: str) -> None:
        for tip in [tip for tip, each in self._by_tip.items() if each.replica_id == replica_id]:
            self._forget(tip)

    def remove_replica(self, replica_id: str) -> None:
        self.clear_replica(replica_id)
        self._by_room.discard(replica_id)
        del self._caches[replica_id]

    def last_turn(self, keys: Sequence[int]) -> tuple[int, float]:
        """The tokens that this prompt repeats of a turn that is over, and when that ended."""
        if last := self._idle.get(tip := self._find(keys)):
            return tokens_of(keys.index(tip) + 1), last.ended_s
        return 0, -math.inf

    def started(self, replica_id: str, keys: Sequence[int], key_name: str, *, keep_room: bool) -> None:
        """A replica has accepted a turn, from this gateway or another."""
        if (tip := tip_of(keys)) is None:
            return
        session = _Session(key_name, replica_id)
        if (last := self._by_tip.get(found := self._find(keys))) and (found == tip or not last.running):
            # A replica that a stream has left may be gone, and then never tells of the end.
            session.running += last.running if last.replica_id == replica_id else 0
            self._forget(found)
        if tip in self._by_tip:  # a longer prompt was found first
            self._forget(tip)
        self._by_tip[tip] = session
        if keep_room:
            session.tokens, session.keys = self._caches[replica_id].room_for(keys)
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
            if session.tokens:
                self._idle_residents[session] = self._caches[replica_id].idle[session] = None
                self._trim(self._caches[replica_id])
            if len(self._idle) > _MOST_IDLE:
                self._forget(next(iter(self._idle)))

    def expire(self, since_s: float) -> None:
        """Free the room of those that have been idle since before then."""
        while self._idle_residents and (stalest := next(iter(self._idle_residents))).ended_s < since_s:
            self._evict(stalest)

    def home(self, keys: Sequence[int]) -> str | None:
        """Where room is kept for this turn."""
        last = self._idle.get(self._find(keys))
        return last.replica_id if last and last.tokens else None

    def roomiest(self) -> Iterator[str]:
        """All replicas, in order."""
        return (self._by_room[place] for place in range(len(self._by_room)))

    def new_tokens(self, replica_id: str, keys: Sequence[int]) -> int:
        """What the prompt would add to the residents' blocks."""
        tokens, shared_keys = (cache := self._caches[replica_id]).room_for(keys)
        return tokens - tokens_in(cache.blocks.keys, shared_keys)

    def room_after(self, replica_id: str, keys: Sequence[int]) -> float:
        """Below zero, the prompt does not fit beside the residents. An empty cache takes anything."""
        cache = self._caches[replica_id]
        spare_tokens = (1 - _FULL) * cache.capacity.remembered_tokens
        room = cache.free_tokens - spare_tokens - self.new_tokens(replica_id, keys)
        return room if cache.tokens else max(room, 0)

    def take_from_rival(self, key_name: str, tokens: int, standing: Standing, given_tokens: int = 0) -> bool:
        """Evict a session of a key that has a lower priority, or more than its share. False if none has.

        `given_tokens` is room that the key has just taken, and that no turn occupies yet.
        """
        priority, weight = standing(key_name)
        ours = (_UNFAIR * (self.held_tokens[key_name] + given_tokens) + tokens / 2) / weight

        def excess(rival: str, less_tokens: int = 0) -> tuple[int, float]:
            its_priority, its_weight = standing(rival)
            return priority - its_priority, (self.held_tokens[rival] - less_tokens) / its_weight - ours

        rival = max(self.held_tokens, key=excess, default=None)
        if rival is None or excess(rival) < (0, 0):
            return False
        stalest_first = chain(self._idle_residents, self._by_tip.values())
        victim = next(each for each in stalest_first if each.tokens and each.key_name == rival)
        if is_fair := excess(rival, victim.tokens) >= (0, 0):
            self._evict(victim)
        return is_fair

    def _find(self, keys: Sequence[int]) -> int:
        return next(filter(self._by_tip.__contains__, reversed(keys)), 0)

    def _trim(self, cache: _Cache) -> None:
        """The stalest goes, as in the engine."""
        while cache.idle and cache.free_tokens < 0:
            self._evict(next(iter(cache.idle)))

    def _forget(self, tip: int) -> None:
        self._idle.pop(tip, None)
        self._evict(self._by_tip.pop(tip))

    def _evict(self, session: _Session) -> None:
        if session.tokens:
            self._idle_residents.pop(session, None)
            self._caches[session.replica_id].idle.pop(session, None)
            self._count(session, -1)
            session.tokens, session.keys = 0, ()

    def _count(self, session: _Session, sign: int) -> None:
        cache = self._caches[session.replica_id]
        cache.tokens += sign * session.tokens
        cache.blocks.count(session.keys, sign)
        self._by_room.put(session.replica_id, (-cache.free_tokens,))
        if tokens := self.held_tokens.pop(session.key_name, 0) + sign * session.tokens:
            self.held_tokens[session.key_name] = tokens
