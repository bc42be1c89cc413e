"""The replica's side: accept or refuse work, run it on the engine, and report to the gateways."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Cancel, Capacity, Engine
from serve_app.core.errors import AdapterRefused, EngineDied, ForebayError, InvalidRequest, Unavailable
from serve_app.core.events import Result
from serve_app.core.hooks import lost_hooks
from serve_app.core.request import Request, Work
from serve_app.core.status import ReplicaStatus
from serve_app.metrics.recent import Rate
from serve_app.policy.sessions import tip_of
from serve_app.protocol.messages import HEARTBEAT_S, Assignment, Cancellation, Ending, Readiness, Report, Turn
from serve_app.worker.adapters import ReplicaAdapters
from serve_app.worker.occupancy import Occupancy, Reservation
from serve_app.worker.stall_detector import StallDetector

logger = logging.getLogger("forebay")

# Of the gateways that have no other news, so many hear of freed capacity before the next heartbeat.
_TOLD_OF_CAPACITY = 3
_WORTH_KEPT = math.exp(-HEARTBEAT_S / 120)  # at each heartbeat


@dataclass
class _Outbox:
    """What one gateway's next report will tell."""

    send: Callable[[Report], None]
    accepted: list[int] = field(default_factory=list)
    results: list[tuple[int, Result]] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)
    turns: list[Turn | int] = field(default_factory=list)  # not worth a report by themselves
    attempts: "dict[int, _Attempt]" = field(default_factory=dict)  # those that are not over


class _Attempt:
    """The engine's listener for one accepted assignment."""

    __slots__ = (
        "adapter",
        "cancel",
        "generates",
        "number",
        "outbox",
        "reservation",
        "runner",
        "tip",
        "watched",
    )

    def __init__(self, runner: "EngineRunner", outbox: _Outbox, assignment: Assignment) -> None:
        self.runner, self.outbox, self.number = runner, outbox, assignment.attempt
        self.generates = isinstance(assignment.work, Request)
        self.watched = True  # whether its next tokens change its reservation
        resumable = runner._engine.can_resume(assignment.work)
        self.reservation = Reservation(assignment.gateway_id, assignment.need, self._give_way, resumable)
        self.adapter, self.tip = assignment.work.adapter, tip_of(assignment.prefix_keys)
        self.cancel: Cancel | None = None

    def take(self, result: Result, /) -> None:
        """Runs for every token of every stream."""
        runner = self.runner
        self.outbox.results.append((self.number, result))
        runner._generated_tokens += len(result.token_ids)
        if self.watched or result.finish:
            runner._advance(self, result)
        if not runner._flush_due:
            runner._flush_soon()

    def fail(self, error: Exception, /) -> None:
        self.runner._end(self, self.runner._ending_for(self.number, error))

    def _give_way(self) -> None:
        asyncio.get_running_loop().call_soon(self.runner._end, self, Ending(self.number, "yielded"))


class EngineRunner:
    def __init__(
        self,
        replica_id: str,
        model: ModelSettings,
        engine: Engine,
        capacity: Capacity,
        clock: Callable[[], float] = time.monotonic,
        gpu: str | None = None,
    ) -> None:
        self._id, self._engine, self._capacity = replica_id, engine, capacity
        self._model, self._fingerprint = model.name, model.fingerprint
        self._gpu, self._precision = gpu or model.gpu_type or "", model.precision(gpu)
        self._gpus = model.gpus * engine.grant.footprint.share
        self._context_tokens = model.context_tokens
        self._outboxes: dict[str, _Outbox] = {}
        self._unsubmitted: list[tuple[_Attempt, Work]] = []
        self._occupancy = Occupancy(engine, capacity, model.spare_prefill_tokens, clock)
        self._adapters = ReplicaAdapters(model, engine) if model.lora else None
        self._stalls = StallDetector()
        self._rate = Rate()
        self._hit_tokens, self._saved_tokens = 0, 0.0  # in all, and lately
        self._generated_tokens = self._generations = self._lone_embeddings = 0
        self._flush_due = self._capacity_freed = self._died = False
        self._state: Readiness = "running"

    def connect(self, gateway_id: str, send: Callable[[Report], None]) -> None:
        self._outboxes[gateway_id] = _Outbox(send)
        self._flush(everyone=True)

    def disconnect(self, gateway_id: str) -> None:
        """Also cancels the gateway's attempts."""
        for attempt in list(self._outboxes.pop(gateway_id).attempts.values()):
            self._end(attempt)

    def set_state(self, state: Readiness) -> None:
        """Before the engine sleeps or stops, `asleep` drops every attempt. The gateways take them back."""
        self._state = state
        for outbox in self._outboxes.values() if state == "asleep" else ():
            for attempt in list(outbox.attempts.values()):
                self._end(attempt)
        self._flush(everyone=True)

    async def beat_until_dead(self) -> None:
        while not self._died:
            await asyncio.sleep(HEARTBEAT_S)
            self.beat(time.monotonic())

    def beat(self, now_s: float) -> None:
        if self._state == "asleep":
            self._stalls, self._rate, self._saved_tokens = StallDetector(), Rate(), 0.0
            return
        stats = self._engine.stats()
        self._died |= not stats.alive
        running = self._occupancy.running
        if self._adapters:
            self._adapters.beat()
            running -= self._adapters.waiting
        self._stalls.observe(stats.steps + self._lone_embeddings, busy=running > 0, now_s=now_s)
        self._occupancy.use_headroom()
        self._occupancy.make_way()  # replies may have outgrown their headroom
        self._rate.observe(self._generated_tokens, now_s)
        # What is in a shared cache is not lost with this replica.
        hit_tokens = stats.prefix_hit_tokens + stats.loaded_tokens * bool(self._capacity.host_tokens)
        self._saved_tokens = self._saved_tokens * _WORTH_KEPT + hit_tokens - self._hit_tokens
        self._hit_tokens = hit_tokens
        self._flush(everyone=True)

    def describe(self, status: ReplicaStatus) -> None:
        stats = self._engine.stats()
        status.running, status.slots = self._occupancy.running, self._capacity.slots
        status.kv_tokens = self._capacity.kv_tokens
        status.kv_used_tokens = stats.kv_used_tokens if self._occupancy.running else 0
        status.tokens_per_second = self._rate.per_second
        status.prefix_queried_tokens = stats.prefix_queried_tokens
        status.prefix_hit_tokens, status.prefix_loaded_tokens = stats.prefix_hit_tokens, stats.loaded_tokens
        status.engine_preemptions = stats.preemptions
        status.draft_tokens, status.accepted_draft_tokens = stats.draft_tokens, stats.accepted_draft_tokens
        status.cache_worth = int(self._saved_tokens // self._capacity.prefill_tokens)
        status.lost_hooks = lost_hooks()
        if self._adapters:
            self._adapters.describe(status)

    def receive(self, gateway_id: str, message: Assignment | Cancellation) -> None:
        """The reports tell all that becomes of an assignment. A cancelled attempt's slot is free at once."""
        outbox = self._outboxes[gateway_id]
        if isinstance(message, Assignment):
            self._accept_or_refuse(outbox, message)
        elif attempt := outbox.attempts.get(message):
            self._end(attempt)

    def _accept_or_refuse(self, outbox: _Outbox, assignment: Assignment) -> None:
        if self._state == "asleep":
            return  # it was sent before the gateway heard of that, and has been taken back since
        self._flush_soon()
        adapter, adapters = assignment.work.adapter, self._adapters
        lacks_slot = adapter and not (adapters and adapters.admits(adapter, assignment))
        if self._died or lacks_slot or not self._occupancy.admits(assignment.gateway_id, assignment.need):
            outbox.endings.append(Ending(assignment.attempt, "refused"))
            return
        attempt = outbox.attempts[assignment.attempt] = _Attempt(self, outbox, assignment)
        outbox.accepted.append(assignment.attempt)
        self._occupancy.add(attempt.reservation)
        if adapter and adapters:
            adapters.add(adapter, attempt.reservation)
        self._generations += attempt.generates
        self._unsubmitted.append((attempt, assignment.work))
        if assignment.prefix_keys:
            self._tell_others(outbox, Turn(assignment.prefix_keys, assignment.key_name))

    def _tell_others(self, outbox: _Outbox, turn: Turn | int) -> None:
        for other in self._outboxes.values():
            if other is not outbox:
                other.turns.append(turn)

    def _advance(self, attempt: _Attempt, result: Result) -> None:
        reservation = attempt.reservation
        if result.finish:
            attempt.cancel = None
            # A mean of input embeddings takes no step. It is progress, but must not hide a stuck generation.
            self._lone_embeddings += not self._generations
            self._end(attempt)
            return
        self._capacity_freed |= bool(reservation.need.prefill_tokens or reservation.need.trial_tokens)
        self._occupancy.advance(reservation, len(result.token_ids))
        attempt.watched = reservation.need.preemptible or reservation.need.trial_tokens > 0

    def _end(self, attempt: _Attempt, ending: Ending | None = None) -> None:
        if attempt.outbox.attempts.pop(attempt.number, None) is None:
            return
        if attempt.cancel:
            attempt.cancel()
        if ending:
            attempt.outbox.endings.append(ending)
        if attempt.tip is not None:
            self._tell_others(attempt.outbox, attempt.tip)
        self._occupancy.remove(attempt.reservation)
        if attempt.adapter and self._adapters:
            self._adapters.remove(attempt.adapter, attempt.reservation)
        self._generations -= attempt.generates
        self._capacity_freed = True
        self._flush_soon()
        # Both point back at the attempt, which would then wait for the garbage collector.
        del attempt.reservation, attempt.cancel

    def _ending_for(self, number: int, error: Exception) -> Ending | None:
        if isinstance(error, EngineDied):
            if not self._died:
                logger.error("The engine of replica %s died: %s", self._id, error)
            self._died = True
            return None
        if isinstance(error, AdapterRefused):
            return Ending(number, "bad_adapter", str(error), error.param)
        if isinstance(error, InvalidRequest):
            return Ending(number, "invalid", str(error), error.param)
        if isinstance(error, Unavailable):
            return Ending(number, "unavailable", str(error))
        if isinstance(error, ForebayError):
            return Ending(number, "transient" if error.should_retry else "failed", str(error))
        # Only the type: an unknown error's message may quote the prompt.
        message = f"The engine failed on this request ({type(error).__name__})."
        logger.error(message)
        return Ending(number, "transient", message)

    def _submit(self, work: Work, attempt: _Attempt) -> Cancel:
        if isinstance(work, Request):
            # While an update cuts the context, a gateway may still allow the old one.
            left = (self._context_tokens or 0) - len(work.prompt_ids)
            if len(work.delivered_ids) < left < work.max_tokens:
                work = replace(work, max_tokens=left)
            if attempt.reservation.need.preemptible:
                work = replace(work, prefill_step_tokens=self._occupancy.preemptible_step_tokens)
        if work.adapter and self._adapters:
            return self._adapters.submit(work.adapter, work, attempt)
        return self._engine.submit(work, attempt)

    def _flush_and_submit(self) -> None:
        # The acceptance goes out first, so that a request that kills this process is known to have run.
        accepted, self._unsubmitted = self._unsubmitted, []
        self._flush()
        for attempt, work in accepted:
            if attempt.number in attempt.outbox.attempts:
                try:
                    attempt.cancel = self._submit(work, attempt)
                except Exception as error:
                    attempt.fail(error)

    def _flush_soon(self) -> None:
        # One engine step tells all its listeners before this callback runs, so they share a report.
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush_and_submit)

    def _flush(self, everyone: bool = False) -> None:
        occupancy, freed, bystanders = self._occupancy, self._capacity_freed, 0
        self._flush_due = self._capacity_freed = False
        outboxes = list(self._outboxes.items())
        random.shuffle(outboxes)  # whoever hears of free capacity first tends to get it
        for gateway_id, outbox in outboxes:
            if not (everyone or outbox.accepted or outbox.results or outbox.endings):
                bystanders += 1
                if not freed or (bystanders > _TOLD_OF_CAPACITY and not occupancy.is_claimed_by(gateway_id)):
                    continue
            report = Report(
                self._id,
                self._model,
                self._fingerprint,
                self._capacity,
                occupancy.free_for(gateway_id),
                occupancy.running,
                self._stalls.stalled_s,
                not self._died,
                outbox.accepted,
                outbox.results,
                outbox.endings,
                occupancy.held_for(gateway_id),
                self._adapters.capacity() if self._adapters else None,
                turns=outbox.turns,
                state=self._state,
                gpu=self._gpu,
                precision=self._precision,
                gpus=self._gpus,
            )
            outbox.accepted, outbox.results, outbox.endings, outbox.turns = [], [], [], []
            outbox.send(report)
