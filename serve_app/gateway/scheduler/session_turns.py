"""Where the turn of a session may run, and for how long it is parked when it cannot run there yet."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from itertools import islice
from typing import NamedTuple

from serve_app.config.live import LiveSettings
from serve_app.core.events import Event, Result
from serve_app.gateway.scheduler.candidates import EXTRA_REQUESTS
from serve_app.gateway.scheduler.directory import Directory
from serve_app.gateway.scheduler.placement import Attempt, Placement
from serve_app.gateway.scheduler.queue import RequestQueue
from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.policy.prefixes import tokens_in
from serve_app.policy.routing import Candidate
from serve_app.protocol.messages import Report

ROTATION_SHARE = 0.15
"""The part of the replicas' time that goes to giving waiting sessions their turns. More, if they are late."""
WAIT_SHARE = 0.7
"""The part of `queue_wait_s` after which a session gets room, whoever has to lose it."""
HOME_MISSES = 3
"""A turn waits for its replica for so many times what a miss takes, since a miss delays others too."""

_QUEUE_SHARE = 0.75  # of the queue's limits; beyond it nothing is parked
_NEWS_S = 1  # for so long after a turn has come, another gateway's last turn may still seem to run
_HASTE = 2  # waiting sessions get their turns at up to so many times the mean rate that they need
_LOOKS = 4  # of the roomiest replicas


class Route(NamedTuple):
    """With no choice, the request waits: for its home, or for room anywhere."""

    choice: Candidate | None = None
    home: Placement | None = None
    replicas: int = 0  # where it may preempt


class SessionTurns:
    """A parked request has had its turn in the fair order, and others pass it. It still counts as queued.

    Those that wait for room in any cache are the *line*.
    """

    def __init__(
        self,
        directory: Directory,
        queue: RequestQueue,
        live: Callable[[], LiveSettings],
        clock: Callable[[], float],
    ) -> None:
        self._directory, self._sessions, self._traffic = directory, directory.sessions, directory.traffic
        self._queue, self._live, self._clock = queue, live, clock
        self._rotated_s = -math.inf  # when a session last got room at another's cost
        self._first: RequestState | None = None  # the best claim in the line; each tick looks again

    def arrived(self, request: RequestState) -> None:
        if self._traffic.is_long(keys := request.prefix_keys) and not request.preemptible:
            repeated_tokens, ended_s = self._sessions.last_turn(keys)
            if self._traffic.arrived(request.tokens, request.arrived_s - ended_s, request.arrived_s):
                request.repeated_tokens = repeated_tokens
            request.has_turn = not repeated_tokens and self._passes_line(request)

    def started(self, replica_id: str, keys: list[int], key_name: str, *, own: bool) -> None:
        if self._traffic.is_long(keys):
            self._traffic.started(own=own)
            self._sessions.started(replica_id, keys, key_name, keep_room=self._traffic.has_sessions)

    def hear(self, report: Report) -> None:
        for turn in report.turns:
            if isinstance(turn, int):
                self._sessions.ended(report.replica_id, turn, self._clock())
            elif turn.key_name is not None:
                self.started(report.replica_id, turn.prefix_keys, turn.key_name, own=False)

    def prefilled(self, attempt: Attempt, result: Result) -> None:
        request, missed_tokens = attempt.request, attempt.need.prefill_tokens + attempt.need.spared_tokens
        is_miss = 2 * missed_tokens > request.tokens and self._traffic.is_long(request.prefix_keys)
        if is_miss and not request.timed:
            self._traffic.computed(missed_tokens, (self._clock() - request.started_s) * request.prefill_share)
        if request.repeated_tokens and isinstance(result, Event):
            self._traffic.followed_up(request.repeated_tokens, result.cached_tokens)

    def route(self, request: RequestState, changed: Placement | None = None) -> Route | None:
        """None leaves it to the routing rule."""
        keys, sessions, directory = request.prefix_keys, self._sessions, self._directory
        if not self._traffic.is_long(keys) or request.preemptible or request.resumes or not self._is_on():
            return None
        may_wait = not request.has_turn and self._has_place()
        home = directory.offered.get(sessions.home(keys) or "") or self._warm_with_room(request)
        if home and home.may_take(request):
            choice = home.candidate(request)
            if choice or (may_wait and self._waited_s(request) <= self._patience_s(request, home)):
                return Route(choice, home, home.bit)
        may_wait &= self._traffic.is_crowded
        # The routing rule knows of other warm replicas, and of where an adapter is loaded.
        if ((home or request.work.adapter) and not may_wait) or (not home and self._is_short(keys)):
            return None
        if may_wait and not self._is_next(request):
            return Route()
        looked_at = self._likely_rooms(request, changed)
        roomy = [each for each in looked_at if not may_wait or self._has_room(each, request)]
        choice = next(filter(None, (each.candidate(request) for each in roomy)), None)
        return Route(choice, None, sum(each.bit for each in roomy)) if choice or may_wait else None

    def park(self, request: RequestState, home: Placement | None) -> None:
        request.parked_s = self._clock() if request.parked_s is None else request.parked_s
        self._queue.park(request, home.id if home else "")
        if not home and self._first:
            self._first = min(self._first, request, key=self._claim_to_room)

    def wake_for(self, placement: Placement) -> None:
        """Unpark the first that waits for this replica, or else for room, and now fits."""
        self._sessions.expire(self._clock() - self._traffic.keep_s)
        waiting = sorted(self._queue.parked.get(placement.id, ()), key=lambda each: -each.priority)
        if request := next((each for each in waiting if placement.candidate(each)), None):
            self._queue.unpark(request, self._clock())
            return
        first = None if placement.unanswered else self._first_in_line()  # room is taken only on acceptance
        if first and self._has_room(placement, first) and placement.candidate(first):
            self._queue.unpark(first, self._clock())

    def tick(self) -> None:
        now_s, limit_s = self._clock(), WAIT_SHARE * self._live().limits.queue_wait_s
        self._traffic.tick(now_s, some_wait=bool(self._line))
        self._sessions.expire(now_s - self._traffic.keep_s)
        self._first = None
        for home_id, waiting in list(self._queue.parked.items()):
            for request in list(waiting):
                if not self._is_on() or self._waited_s(request) >= limit_s:
                    self._give_turn(request)
                elif self._waits_in_vain(request, home_id):
                    self._queue.unpark(request, now_s)
        self._take_from_rivals()
        if self._line:
            self._rotate(limit_s)

    @property
    def _line(self) -> Collection[RequestState]:
        return self._queue.parked.get("", ())

    def _take_from_rivals(self) -> None:
        """Give turns to keys that have less than their share of the room, or a higher priority."""
        given_tokens = Counter[str]()  # by key; the room is counted only once a replica accepts the turn
        while first := self._first_in_line():
            key_name = first.ticket.key_name
            if not self._sessions.take_from_rival(
                key_name, first.tokens, self._standing, given_tokens[key_name]
            ):
                return
            given_tokens[key_name] += first.tokens
            self._give_turn(first)

    def _rotate(self, limit_s: float) -> None:
        """Let the longest wait in at others' cost. That is a miss, so longer waits mean fewer misses."""
        line = sorted(self._line, key=self._waited_s, reverse=True)
        waiting = len(line) / self._traffic.own_share  # at all gateways
        fleet_miss_s = self._traffic.usual_miss_s / len(self._directory.offered)
        wait_s = min(waiting * fleet_miss_s / ROTATION_SHARE, limit_s)
        # Sessions that came together cannot all be computed together, so the first of them go early.
        every_s = wait_s / len(line) / _HASTE
        is_due = any(self._waited_s(each) + place * every_s >= wait_s for place, each in enumerate(line))
        if is_due and self._clock() >= self._rotated_s + every_s:
            self._rotated_s = self._clock()
            self._give_turn(line[0])

    def _give_turn(self, request: RequestState) -> None:
        request.has_turn = True
        self._queue.unpark(request, self._clock())

    def _waited_s(self, request: RequestState) -> float:
        return 0 if request.parked_s is None else self._clock() - request.parked_s

    def _waits_in_vain(self, request: RequestState, home_id: str) -> bool:
        is_settled = not home_id and self._traffic.is_crowded and self._waited_s(request) > _NEWS_S
        if is_settled and not self._is_short(request.prefix_keys):  # as it is once another choice runs
            return False
        route = self.route(request)
        return not route or bool(route.choice) or (route.home.id if route.home else "") != home_id

    def _claim_to_room(self, request: RequestState) -> tuple[int, float, int]:
        """Free room goes to the key that has least."""
        held_tokens = self._sessions.held_tokens[request.ticket.key_name]
        return -request.priority, held_tokens / request.lane.weight, request.arrival

    def _first_in_line(self) -> RequestState | None:
        if self._first not in self._line:
            self._first = min(self._line, key=self._claim_to_room, default=None)
        return self._first

    def _is_next(self, request: RequestState) -> bool:
        """Nothing fills a gap out of turn, or large sessions would get in only at others' cost."""
        first = self._first_in_line()
        return first is None or self._claim_to_room(request) <= self._claim_to_room(first)

    def _passes_line(self, first_turn: RequestState) -> bool:
        """Only a line that moves slowly is passed, and never a key with a better claim."""
        first, traffic = self._first_in_line(), self._traffic
        if not first or self._waited_s(first) < traffic.keep_s or not traffic.lets_in(first_turn.tokens):
            return False
        return first.lane is first_turn.lane or self._is_next(first_turn)

    def _patience_s(self, request: RequestState, home: Placement) -> float:
        """For how long waiting is cheaper than computing elsewhere."""
        directory, keys = self._directory, request.prefix_keys
        holders = directory.prefixes.warmest(keys, directory.vacancies_for(request).bits & ~home.bit)
        cached_tokens = holders and tokens_in(directory.one_of(holders).cached.keys, keys)
        # On an idle replica, a miss delays nobody else.
        misses = HOME_MISSES if self._fewest_running(request) else 1
        return misses * self._traffic.miss_s(request.tokens - cached_tokens)

    def _fewest_running(self, request: RequestState) -> float:
        by_load = self._directory.vacancies_for(request).by_load
        return by_load[0].free.running if len(by_load) else math.inf

    def _likely_rooms(self, request: RequestState, changed: Placement | None) -> list[Placement]:
        """A few replicas, the roomiest first. One that is missed has `changed` at its next report."""
        offered, by_load = self._directory.offered, self._directory.vacancies_for(request).by_load
        found = list(islice(filter(None, map(offered.get, self._sessions.roomiest())), _LOOKS))
        found += filter(None, (changed, by_load[0] if len(by_load) else None))
        return sorted(
            dict.fromkeys(found), key=lambda it: -self._sessions.room_after(it.id, request.prefix_keys)
        )

    def _has_room(self, placement: Placement, request: RequestState) -> bool:
        """Or so little to do that making the request wait would gain nothing."""
        is_cheap = self._traffic.is_cheap(request.tokens, placement.free.running)
        return is_cheap or self._sessions.room_after(placement.id, request.prefix_keys) >= 0

    def _warm_with_room(self, request: RequestState) -> Placement | None:
        """After a long pause no room is kept, but the blocks may still be there."""
        directory, keys = self._directory, request.prefix_keys
        holders = directory.prefixes.warmest(keys, -1)
        if holders.bit_count() != 1 or (warm := directory.one_of(holders)).id not in directory.offered:
            return None
        is_warm = 2 * tokens_in(warm.cached.keys, keys) > request.tokens and not self._is_short(keys)
        # It may as well be a new system prompt, which must not draw every session to one replica.
        is_light = warm.free.running - self._fewest_running(request) <= EXTRA_REQUESTS
        return warm if is_warm and is_light and self._sessions.room_after(warm.id, keys) >= 0 else None

    def _is_short(self, keys: list[int]) -> bool:
        directory = self._directory
        holders = directory.prefixes.warmest(keys, -1)
        warmest = directory.one_of(holders).id if holders else next(iter(directory.offered))
        return self._traffic.is_short(self._sessions.new_tokens(warmest, keys))

    def _is_on(self) -> bool:
        return (
            self._traffic.has_sessions and bool(self._directory.offered) and self._live().routing == "warmest"
        )

    def _has_place(self) -> bool:
        limits, queue = self._live().limits, self._queue
        return (
            max(len(queue) / limits.queue_requests, queue.charged_tokens / limits.queue_tokens) < _QUEUE_SHARE
        )

    def _standing(self, key_name: str) -> tuple[int, float]:
        share = self._live().share_of(key_name)
        return share.priority, share.weight
