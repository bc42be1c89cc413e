"""The hosts and their workers: what each host last said, and what it has been told since."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.core.fleet_events import EventKind, Outbox
from serve_app.core.status import HostStatus, ReplicaState, ReplicaStatus, WorkerStatus
from serve_app.policy.pool import State
from serve_app.protocol.heartbeats import POST_EVERY_S, Contact
from serve_app.protocol.hosts import HostHeartbeat, HostReply, Order, OrderKind, Step, WorkerRecord

_GONE_S = 2  # of silence, from a host that Serve does not list
_LISTED_GONE_S = 20
_LONGEST_BACKOFF_S = 60
_SHUN_AFTER = 2  # failed starts in a row on one group
_SHUN_S = 600  # for how long the other groups then come first
_BEGUN: dict[OrderKind, tuple[State, EventKind | None]] = {
    "start": ("starting", "replica_started"),
    "wake": ("waking", "replica_woke"),
    "sleep": ("sleeping", "replica_slept"),
    "drain": ("draining", None),
    "stop": ("stopping", "replica_stopped"),
    "kill": ("stopping", None),
}
_SHOWN: dict[State, ReplicaState] = {
    "starting": "starting",
    "awake": "running",
    "draining": "draining",
    "sleeping": "asleep",
    "asleep": "asleep",
    "waking": "waking",
}


@dataclass(slots=True)
class Failure:
    """The starts of one version of a model that have failed in a row."""

    cause: str
    count: int
    retry_s: float


@dataclass(slots=True)
class HostView:
    beat: HostHeartbeat
    last_order: int
    met_s: float
    workers: dict[str, WorkerRecord] = field(default_factory=dict)
    since_s: dict[str, float] = field(default_factory=dict)  # when each worker entered its state
    orders: list[Order] = field(default_factory=list)  # that it has yet to begin
    told: asyncio.Event = field(default_factory=asyncio.Event)  # set by each order
    silent_s: float = 0.0
    released: bool = False


class Fleet:
    def __init__(self, events: Outbox) -> None:
        self.events = events
        self.hosts: dict[str, HostView] = {}
        self.workers: defaultdict[str, dict[str, WorkerRecord]] = defaultdict(dict)  # by model and id
        self.failures: dict[str, Failure] = {}  # by version
        self.took_s: defaultdict[str, dict[Step, float]] = defaultdict(dict)  # by model
        self.touched: set[str] = set()  # the models whose workers have changed; the reader empties it
        self.moved = False  # whether a host or a worker's state has changed; the reader resets it
        self._deadlines: Mapping[str, float | None] = {}  # of the nodes that are leaving, in Unix time
        self._shunned_s: dict[tuple[str, str], float] = {}  # until when, by version and kind of host
        self._listed: dict[str, Collection[str]] = {}  # by group

    def post(self, beat: HostHeartbeat, now_s: float) -> None:
        if (host := self.hosts.get(beat.place.id)) is None:
            if len(beat.changed) < len(beat.worker_ids):
                return  # it must not look emptier than it is, so it is first asked for all
            host = self.hosts[beat.place.id] = HostView(beat, beat.obeyed, now_s)
            self.moved = True
        self.moved |= beat.leaving != host.beat.leaving
        host.beat, host.silent_s, host.released = beat, 0.0, host.released or beat.released
        host.orders = [order for order in host.orders if order.number > beat.obeyed]
        told = {order.worker.id: order.worker.state for order in host.orders}
        for record in beat.changed:
            known = host.workers.get(record.id)
            if record.state == "awake" and (known is None or known.state == "starting"):
                self.failures.pop(record.version, None)
            if known is None or known.took_s != record.took_s:
                self.took_s[record.model] |= record.took_s
            self._put(host, replace(record, state=told.get(record.id, record.state)), now_s)
        starts = {order.worker.id for order in host.orders if order.kind == "start"}
        for worker_id in host.workers.keys() - beat.worker_ids - starts:
            self._drop(host, worker_id)
        for failure in beat.failures:
            count = earlier.count + 1 if (earlier := self.failures.get(failure.version)) else 1
            retry_s = now_s + min(2 ** min(count - 1, 10), _LONGEST_BACKOFF_S)
            self.failures[failure.version] = Failure(failure.cause, count, retry_s)
            if count % _SHUN_AFTER == 0:
                self._shunned_s = {
                    key: until_s for key, until_s in self._shunned_s.items() if until_s > now_s
                }
                self._shunned_s[failure.version, beat.place.group.kind] = now_s + _SHUN_S
            self.events.record("start_failed", failure.cause, model=failure.model, replica=failure.worker)
            self.touched.add(failure.model)

    def reply_to(self, beat: HostHeartbeat, contacts: list[Contact]) -> HostReply:
        if (host := self.hosts.get(beat.place.id)) is None:
            return HostReply(contacts=contacts, resend=True)
        return HostReply(orders=list(host.orders), contacts=contacts, release=host.released)

    def order(
        self,
        host: HostView,
        kind: OrderKind,
        record: WorkerRecord,
        now_s: float,
        settings: ModelSettings | None = None,
    ) -> None:
        """`record` has the order's reason. From now on the worker is shown as if it had begun."""
        state, event = _BEGUN[kind]
        if kind == "wake" and record.state == "draining":
            state, event = "awake", None
        elif kind == "sleep" and record.state == "asleep":  # it only drops its weights
            state, event = "asleep", None
        record, host.last_order = replace(record, state=state), host.last_order + 1
        host.orders.append(Order(number=host.last_order, kind=kind, worker=record, settings=settings))
        host.told.set()
        self._put(host, record, now_s)
        if event:
            self.events.record(event, record.reason, model=record.model, replica=record.id)

    def kill(self, worker_ids: Collection[str], now_s: float) -> None:
        for host, record in list(self.each()) if worker_ids else ():
            if record.id in worker_ids and record.state != "stopping":
                self.order(host, "kill", replace(record, reason="It has stopped responding."), now_s)

    def give_notice(self, deadlines: Mapping[str, float | None]) -> None:
        for node, deadline in deadlines.items() - self._deadlines.items():
            models = {record.model for host, record in self.each() if node in host.beat.place.nodes}
            when = f"in {max(deadline - time.time(), 0):.0f} s" if deadline else "once it is empty"
            for model in models:
                self.events.record("node_leaving", f"Node {node[:8]} goes {when}.", model=model)
            self.touched |= models
            self.moved = True
        self._deadlines = deadlines

    def is_leaving(self, host: HostView) -> bool:
        # A silent spot node has most likely been taken back, which Ray takes 20 s to confirm.
        is_taken = bool(host.beat.place.group.spot) and host.silent_s > 2 * _GONE_S
        return is_taken or host.beat.leaving or any(node in self._deadlines for node in host.beat.place.nodes)

    def shuns(self, version: str, kind: str, now_s: float) -> bool:
        """Whether that version has lately failed to start on hosts of that kind."""
        return now_s < self._shunned_s.get((version, kind), now_s)

    def list_hosts(self, group: str, host_ids: Collection[str]) -> None:
        """Serve's word on which of a group's hosts are alive."""
        self._listed[group] = host_ids

    def tick(self) -> None:
        for host_id, host in list(self.hosts.items()):
            host.silent_s += POST_EVERY_S
            if host.silent_s > _GONE_S and (
                host.silent_s > _LISTED_GONE_S
                or host_id not in self._listed.get(host.beat.place.group.name, ())
            ):
                for worker_id in list(host.workers):
                    self._drop(host, worker_id)
                del self.hosts[host_id]
                self.moved = True

    def each(self) -> Iterator[tuple[HostView, WorkerRecord]]:
        return ((host, record) for host in self.hosts.values() for record in host.workers.values())

    def replicas(self, model: str) -> list[ReplicaStatus]:
        shown = (record for record in self.workers[model].values() if record.state in _SHOWN)
        return [
            replace(it.status, state=_SHOWN[it.state], deadline=self._deadline_of(it.status))
            for it in shown
            # A gateway may hear from a new worker first, and would show it as running with no process.
            if it.state != "starting" or it.status.pid
        ]

    def _deadline_of(self, status: ReplicaStatus) -> float | None:
        host = self.hosts.get(status.host or "")
        nodes = host.beat.place.nodes if host else (status.node or "",)
        return min(filter(None, map(self._deadlines.get, nodes)), default=None)

    def statuses(self) -> list[HostStatus]:
        shown = (host for host in self.hosts.values() if host.workers or not host.released)
        return [_status_of(host, host.released or self.is_leaving(host)) for host in shown]

    def _put(self, host: HostView, record: WorkerRecord, now_s: float) -> None:
        if (known := host.workers.get(record.id)) is None or known.state != record.state:
            host.since_s[record.id], self.moved = now_s, True
        host.workers[record.id] = self.workers[record.model][record.id] = record
        self.touched.add(record.model)

    def _drop(self, host: HostView, worker_id: str) -> None:
        model = host.workers.pop(worker_id).model
        del host.since_s[worker_id], self.workers[model][worker_id]
        self.touched.add(model)
        self.moved = True


def _status_of(host: HostView, leaving: bool) -> HostStatus:
    place = host.beat.place
    workers = [
        WorkerStatus(
            id=each.id,
            model=each.model,
            state=each.state,
            share=each.footprint.asleep_share if each.state == "asleep" else each.footprint.share,
            reason=each.reason,
        )
        for each in host.workers.values()
    ]
    return HostStatus(
        id=place.id,
        node=place.node,
        other_nodes=list(place.other_nodes),
        group=place.group.name,
        gpu_ids=list(place.gpu_ids),
        state="leaving" if leaving else "running",
        workers=workers,
    )
