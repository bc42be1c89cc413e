"""One version of a model's replicas, as a gateway knows them: which are usable, must go or are lost."""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from serve_app.config.live import LiveSettings, Recovery, Scaling
from serve_app.config.model import ModelSettings
from serve_app.core.engine import Capacity
from serve_app.core.errors import ModelReplaced, QueueTimeout
from serve_app.core.status import ModelStatus, ReplicaState, ReplicaStatus
from serve_app.gateway.scheduler.dispatcher import Dispatcher
from serve_app.gateway.scheduler.notices import Notices
from serve_app.policy.scaling import Bounds
from serve_app.protocol.heartbeats import ModelHeartbeat, ModelSummary
from serve_app.protocol.messages import HEARTBEAT_S, Cause, Report

_QUIET_S = 1  # a replica that has been silent for this long gets no new work
_FORGET_S = 60  # after `kill_after_s`, for a replica that the controller does not know either
_SECOND_CHANCE_S = 1  # after this, a lost replica that still reports is used again
_OUTDATED_S = 10  # longer than the controller takes to hear of a new config
_WHY_LOST = {
    ("died", True): "Its engine died.",
    ("died", False): "Its process or its node is gone.",
    ("frozen", False): "It has stopped reporting (heartbeat_timeout_s): it is frozen, cut off or gone.",
    ("stalled", True): "Its engine holds work and makes no step (stall_timeout_s).",
}


@dataclass(slots=True)
class ReplicaView:
    """Only its `ReplicaPool` writes it."""

    id: str
    capacity: Capacity
    running: int = 0
    silent_s: float = 0.0
    fault: Cause | None = None
    faulty_s: float = 0.0  # since the last fault
    draining: bool = False
    draining_s: float = 0.0


class ReplicaPool:
    def __init__(self, model: ModelSettings, dispatcher: Dispatcher) -> None:
        self.model, self.fingerprint, self.dispatcher = model, model.fingerprint, dispatcher
        self.replicas: dict[str, ReplicaView] = {}
        self.usable: dict[str, ReplicaView] = {}
        self._notices = Notices(dispatcher)
        self.retired = False  # the gateway has changed or removed the model
        self._serving_s = self.outdated_s = 0.0

    @property
    def is_idle(self) -> bool:
        """Then it needs no ticks."""
        return not (self.replicas or self.dispatcher.open)

    def hear(self, report: Report, recovery: Recovery) -> None:
        if (replica := self.replicas.get(report.replica_id)) is None:
            if report.state == "asleep":
                return
            replica = self.replicas[report.replica_id] = ReplicaView(report.replica_id, report.capacity)
        replica.running, replica.draining, replica.silent_s = report.running, report.state != "running", 0.0
        placement = self.dispatcher.receive(report)
        if not report.alive:
            self.lose(replica.id, "died", crashed=True)
        elif report.stalled_s >= recovery.stall_timeout_s:
            self.lose(replica.id, "stalled", crashed=True)
        elif replica.fault != "stalled" and replica.faulty_s > _SECOND_CHANCE_S:
            replica.fault = None  # it still speaks, so the fault was the network's
        self._review(replica)
        if report.state == "asleep":
            # To forget it is to expect no heartbeat of it, and no cached prefix when it wakes.
            self.dispatcher.evacuate(replica.id, "swapped")
            self.dispatcher.forget(self.replicas.pop(replica.id).id)
            return
        self._notices.offer_room(placement)
        if report.endings:
            self.dispatcher.pump()
        self.dispatcher.pump(placement)

    def tick(self, live: LiveSettings, summary: ModelSummary) -> None:
        """Call every `HEARTBEAT_S`. Time is counted in ticks, so no replica is blamed for a pause here."""
        dispatcher, recovery = self.dispatcher, live.recovery
        dispatcher.tick()
        for replica in self.replicas.values():
            replica.silent_s += HEARTBEAT_S
            replica.faulty_s += HEARTBEAT_S
            replica.draining_s = replica.draining_s + HEARTBEAT_S if replica.draining else 0.0
            if replica.silent_s >= recovery.heartbeat_timeout_s and replica.fault is None:
                self.lose(replica.id, "frozen")
            self._review(replica)
        for replica in list(self.replicas.values()):
            # Recall early, or a stream that left one frozen replica for another would wait two time-outs.
            if replica.silent_s > _QUIET_S and dispatcher.offered:
                dispatcher.recall(replica.id)
            # When the whole fleet pauses, streams have nowhere to go, and keep their KV cache where it is.
            if replica.silent_s >= recovery.heartbeat_timeout_s and dispatcher.offered:
                dispatcher.evacuate(replica.id, "frozen")
            # The same while the model is being changed or its context cut: its streams finish here.
            elif replica.draining_s > recovery.drain_grace_s and self._has_successor(replica, summary):
                dispatcher.evacuate(replica.id, "drained", longest=summary.context_tokens)
            long_silent = replica.silent_s > _FORGET_S + recovery.kill_after_s
            if long_silent and all(replica.id != each.id for each in summary.replicas):
                dispatcher.forget(self.replicas.pop(replica.id).id)
        self._notices.heed(summary.replicas, time.time())
        outdated = self.retired or summary.fingerprint not in (None, self.fingerprint)
        self.outdated_s = self.outdated_s + HEARTBEAT_S if outdated else 0.0
        self._serving_s = self._serving_s + HEARTBEAT_S if self.usable else 0.0
        if self.usable:
            if self._serving_s > live.limits.queue_wait_s:  # time with no replica has its own limit
                self._time_out(live.limits.queue_wait_s, "queue_wait_s")
        elif self.retired:
            # What has begun cannot go to another version, so it waits a while for a replica of its own.
            self.hand_over(begun_too=self.outdated_s > _OUTDATED_S)
        elif self.outdated_s > _OUTDATED_S:
            dispatcher.fail_waiting(replaced(self.model.name, live.limits.startup_wait_s), begun_too=True)
        else:
            self._time_out(live.limits.startup_wait_s, "startup_wait_s", swapped_too=bool(summary.failure))

    def hand_over(self, *, begun_too: bool = False) -> None:
        """Have the waiting requests start again from their bodies."""
        self.dispatcher.fail_waiting(replaced(self.model.name), begun_too=begun_too)

    def heartbeat(self, live: LiveSettings) -> ModelHeartbeat:
        kill_after_s = max(live.recovery.kill_after_s, live.recovery.heartbeat_timeout_s)
        faulty = [each for each in self.replicas.values() if each.fault]
        # The empty slots of one that is about to go would pass for a limit that every replica has.
        ready = [id for id in self.usable if self.dispatcher.placements[id].reply_tokens is None]
        return ModelHeartbeat(
            self.dispatcher.demand(),
            Bounds(**live.scaling_of(self.model.name).model_dump()),
            self.dispatcher.capacity,
            ready=ready,
            silent=[each.id for each in faulty if each.fault == "frozen" and each.silent_s >= kill_after_s],
            stalled=[each.id for each in faulty if each.fault == "stalled"],
            kill_after_s=kill_after_s,
            types=self.dispatcher.stats.by_type(self.dispatcher.placements.values(), ready),
        )

    def status(self, scaling: Scaling, summary: ModelSummary) -> ModelStatus:
        """The controller's summary, corrected by what this gateway knows itself."""
        model, replicas = self.model, []
        for posted in summary.replicas:
            view = self.replicas.get(posted.id)
            unheard = posted.state if posted.state in ("asleep", "waking") else "starting"
            if state := self.state(view.id) if view else unheard:
                shown = replace(posted, state=state, running=view.running if view else 0)
                if view and not posted.kv_tokens:  # a new replica's first report outruns its heartbeat
                    shown.slots, shown.kv_tokens = view.capacity.slots, view.capacity.kv_tokens
                replicas.append(shown)
        target = scaling.min_replicas if summary.target_replicas is None else summary.target_replicas
        unplaced = target - len(replicas)
        replicas += [
            ReplicaStatus(id=f"ordered-{number + 1}", state="starting") for number in range(unplaced)
        ]
        demand, problem = self.dispatcher.demand(), None
        if not self.usable:
            if summary.failure and target:  # with no replica wanted, the next request tries again
                problem = summary.failure
            elif scaling.min_replicas:
                problem = "No replica is ready yet."
        return ModelStatus(
            name=model.name,
            engine=model.engine,
            task=model.task,
            commit=model.commits.get("revision"),
            tokenizer_commit=model.commits.get("tokenizer_revision"),
            queued=demand.queued + summary.queued_elsewhere,
            running=demand.running + summary.running_elsewhere,
            tokens_per_second=summary.tokens_per_second,
            recent=summary.recent,
            min_replicas=scaling.min_replicas,
            max_replicas=scaling.max_replicas,
            target_replicas=target,
            replicas=replicas,
            decisions=summary.decisions,
            problem=problem,
        )

    def state(self, replica_id: str) -> ReplicaState | None:
        """None is a replica that is gone."""
        replica = self.replicas[replica_id]
        if replica.id in self.usable:
            return "running"
        return None if replica.fault or replica.silent_s > _QUIET_S else "draining"

    def _has_successor(self, replica: ReplicaView, summary: ModelSummary) -> bool:
        """Whether its streams could go on elsewhere, now or soon."""
        placements = self.dispatcher.placements
        precision = placements[replica.id].precision
        if self.usable:
            return any(placements[id].precision == precision for id in self.usable)
        is_current = summary.fingerprint == self.fingerprint and not self.retired
        return is_current and (summary.precisions is None or precision in summary.precisions)

    def _review(self, replica: ReplicaView) -> None:
        if usable := not replica.draining and replica.fault is None:
            self.usable[replica.id] = replica
        else:
            self.usable.pop(replica.id, None)
        self.dispatcher.directory.offer(replica.id, usable and replica.silent_s <= _QUIET_S)

    def lose(self, replica_id: str, cause: Cause, crashed: bool = False) -> None:
        replica = self.replicas[replica_id]
        if replica.fault is None:
            self.dispatcher.stats.lost(replica_id, _WHY_LOST[cause, crashed])
            self.dispatcher.note_loss(replica_id, cause, crashed=crashed)
        replica.fault, replica.faulty_s = cause, 0
        self._review(replica)
        if cause != "frozen":
            # Even if it was lost before: this gateway may never hear that the other gateways' turns ended.
            self.dispatcher.directory.sessions.clear_replica(replica_id)
            self.dispatcher.evacuate(replica_id, cause)

    def _time_out(self, limit_s: float, setting: str, *, swapped_too: bool = False) -> None:
        """A stream that made way for another model waits for as long as its own can be expected back."""
        if not self.dispatcher.backlog:
            return
        message = (
            f"No replica of '{self.model.name}' had capacity within {limit_s:g} s ({setting}). "
            "Retry later, or see /status for why."
        )
        self.dispatcher.time_out(limit_s, QueueTimeout(message, retry_after_s=5), swapped_too=swapped_too)


def replaced(model: str, patience_s: float | None = None) -> ModelReplaced:
    message = f"An update has changed or removed '{model}'. Send the request again."
    return ModelReplaced(message, model, patience_s)
