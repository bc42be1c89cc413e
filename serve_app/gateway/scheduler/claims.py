"""Sending a request to a replica that has no room for it, so that the replica saves or makes some."""

import itertools
from collections.abc import Callable

from serve_app.config.live import LiveSettings
from serve_app.gateway.scheduler.candidates import FixedCandidates
from serve_app.gateway.scheduler.directory import Directory
from serve_app.gateway.scheduler.placement import Placement
from serve_app.gateway.scheduler.queue import Backlog
from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.gateway.scheduler.session_turns import SessionTurns
from serve_app.policy.routing import RULES, Candidate
from serve_app.protocol.messages import HEARTBEAT_S

_LOOKS = 4  # full replicas that the routing rule chooses among


class Claims:
    def __init__(
        self,
        directory: Directory,
        backlog: Backlog,
        turns: SessionTurns,
        send: Callable[[RequestState, Candidate], None],
        live: Callable[[], LiveSettings],
        clock: Callable[[], float],
    ) -> None:
        self._directory, self._offered, self._backlog = directory, directory.offered, backlog
        self._turns, self._send, self._live, self._clock = turns, send, live, clock
        self._claimed = ""  # the replica that is saving capacity for this gateway
        self.slot_claimant: RequestState | None = None  # the foremost whose adapter has no slot anywhere
        self._slot_claimed = ""  # the replica that is freeing one for it

    def capacity(self) -> None:
        """Offer the head to a full replica, which then keeps its next capacity from the other gateways."""
        queue = self._backlog.live
        if (request := next(iter(queue.suspects), queue.head())) is not None:
            route = self._turns.route(request)
            self._claimed = self._claim(request, route.home.id if route and route.home else self._claimed)

    def adapter_slot(self) -> None:
        """Offer a request that was set aside to a replica, which refuses it and then frees a slot for it."""
        if self.slot_claimant and self.slot_claimant.state == "sent":
            return
        live = self._backlog.live
        suspects = [each for each in itertools.islice(live.suspects, 1) if self._lacks_adapter_slot(each)]
        waiting = suspects or live.aside or self._backlog.due.aside
        self.slot_claimant = request = max(waiting, key=lambda each: each.priority, default=None)
        self._slot_claimed = self._claim(request, self._slot_claimed) if request else ""

    def accepted_by(self, replica_id: str) -> None:
        if replica_id == self._claimed:
            self._claimed = ""

    def may_preempt(self, request: RequestState | None) -> bool:
        if request is None or request.preemptible or self._clock() < request.preempts_from_s:
            return False
        return bool(self._directory.below(request.priority))

    def preempt(self, request: RequestState, among: int = -1) -> bool:
        """Send it to a replica that runs a lower priority. The replica decides what must make way."""
        if not self.may_preempt(request):
            return False
        lower = self._directory.below(request.priority) & among
        if adapter := request.work.adapter:
            if able := lower & self._directory.adapters.able(adapter.digest):
                lower = able
            elif lower:
                self.slot_claimant = request  # the replica refuses it, and pauses an adapter's streams
        # After a refusal, the same replica must not be the choice every time.
        looks = 1 if request.preempts_from_s > request.arrived_s else _LOOKS
        request.preempts_from_s = self._clock() + HEARTBEAT_S
        warm = self._directory.prefixes.warmest(request.prefix_keys, lower) if looks > 1 else 0
        full = self._directory.some_of(warm, 1) + self._directory.some_of(lower, looks)
        if (chosen_id := self._offer(request, full)) and request is self.slot_claimant:
            self._slot_claimed = chosen_id
        return bool(chosen_id)

    def _claim(self, request: RequestState, claimed_id: str) -> str:
        """Send it to a replica that has no room for it, and return that replica's id.

        Room takes a while to come free, so claims stay with one replica while the routing rule agrees.
        """
        ids = [claimed_id]
        if claimed_id not in self._offered:
            ids = self._directory.random.sample(list(self._offered), min(_LOOKS, len(self._offered)))
        return self._offer(request, [self._offered[id] for id in ids])

    def _offer(self, request: RequestState, full: list[Placement]) -> str:
        candidates = [
            each.as_candidate(request, each.need_of(request)) for each in full if each.may_take(request)
        ]
        if (choice := RULES[self._live().routing](FixedCandidates(candidates))) is None:
            return ""
        self._backlog.queue_of(request.ticket).remove(request)
        self._send(request, choice)
        return choice.id

    def set_aside(self, request: RequestState) -> bool:
        """Let others pass it, if there are vacancies and only its adapter keeps it from them."""
        return (
            self._lacks_adapter_slot(request)
            and bool(self._directory.vacancies_for(request).bits)
            and self._backlog.queue_of(request.ticket).set_aside(request)
        )

    def _lacks_adapter_slot(self, request: RequestState) -> bool:
        if (adapter := request.work.adapter) is None:
            return False
        vacant = self._directory.vacancies_for(request).bits
        return not vacant & self._directory.adapters.able(adapter.digest)
