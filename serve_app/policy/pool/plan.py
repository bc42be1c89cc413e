"""The pool as it will be once the actions chosen so far are done. It keeps the books, and chooses nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from serve_app.policy.pool import Action, Fit, Model, Snapshot, State, Worker

SLACK = 1e-6  # for the rounding of shares
ACTIVE = frozenset(("starting", "waking", "awake"))
DORMANT = frozenset(("sleeping", "asleep"))


@dataclass(slots=True, eq=False)
class Room:
    """The GPUs of one host."""

    host: str | None  # None for a host that is yet to start, on GPUs that are free
    group: str
    node: str
    leaving: bool = False
    other_nodes: Sequence[str] = ()
    replicas: list["Replica"] = field(default_factory=list)
    free: float = 1.0
    closed: bool = False  # released, or reserved for a model that has waited long
    kept: bool = False  # though it is empty


@dataclass(slots=True, eq=False)
class Replica:
    worker: Worker
    model: Model
    room: Room
    state: State
    outdated: bool = False  # of another version, or on a host that is leaving
    pinned: bool = False  # one of its model's `min_replicas`
    dropped: bool = False  # told to give up its weights
    worth: float | None = None  # what `worth.worth` last found

    @property
    def share(self) -> float:
        if self.state in DORMANT:
            return self.worker.residue
        return 0.0 if self.state == "stopping" else self.worker.share

    @property
    def can_sleep(self) -> bool:
        return self.model.sleeps and self.worker.residue < self.worker.share and not self.outdated

    @property
    def is_evicted(self) -> bool:
        """A host that leaves while its group is wanted takes its node along, so a stop frees nothing."""
        return self.room.leaving and any(fit.group == self.room.group for fit in self.model.fits)

    @property
    def is_busy(self) -> bool:
        """A queue counts too, since it may be on its way to the worker."""
        return self.state == "awake" and bool(self.worker.running or self.model.traffic.demand.queued)

    @property
    def is_told(self) -> bool:
        """Whether this decision has started it or changed its state, other than to stop it."""
        return not self.worker.id or self.state not in (self.worker.state, "stopping")

    @property
    def company(self) -> float:
        """The share of its GPUs that other models with `min_replicas` hold, if its own has them too."""
        others = (
            each for each in self.room.replicas if each.model is not self.model and each.state in ACTIVE
        )
        return sum(each.share for each in others if each.model.min_replicas) if self.model.min_replicas else 0

    @property
    def growth(self) -> float:
        """The share that it takes on waking, less the slack."""
        return self.worker.share - self.worker.residue - SLACK

    @property
    def has_weights(self) -> bool:
        return self.state in DORMANT and self.worker.has_weights and not self.dropped

    @property
    def wake_s(self) -> float:
        return self.model.wake_s if self.has_weights else self.model.reload_s


class Plan:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.now_s = snapshot, snapshot.now_s
        self.actions: list[Action] = []
        self.released: list[str] = []
        self.unmet = defaultdict[str, float](float)  # the shares that found no room, by group
        self.rooms: dict[str, list[Room]] = {group: [] for group in snapshot.groups}
        self.replicas: dict[str, list[Replica]] = {model.name: [] for model in snapshot.models}
        self.free_gpus = {name: node.free_gpus for name, node in snapshot.nodes.items()}
        self.free_bytes = {name: node.free_bytes for name, node in snapshot.nodes.items()}
        models = {model.name: model for model in snapshot.models}
        for host in snapshot.hosts:
            room = Room(host.id, host.group, host.node, host.leaving, host.other_nodes)
            self.rooms.setdefault(host.group, []).append(room)
            for worker in host.workers:
                model = models.get(worker.model) or Model(name=worker.model, fits=(), wanted=0)
                outdated = worker.version != model.version or host.leaving or worker.model not in models
                replica = Replica(worker, model, room, worker.state, outdated)
                room.replicas.append(replica)
                room.free -= worker.residue if worker.state == "asleep" else replica.share
                self.replicas.setdefault(worker.model, []).append(replica)
                if worker.state == "sleeping" and worker.has_weights:
                    self.free_bytes[host.node] -= model.weights_bytes
                elif worker.state == "stopping":
                    self.free_bytes[host.node] += model.process_bytes

    def active(self, model: Model) -> int:
        return sum(each.state in ACTIVE for each in self.replicas[model.name])

    def takes(self, node: str, group: str) -> bool:
        groups = self.snapshot.nodes[node].groups
        return groups is None or group in groups

    def free_nodes(self, group: str) -> list[str]:
        """Those with the free GPUs for a part of one of its hosts, the tightest fit first."""
        gpus, free = self.snapshot.groups[group], self.free_gpus
        nodes = (node for node, count in free.items() if count >= gpus and self.takes(node, group))
        return sorted(nodes, key=free.__getitem__)

    def order_host(self, fits: Sequence[Fit]) -> None:
        """Of the first group, and while that cannot be had, of the next too. The first to come is used."""
        for fit in fits:
            self.unmet[fit.group] += fit.share
            if fit.group not in self.snapshot.short:
                break

    def start(self, model: Model, fit: Fit, room: Room, reason: str) -> None:
        """Where it cannot start yet, the room is only kept for it."""
        worker = Worker(
            id="",
            model=model.name,
            state="starting",
            since_s=self.now_s,
            share=fit.share,
            residue=fit.residue,
        )
        replica = Replica(worker, model, room, "starting")
        room.replicas.append(replica)
        room.free -= fit.share
        self.replicas[model.name].append(replica)
        if room.host is not None and model.may_start:
            self.free_bytes[room.node] -= model.process_bytes
            self.actions.append(Action("start", room.host, model.name, None, reason))

    def wake(self, replica: Replica, reason: str) -> None:
        self._order("wake", replica, "waking", reason)

    def drain(self, replica: Replica, reason: str) -> None:
        self._order("drain", replica, "draining", reason)

    def sleep(self, replica: Replica, reason: str, keep_weights: bool) -> None:
        self.free_bytes[replica.room.node] -= replica.model.weights_bytes * keep_weights
        self._order("sleep", replica, "sleeping", reason, keep_weights)

    def drop_weights(self, replica: Replica, reason: str) -> None:
        self.free_bytes[replica.room.node] += replica.model.weights_bytes
        replica.dropped = True
        self._order("sleep", replica, "asleep", reason, keep_weights=False)

    def stop(self, replica: Replica, reason: str) -> None:
        model, with_weights = replica.model, replica.has_weights
        self.free_bytes[replica.room.node] += model.process_bytes + model.weights_bytes * with_weights
        self._order("stop", replica, "stopping", reason)

    def add_room(self, group: str, node: str) -> Room:
        self.rooms[group].append(room := Room(None, group, node))
        if gpus := self.snapshot.groups[group]:
            if more := self.snapshot.spans.get(group, 1) - 1:
                room.other_nodes = [each for each in self.free_nodes(group) if each != node][:more]
            for each in (node, *room.other_nodes):
                self.free_gpus[each] -= gpus
        return room

    def keep(self, room: Room) -> None:
        """For a start that must wait its turn. The host is not given up meanwhile."""
        room.closed = room.kept = True

    def release(self, room: Room, reason: str) -> None:
        for replica in room.replicas:
            if replica.state != "stopping":
                self.stop(replica, reason)
        room.closed = True
        self.rooms[room.group].remove(room)
        for node in (room.node, *room.other_nodes):
            self.free_gpus[node] += self.snapshot.groups.get(room.group, 0)
        if room.host is not None:
            self.released.append(room.host)

    def _order(
        self,
        kind: Literal["wake", "sleep", "drain", "stop"],
        replica: Replica,
        state: State,
        reason: str,
        keep_weights: bool = True,
    ) -> None:
        room, worker = replica.room, replica.worker
        assert room.host is not None
        room.free += replica.share
        replica.state = state
        room.free -= replica.share
        for sibling in self.replicas[worker.model]:
            sibling.worth = None
        self.actions.append(Action(kind, room.host, worker.model, worker.id, reason, keep_weights))
