"""Where the turn of a session may run, and for how long it is parked when it cannot run there yet."""

import math
from collections.abc import Callable
from typing import NamedTuple

from serve_app.config.live import LiveSettings
from serve_app.core.events import Event, Result
from serve_app.gateway.scheduler.directory import Directory
from serve_app.gateway.scheduler.placement import Attempt, Placement
from serve_app.gateway.scheduler.queue import RequestQueue
from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.policy.prefixes import tokens_in
from serve_app.policy.routing import Candidate
from serve_app.policy.sessions import HOME_MISSES, WAIT_SHARE, tip_of
from serve_app.protocol.messages import Report

_QUEUE_SHARE = 0.75  # of the queue's limits; beyond it nothing is parked
_NEWS_S = 1  # the end of its last turn, at another gateway, may be heard of after a turn has come


class Route(NamedTuple):
    """With no choice, the request waits: for its home, or for room anywhere."""

    choice: Candidate | None = None
    home: Placement | None = None
    replicas: int = 0  # where it may preempt


class SessionTurns:
    """A parked request has had its turn in the fair order, and others pass it. It still counts as queued."""

    def __init__(self, directory: Directory, queue: RequestQueue, live: Callable[[], LiveSettings]) -> None:
        self._directory, self._sessions = directory, directory.sessions
        self._queue, self._live = queue, live
        self._admitted_s = -math.inf  # when a session last got room, or the wait for it began
        self._first: RequestState | None = None  # of those that wait for room; each tick looks again

    def hear(self, report: Report, now_s: float) -> None:
        for turn in report.turns:
            if isinstance(turn, int):
                self._sessions.ended(report.replica_id, turn, now_s)
            elif turn.key_name is not None:
                self._sessions.started(report.replica_id, turn.prefix_keys, turn.key_name, own=False)

    def prefilled(self, attempt: Attempt, result: Result, now_s: float) -> None:
        request, missed_tokens = attempt.request, attempt.need.prefill_tokens + attempt.need.spared_tokens
        if not request.timed and tip_of(request.prefix_keys) and 2 * missed_tokens > request.tokens:
            self._sessions.computed(missed_tokens, now_s - request.started_s)
        if request.repeated_tokens and isinstance(result, Event):
            queued_s = request.started_s - request.arrived_s
            self._sessions.followed_up(request.repeated_tokens, result.cached_tokens, queued_s)

    def route(self, request: RequestState) -> Route | None:
        """None leaves it to the routing rule."""
        keys, sessions, offered = request.prefix_keys, self._sessions, self._directory.offered
        if tip_of(keys) is None or request.preemptible or request.resumes or not self._is_on():
            return None
        may_wait = not request.has_turn and self._has_place()
        home = offered.get(sessions.home(keys) or "") or self._warm_with_room(request)
        if home and home.may_take(request):
            choice = home.candidate(request)
            return Route(choice, home, home.bit) if choice or may_wait else None
        if sessions.is_short(keys):
            return None
        may_wait &= sessions.are_crowded
        ahead = self._queue.parked.get("", ()) if may_wait and request.parked_s is None else ()
        if any(each.priority >= request.priority for each in ahead):
            return Route()
        roomy = self._roomiest(request, 0 if may_wait else -math.inf)
        choice = next(filter(None, (each.candidate(request) for each in roomy)), None)
        return Route(choice, None, sum(each.bit for each in roomy)) if choice or may_wait else None

    def park(self, request: RequestState, home: Placement | None, now_s: float) -> None:
        if not (home or self._queue.parked.get("")):
            self._admitted_s = now_s
        request.parked_s = now_s if request.parked_s is None else request.parked_s
        self._queue.park(request, home.id if home else "")

    def wake_for(self, placement: Placement, now_s: float) -> None:
        """Unpark the first that waits for this replica, or else for room, and now fits."""
        waiting = sorted(self._queue.parked.get(placement.id, ()), key=lambda each: -each.priority)
        if request := next((each for each in waiting if placement.candidate(each)), None):
            self._queue.unpark(request, now_s)
        elif line := self._queue.parked.get(""):
            if self._first is None or self._first not in line:
                self._first = min(line, key=self._claim_to_room)
            first = self._first
            if self._sessions.room_after(placement.id, first.prefix_keys) >= 0 and placement.candidate(first):
                self._let_in([first], now_s)

    def tick(self, now_s: float) -> None:
        self._sessions.expire(now_s)
        queue, turn_s = self._queue, WAIT_SHARE * self._live().limits.queue_wait_s
        for home_id, waiting in list(queue.parked.items()):
            for request in list(waiting):
                waited_s = now_s - (request.parked_s or 0.0)
                if not self._is_on() or waited_s >= min(turn_s, self._patience_s(request, home_id)):
                    self._give_turn(request, now_s)
                elif not home_id and self._needs_no_room(request.prefix_keys, waited_s):
                    queue.unpark(request, now_s)
        self._first = None
        if waiting := queue.parked.get("", {}):
            self._admit(list(waiting), turn_s, now_s)

    def _admit(self, waiting: list[RequestState], turn_s: float, now_s: float) -> None:
        """Free room goes to the key that has least. A turn that is due goes to the longest wait."""
        oldest = min(waiting, key=lambda each: each.arrival)
        waiting.sort(key=self._claim_to_room)
        first, replicas = waiting[0], len(self._directory.offered)
        every_s = self._sessions.turn_every_s(oldest.tokens, len(waiting), replicas, turn_s)
        if rooms := [each for each in self._roomiest(first, 0) if each.candidate(first)]:
            self._let_in(waiting[: len(rooms)], now_s)
        elif now_s - self._admitted_s >= every_s:
            self._admitted_s = now_s
            self._give_turn(oldest, now_s)
        elif self._sessions.take_from_rival(first.ticket.key_name, self._standing):
            self._give_turn(first, now_s)

    def _claim_to_room(self, request: RequestState) -> tuple[int, float, int]:
        residents = self._sessions.residents[request.ticket.key_name]
        return -request.priority, residents / request.lane.weight, request.arrival

    def _let_in(self, requests: list[RequestState], now_s: float) -> None:
        if min(self._queue.parked[""], key=lambda each: each.arrival) in requests:
            self._admitted_s = now_s
        for request in requests:
            self._queue.unpark(request, now_s)

    def _patience_s(self, request: RequestState, home_id: str) -> float:
        """For how long waiting is cheaper than computing elsewhere."""
        directory, keys = self._directory, request.prefix_keys
        if not home_id:
            return math.inf if self._sessions.are_crowded else 0
        if (home := directory.offered.get(home_id)) is None or not home.may_take(request):
            return 0
        vacancies = directory.vacancies_for(request)
        holders = directory.prefixes.warmest(keys, vacancies.bits & ~home.bit)
        cached_tokens = holders and tokens_in(directory.one_of(holders).cached.keys, keys)
        # On an idle replica, a miss delays nobody else.
        one_is_idle = len(vacancies.by_load) and not vacancies.by_load[0].free.running
        return (1 if one_is_idle else HOME_MISSES) * self._sessions.miss_s(request.tokens - cached_tokens)

    def _give_turn(self, request: RequestState, now_s: float) -> None:
        request.has_turn = True
        self._queue.unpark(request, now_s)

    def _roomiest(self, request: RequestState, least_room: float) -> list[Placement]:
        """Those with that room, and those with so little to do that making it wait would gain nothing."""
        offered = self._directory.offered.values()
        rooms = {each: self._sessions.room_after(each.id, request.prefix_keys) for each in offered}
        cheap = {each for each in offered if self._sessions.is_cheap(request.tokens, each.free.running)}
        able = (each for each in offered if rooms[each] >= least_room or each in cheap)
        return sorted(able, key=lambda each: -rooms[each])

    def _warm_with_room(self, request: RequestState) -> Placement | None:
        """After a long pause no room is kept, but the blocks may still be there."""
        directory, keys = self._directory, request.prefix_keys
        holders = directory.prefixes.warmest(keys, -1)
        if holders.bit_count() != 1 or (warm := directory.one_of(holders)).id not in directory.offered:
            return None
        is_warm = 2 * tokens_in(warm.cached.keys, keys) > request.tokens and not self._sessions.is_short(keys)
        return warm if is_warm and self._sessions.room_after(warm.id, keys) >= 0 else None

    def _needs_no_room(self, keys: list[int], waited_s: float) -> bool:
        sessions = self._sessions
        return sessions.is_running(keys) or (waited_s <= _NEWS_S and sessions.home(keys) is not None)

    def _is_on(self) -> bool:
        return (
            self._sessions.are_common and bool(self._directory.offered) and self._live().routing == "warmest"
        )

    def _has_place(self) -> bool:
        limits, queue = self._live().limits, self._queue
        return (
            max(len(queue) / limits.queue_requests, queue.charged_tokens / limits.queue_tokens) < _QUEUE_SHARE
        )

    def _standing(self, key_name: str) -> tuple[int, float]:
        share = self._live().share_of(key_name)
        return share.priority, share.weight
