"""Queue order: by priority, then the key that has had the fewest tokens for its weight."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from itertools import takewhile
from typing import Generic, TypeVar

from serve_app.policy.ranking import Rank, Ranking

Item = TypeVar("Item", bound=Hashable)


class Lane(Generic[Item]):
    """One key's waiting requests, oldest first, and the service it has had."""

    __slots__ = ("priority", "promised_tokens", "served", "waiting", "waiting_tokens", "weight")

    def __init__(self) -> None:
        self.waiting: OrderedDict[Item, None] = OrderedDict()
        self.waiting_tokens = 0
        self.weight = 1.0
        self.priority = 0
        self.served = 0.0  # tokens over weight
        # Tokens that its running requests are about to get. Counting them keeps one key
        # from taking every slot when many come free at once.
        self.promised_tokens = 0

    def charge(self, tokens: int) -> None:
        self.served += tokens / self.weight


class FairQueue(Generic[Item]):
    """No call but `oldest_of_each_key` looks at every key.

    A charge only moves a lane back, so it is ranked again when it comes first, and not at each token.
    """

    def __init__(self) -> None:
        self._lanes: dict[str, Lane[Item]] = {}
        self._lane_of: dict[Item, Lane[Item]] = {}
        self._floor = 0.0  # the service of the last key to leave the queue
        # The rankings hold only lanes that wait.
        self._by_turn: Ranking[Lane[Item]] = Ranking()
        self._by_service: Ranking[Lane[Item]] = Ranking()
        # Only a full queue needs these two, and brings them up to date.
        self._by_requests: Ranking[Lane[Item]] = Ranking()
        self._by_tokens: Ranking[Lane[Item]] = Ranking()
        self._resized: dict[Lane[Item], None] = {}

    def __len__(self) -> int:
        return len(self._lane_of)

    def lane(self, key_name: str, weight: float, priority: int) -> Lane[Item]:
        if (lane := self._lanes.get(key_name)) is None:
            lane = self._lanes[key_name] = Lane()
        if lane.weight != weight or lane.priority != priority:
            lane.weight, lane.priority = weight, priority
            if lane.waiting:
                self._rank(lane)
        return lane

    def push(self, item: Item, lane: Lane[Item]) -> None:
        if not lane.waiting:
            self._level(lane)
        lane.waiting[item] = None
        self._lane_of[item] = lane
        self._rank(lane)

    def pass_through(self, lane: Lane[Item]) -> None:
        """The same as to push an item into the empty queue and remove it."""
        self._level(lane)
        self._floor = lane.served

    def put_back(self, item: Item, lane: Lane[Item], arrival: Callable[[Item], int]) -> None:
        """Undo `remove`: the item gets its place in its lane again, and the lane keeps its standing."""
        older = list(takewhile(lambda other: arrival(other) < arrival(item), lane.waiting))
        lane.waiting[item] = None
        self._lane_of[item] = lane
        for each in (item, *reversed(older)):
            lane.waiting.move_to_end(each, last=False)
        self._rank(lane)

    def remove(self, item: Item) -> None:
        lane = self._lane_of.pop(item)
        del lane.waiting[item]
        if lane.waiting:
            self._rank(lane)
            return
        self._floor = lane.served
        self._resized.pop(lane, None)
        for ranking in (self._by_turn, self._by_service, self._by_requests, self._by_tokens):
            ranking.discard(lane)

    def release(self, lane: Lane[Item], promised_tokens: int) -> None:
        lane.promised_tokens -= promised_tokens
        if lane.waiting:
            self._by_turn.put(lane, _turn(lane))

    def head(self) -> Item | None:
        if not self._lane_of:
            return None
        ranking = self._by_turn
        while (rank := _turn(lane := ranking[0])) != ranking.ranks[lane]:
            ranking.put(lane, rank)
        return next(iter(lane.waiting))

    def oldest_of_each_key(self) -> list[Item]:
        return [next(iter(lane.waiting)) for lane in self._by_turn.ranks]

    def displaced_by(self, lane: Lane[Item], *, tokens: int | None = None) -> Item | None:
        """In a full queue, the request that should give its place to one more from `lane`.

        The key that has the most waiting gives way: the most requests, or if `tokens` come, the most tokens.
        """
        for each in self._resized:
            self._by_requests.put(each, (-each.priority, -len(each.waiting)))
            self._by_tokens.put(each, (-each.priority, -each.waiting_tokens))
        self._resized.clear()
        ranking = self._by_requests if tokens is None else self._by_tokens
        most: float = len(lane.waiting) + 1 if tokens is None else lane.waiting_tokens + tokens
        largest, priority = None, lane.priority
        while (place := ranking.place_of((-priority,))) < len(ranking):
            rival = ranking[place]
            if (size := -ranking.ranks[rival][1]) > most:
                largest, most = rival, size
            priority = rival.priority - 1
        return None if largest is None else next(reversed(largest.waiting))

    def _rank(self, lane: Lane[Item]) -> None:
        self._by_turn.put(lane, _turn(lane))
        self._by_service.put(lane, (lane.priority, lane.served))
        self._resized[lane] = None

    def _level(self, lane: Lane[Item]) -> None:
        # A key starts level with its rivals: idle time earns no credit, and tokens
        # had while nobody else waited leave no debt beyond that of running requests.
        level = self._least_served(lane.priority) if self._lane_of else self._floor
        lane.served = max(lane.served, level) if lane.promised_tokens else level

    def _least_served(self, priority: int) -> float:
        ranking = self._by_service
        place = ranking.place_of((priority,))
        while place < len(ranking) and (rival := ranking[place]).priority == priority:
            if (rank := (priority, rival.served)) == ranking.ranks[rival]:
                return rival.served
            ranking.put(rival, rank)
        return self._floor


def _turn(lane: Lane[Item]) -> Rank:
    """The lane with the lowest goes next."""
    return -lane.priority, lane.served + lane.promised_tokens / lane.weight, len(lane.waiting)
