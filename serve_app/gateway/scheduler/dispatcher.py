"""One model's traffic in one gateway: out of the queue when a replica has capacity, back when it is lost."""

import itertools
import math
import time
from collections.abc import Callable
from random import Random

from msgspec.structs import replace

from serve_app.config.live import LiveSettings, Share
from serve_app.core.backend import Ticket
from serve_app.core.engine import Capacity
from serve_app.core.errors import (
    AdapterRefused,
    ForebayError,
    GenerationFailed,
    InvalidRequest,
    TransientFailure,
    Unavailable,
)
from serve_app.core.events import Result
from serve_app.core.request import Request, Work
from serve_app.core.status import Demand
from serve_app.gateway.scheduler.candidates import candidates_for
from serve_app.gateway.scheduler.claims import Claims
from serve_app.gateway.scheduler.directory import Directory
from serve_app.gateway.scheduler.placement import Attempt, Placement
from serve_app.gateway.scheduler.quarantine import Quarantine
from serve_app.gateway.scheduler.queue import Backlog
from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.gateway.scheduler.session_turns import SessionTurns
from serve_app.gateway.scheduler.stats import TrafficStats
from serve_app.policy.prefixes import prefix_keys
from serve_app.policy.routing import RULES, Candidate
from serve_app.policy.sessions import tip_of
from serve_app.protocol.messages import FAULTS, Assignment, Cause, Ending, Report, Send

_attempts = itertools.count()

_INVALID = {"invalid": InvalidRequest, "bad_adapter": AdapterRefused}
_FAILURES: dict[str, type[ForebayError]] = {"transient": TransientFailure, "unavailable": Unavailable}
_STRANDED = (
    "The replica that began this reply has gone, and no other has its precision ({}). Send the request again."
)


class Dispatcher:
    def __init__(
        self,
        gateway_id: str,
        send: Send,
        live: Callable[[], LiveSettings],
        stats: TrafficStats,
        clock: Callable[[], float],
        capacity: Capacity,
    ) -> None:
        self._gateway_id, self._link, self._live = gateway_id, send, live
        self.stats, self._clock = stats, clock
        self.capacity = capacity  # of one replica; a guess until one has reported
        self.directory = Directory(Random(gateway_id))
        self.placements, self.offered = self.directory.placements, self.directory.offered
        self.backlog, self._quarantine = Backlog(), Quarantine()
        self._sessions = self.directory.sessions
        self._turns = SessionTurns(self.directory, self.backlog.live, live, clock)
        self.claims = Claims(self.directory, self.backlog, self._turns, self._send, live, clock)
        self._blocked: RequestState | None = None  # the head, when it last fitted nowhere
        self.open: dict[RequestState, None] = {}  # from `submit` to `withdraw`, the oldest first

    def submit(self, work: Work, ticket: Ticket, share: Share) -> RequestState:
        queue = self.backlog.queue_of(ticket)
        lane = queue.fair.lane(ticket.key_name, share.weight, share.priority)
        request = RequestState(work, ticket, lane, self._clock())
        # The next stage of a reply. Its replica may be draining, and then any other is better than an error.
        if request.resumes and request.output_ids and self._offers(ticket.precision):
            request.precision = ticket.precision
        while not ticket.begun and (displaced := self.backlog.displaced_by(request, self._live().limits)):
            self._fail_queued(*displaced)
        if self.capacity.prefix_cache or not self.placements:
            request.prefix_keys = prefix_keys(work)
        self.stats.arrived(request)
        self._turns.arrived(request)
        self.open[request] = None
        if not self.backlog and not self._turns.route(request) and (choice := self._choose(request)):
            queue.fair.pass_through(lane)
            self._send(request, choice)
        else:
            queue.add(request)
            if self.backlog.head() is not self._blocked:
                self.pump()
        return request

    def withdraw(self, request: RequestState) -> None:
        """Forget the request, and cancel its work if it still runs."""
        if request.state == "queued":
            self.backlog.queue_of(request.ticket).remove(request)
        elif request.state != "over":
            self._detach(request, "cancelled")
            self._link(request.replica_id, request.attempt)
        if not request.timed:
            self.stats.timed(request, self._clock(), self._live(), answered=False)
        self.stats.left(request)
        request.ticket.precision = request.precision
        del self.open[request]

    def time_out(self, limit_s: float, error: ForebayError, *, swapped_too: bool) -> None:
        since_s, queue = self._clock() - limit_s, self.backlog.live
        while queue.earliest_s < since_s:
            foremost = queue.foremost()
            queue.earliest_s = min((request.waiting_since_s for request in foremost), default=math.inf)
            for request in foremost:
                if request.waiting_since_s >= since_s:
                    continue
                if request.made_way and not swapped_too:
                    request.waiting_since_s = self._clock()
                else:
                    self._fail_queued(request, error)

    def fail_waiting(self, error: ForebayError, *, begun_too: bool) -> None:
        for request in list(self.open) if self.backlog else ():
            if request.state == "queued" and (begun_too or not request.ticket.begun):
                self._fail_queued(request, error)
        self.pump()

    def pump(self, changed: Placement | None = None) -> None:
        """Send what fits. After one replica has `changed`, a blocked head is tried only on that one."""
        if changed is not None and changed.id not in self.offered:
            return
        if changed is not None and changed.free.slots <= 0 and not self.claims.may_preempt(self._blocked):
            return
        for queue in self.backlog.queues:
            if queue.aside and changed and changed.adapters:
                queue.wake(changed.adapters)
            # Suspects (see `quarantine`) wait apart, so one that cannot run yet holds up nobody.
            while queue.suspects and self._place(next(iter(queue.suspects)), changed, search=True):
                pass
            for bound in queue.bound.values():
                while bound and self._place(next(iter(bound)), changed, search=True):
                    pass
        if changed and self.backlog.live.parked:
            self._turns.wake_for(changed)
        # Nothing overtakes a head that does not fit, or long prompts would starve.
        while (request := self.backlog.head()) is not None and self._move(request, changed):
            pass
        self._blocked = request

    def tick(self) -> None:
        """Call every `HEARTBEAT_S`."""
        was_parked = bool(self.backlog.live.parked)
        self._turns.tick()
        if was_parked:
            self.pump()
        self.claims.adapter_slot()
        since_s = self._clock() - self._live().limits.queue_wait_s
        for precision, bound in [each for queue in self.backlog.queues for each in queue.bound.items()]:
            if bound and not self._offers(precision):
                for request in [each for each in bound if each.waiting_since_s < since_s]:
                    self._fail_queued(request, TransientFailure(_STRANDED.format(precision)))

    def receive(self, report: Report) -> Placement:
        """Deliver a report's results and endings. Those of superseded attempts are dropped."""
        if (placement := self.placements.get(report.replica_id)) is None:
            placement = self.directory.add(report)
            self.capacity = self.stats.capacities[report.gpu] = report.capacity
        if report.turns:
            self._turns.hear(report)
        attempts = placement.attempts
        for number in report.accepted:
            if number in attempts:
                self._accept(placement, attempts[number])
        for number, result in report.results:
            if (attempt := attempts.get(number)) is not None:
                self._deliver(placement, attempt, result)
        for ending in report.endings:
            if ending.attempt in attempts:
                self._end(attempts[ending.attempt].request, ending)
        before, adapters = placement.free, placement.adapters
        placement.hear(report)
        if placement.free != before or placement.adapters != adapters:
            self.directory.refile(placement)
        return placement

    def evacuate(self, replica_id: str, cause: Cause, *, longest: int | None = None) -> None:
        """Migrate the replica's requests, except those that may grow beyond `longest` tokens."""
        attempts = self.placements[replica_id].attempts.values()
        leaving = [each for each in attempts if longest is None or _most_tokens(each.request.work) <= longest]
        for attempt in leaving:
            self._migrate(attempt.request, cause)
        if leaving:
            self.stats.evacuated(replica_id, cause, sum(bool(each.accepted_s) for each in leaving))
            self.pump()

    def move_what_fits(self, replica_id: str) -> None:
        """Migrate the replica's requests for as long as another has room at once, so that none waits."""
        for attempt in list(self.placements[replica_id].attempts.values()):
            if (choice := self._choose(request := attempt.request)) is None:
                return
            self._migrate(request, "drained")
            self.stats.evacuated(replica_id, "drained", bool(attempt.accepted_s))
            if request.state == "queued":
                self.backlog.queue_of(request.ticket).remove(request)
                self._send(request, choice)

    def recall(self, replica_id: str) -> None:
        """Take back what the replica has not answered. It has no KV cache there to lose."""
        if (placement := self.placements[replica_id]).unanswered:
            for attempt in [each for each in placement.attempts.values() if not each.accepted_s]:
                self._migrate(attempt.request, "dropped")
            self.pump()

    def note_loss(self, replica_id: str, cause: Cause, *, crashed: bool) -> None:
        """Call once for each loss, before `evacuate`. No request is blamed for a freeze."""
        attempts = () if cause == "frozen" else self.placements[replica_id].attempts.values()
        present = [each.request.suspicion for each in attempts if each.accepted_s]
        self._quarantine.note_loss(present, self._live().recovery.max_losses, crashed=crashed)

    def forget(self, replica_id: str) -> None:
        self.evacuate(replica_id, "died")
        self.directory.forget(replica_id)

    def demand(self) -> Demand:
        live, due = self.backlog.live, self.backlog.due
        busy = [each for each in self.placements.values() if each.attempts]
        running = [it.request for each in busy for it in each.attempts.values() if it.request.is_demand]
        unanswered = (
            each.arrived_s
            for each in (self.open if len(live) > live.paused else ())
            if each.state == "queued" and not (each.output_ids or each.preemptible)
        )
        # These wait beside other precisions' empty slots, which more replicas would not change.
        bound = sum(map(len, (*live.bound.values(), *due.bound.values()))) if self.offered else 0
        return replace(
            self.stats.totals,
            paused=live.paused + due.paused - bound,
            oldest_wait_s=(now_s := self._clock()) - next(unanswered, now_s),
            queued=len(live) + len(due) - bound,
            running=len(running),
            cut_short=max((each.idle_yields for each in running), default=0),
            kv_tokens=self.backlog.kv_tokens(self.capacity) + sum(each.kv_held_tokens for each in busy),
        )

    def _offers(self, precision: str | None) -> bool:
        return any(each.precision == precision for each in self.offered.values())

    def _choose(self, request: RequestState, known: Candidate | None = None) -> Candidate | None:
        request.common_tokens = self.directory.prefixes.common_tokens(request.prefix_keys, len(self.offered))
        return RULES[self._live().routing](candidates_for(request, self.directory, known))

    def _move(self, request: RequestState, changed: Placement | None) -> bool:
        """Get the head out of the way, if it can run or others may pass it."""
        if request.precision and any(each.precision != request.precision for each in self.offered.values()):
            if not self._place(request, changed, search=True):
                self.backlog.queue_of(request.ticket).bind(request, request.precision)
            return True
        if (route := self._turns.route(request, changed)) is None:
            placed = self._place(request, changed, search=changed is None or request is not self._blocked)
            return placed or self.claims.preempt(request) or self.claims.set_aside(request)
        if route.choice:
            self.backlog.live.remove(request)
            self._send(request, route.choice)
            return True
        # With every slot taken nobody could pass it, and it keeps its place in the fair order.
        can_pass = bool(self.directory.vacancies_for(request).bits)
        if self.claims.preempt(request, route.replicas if can_pass else -1) or self.claims.set_aside(request):
            return True
        if can_pass:
            self._turns.park(request, route.home)
        return can_pass

    def _place(self, request: RequestState, changed: Placement | None, *, search: bool) -> bool:
        known = changed.candidate(request) if changed else None
        if choice := self._choose(request, known) if search or known else None:
            self.backlog.queue_of(request.ticket).remove(request)
            self._send(request, choice)
        return bool(choice)

    def _send(self, request: RequestState, choice: Candidate) -> None:
        placement, need, number = self.offered[choice.id], choice.need, next(_attempts)
        request.state, request.replica_id, request.attempt = "sent", placement.id, number
        request.prefill_share = 1 / (1 + max(choice.pending_tokens, 0) / max(need.prefill_tokens, 1))
        prompt_tokens = min(need.prompt_kv_tokens, request.charged_prompt_tokens)
        request.promised_tokens = prompt_tokens + need.headroom_tokens
        request.lane.promised_tokens += request.promised_tokens
        keys = request.prefix_keys if placement.capacity.prefix_cache else []
        work = request.remaining_work()
        for image in work.images:
            self.directory.image_homes[image.digest] = placement.id
        claims, key_name = (
            request is self.claims.slot_claimant,
            None if request.preemptible else request.ticket.key_name,
        )
        placement.add(Attempt(request, need, len(request.output_ids)))
        self.directory.refile(placement)
        self._link(placement.id, Assignment(self._gateway_id, number, need, work, claims, keys, key_name))

    def _accept(self, placement: Placement, attempt: Attempt) -> None:
        placement.accept(attempt, time.time())
        request = attempt.request
        if placement.capacity.prefix_cache and not request.preemptible:
            self._turns.started(placement.id, request.prefix_keys, request.ticket.key_name, own=True)
        self.claims.accepted_by(placement.id)
        if not request.started:
            request.started_s = self._clock()
            self.stats.started(request, request.started_s - request.arrived_s)
            request.lane.charge(request.charged_prompt_tokens)
        request.state, request.gpu = "running", placement.gpu
        request.started = request.resumes = request.ticket.begun = True

    def _deliver(self, placement: Placement, attempt: Attempt, result: Result) -> None:
        request, finished = attempt.request, result.finish is not None
        request.put(result)
        request.lane.charge(len(result.token_ids))
        if not attempt.prefilled:
            attempt.prefilled, request.precision = True, placement.precision
            self._turns.prefilled(attempt, result)
            if not request.timed:
                self.stats.timed(request, self._clock(), self._live(), answered=True)
        if finished:
            self._detach(request, "finished")
            placement.remember_reply(request)

    def _end(self, request: RequestState, ending: Ending) -> None:
        if ending.kind in ("refused", "yielded"):
            self._migrate(request, "yielded" if request.preemptible else "preempted", cancel=False)
            return
        self._detach(request, "failed")
        if invalid := _INVALID.get(ending.kind):
            request.fail(invalid(ending.message, ending.param))
        else:
            request.fail(_FAILURES.get(ending.kind, GenerationFailed)(ending.message))

    def _migrate(self, request: RequestState, cause: Cause, *, cancel: bool = True) -> None:
        attempt = self._detach(request, cause)
        if cancel:
            self._link(request.replica_id, request.attempt)
        # Only an accepted attempt counts: a request may be sent to several dead replicas, and kill none.
        if attempt.accepted_s:
            request.suspicion.leave(len(request.output_ids) - attempt.first_token, lost=cause in FAULTS)
            request.idle_yields = 0 if attempt.prefilled else request.idle_yields + 1
            request.waiting_since_s, request.made_way = self._clock(), cause in ("swapped", "preempted")
            request.preemptions += cause == "preempted"
        if why := request.suspicion.conviction:
            self.stats.convicted(request)
            message = f"This request was running at {why}. It was stopped to protect the other replicas."
            request.fail(GenerationFailed(message))
        else:
            request.state = "queued"
            self.backlog.queue_of(request.ticket).put_back(request)
            if request is self.claims.slot_claimant:
                self.claims.set_aside(request)

    def _fail_queued(self, request: RequestState, error: ForebayError) -> None:
        self.backlog.queue_of(request.ticket).remove(request)
        request.fail(error)

    def _detach(self, request: RequestState, outcome: str) -> Attempt:
        attempt = self.placements[request.replica_id].pop(request.attempt)
        request.state = "over"
        self.backlog.queue_of(request.ticket).fair.release(request.lane, request.promised_tokens)
        if attempt.accepted_s:
            self.stats.ended(attempt, outcome)
            self._sessions.ended(request.replica_id, tip_of(request.prefix_keys), self._clock())
        return attempt


def _most_tokens(work: Work) -> int:
    return len(work.prompt_ids) + (work.max_tokens if isinstance(work, Request) else 0)
