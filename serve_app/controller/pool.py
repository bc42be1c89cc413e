"""Shows the pool's policy a snapshot of the fleet, and turns its answer into orders."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from serve_app.config.gpus import GPU_TYPES
from serve_app.config.model import ModelSettings
from serve_app.controller.fleet import Fleet, HostView
from serve_app.controller.nodes import Nodes
from serve_app.controller.release import DRAIN_TIMEOUT_S, ModelVersion
from serve_app.core.background import in_background
from serve_app.core.gpus import Footprint, neighbours_of
from serve_app.core.status import ReplicaStatus
from serve_app.policy.pool import Action, Fit, Host, Model, Node, Snapshot, Worker
from serve_app.policy.pool.decide import decide
from serve_app.policy.pool.supply import Supply
from serve_app.policy.pool.traffic import Traffic
from serve_app.policy.scaling import Bounds
from serve_app.protocol.hosts import Group, WorkerRecord

logger = logging.getLogger("forebay")

_NEW_HOST_S = 5
_GIB = 2**30
_ROUNDING = 1e-6

_Measured = tuple[str, str | None, int | None, int]  # a version, a GPU type, and `Measure`'s last arguments

Measure = Callable[[ModelSettings, int | None, int], Footprint]
"""`sizing.footprint.footprint`, which blocks."""


@dataclass(slots=True)
class Want:
    """What the autoscaler and the rollout ask for one model."""

    model: ModelVersion
    replicas: int
    bounds: Bounds
    traffic: Traffic
    slots: int
    trial: bool


class Pool:
    def __init__(self, fleet: Fleet, nodes: Nodes, measure: Measure) -> None:
        self._fleet, self._nodes, self._measure = fleet, nodes, measure
        self._measured: dict[_Measured, Footprint | None] = {}  # None while it is measured
        self._footprints: dict[tuple[str, str], Footprint] = {}  # by model and group, for the next start
        self._wanted_hosts: dict[str, int] | None = None  # by deployment, as is the next
        self._deployed: dict[str, Group] = {}
        self._groups: dict[str, Group] = {}  # by kind, the one that gets the new hosts
        self._room: dict[str, float] = {}  # for more hosts, by group
        self._supply = Supply()
        self.shortages: dict[str, str] = {}  # why a model lacks replicas that no swap can give it
        self._measuring = asyncio.Lock()

    def hosts_wanted(self, group: str, *, at_hand: bool = False) -> int | None:
        """None until it is known. `at_hand` leaves out those that would wait for a node."""
        if self._wanted_hosts is None or group not in self._deployed:
            return None
        wanted = self._wanted_hosts.get(group, 0)
        if not (at_hand or self._nodes.growth == "never"):
            return wanted
        # Not by what is free, since a host that is starting holds its GPUs before it is known.
        return int(min(wanted, self._nodes.room_for(self._deployed[group], self._nodes.totals)))

    def has_room(self, model: ModelVersion) -> bool:
        """Whether a worker of it could start now, and take nothing from another."""
        for group in model.groups:
            share = self._footprints.get((model.name, group.kind), Footprint()).share
            if self._room.get(group.kind, 0) >= 1 or any(
                sum(map(_share_of, host.workers.values())) + share <= 1 + _ROUNDING
                for host in self._usable(group.kind)
            ):
                return True
        return False

    def survey(self, groups: Iterable[Group], models: Iterable[ModelVersion]) -> None:
        """Take the groups that may have hosts and the models, newest last, and count the room for more."""
        hosted = (host.beat.place.group for host in self._fleet.hosts.values() if not host.released)
        self._deployed = {group.name: group for group in (*hosted, *groups)}
        wanted = (group for model in models for group in model.groups)
        self._groups = {group.kind: group for group in (*self._deployed.values(), *wanted)}
        self._count_room()

    def _count_room(self) -> None:
        places = [host.beat.place for host in self._fleet.hosts.values() if not host.released]
        self._free = self._nodes.free(places)
        self._room = {name: self._nodes.room_for(group, self._free) for name, group in self._groups.items()}

    def decide(self, wants: Mapping[str, Want], now_s: float) -> None:
        """Call `survey` first."""
        hosts = [host for host in self._fleet.hosts.values() if not host.released]
        snapshot = Snapshot(
            now_s=now_s,
            models=self._models(wants, hosts, now_s),
            hosts=[self._host(host, wants) for host in hosts],
            groups={name: group.node_gpus for name, group in self._groups.items()},
            spans={name: group.nodes for name, group in self._groups.items()},
            nodes=self._node_views(hosts),
            elastic=self._nodes.growth == "on demand",
            spot={name for name, group in self._groups.items() if group.spot},
            short=self._supply.short,
        )
        decision = decide(snapshot)
        self._supply.observe(snapshot, decision)
        for action in decision.actions:
            self._order(action, wants, now_s)
        self._note_shortages(snapshot)
        for host in map(self._fleet.hosts.__getitem__, decision.release):
            # Serve may have made it for a draining node's workers, whose host it has yet to tell.
            host.released = bool(host.last_order or host.workers) or now_s - host.met_s > _NEW_HOST_S
        wanted = Counter({self._groups[kind].name: count for kind, count in decision.hosts.items()})
        for host in hosts:
            place = host.beat.place
            if place.id not in decision.release:  # it may be of an earlier group of its kind
                wanted[self._groups[place.group.kind].name] -= 1
                wanted[place.group.name] += 1
            # Serve no longer counts a host that it has told to stop. It looks only at a host's first node.
            if not host.released and (host.beat.leaving or place.node in self._nodes.leaving):
                wanted[place.group.name] -= 1
        self._wanted_hosts = +wanted
        if decision.release:
            self._count_room()

    def _note_shortages(self, snapshot: Snapshot) -> None:
        """A cluster may be given nodes by hand, so a config whose `min_replicas` do not fit is kept."""

        def size(model: Model) -> float:
            return model.fits[0].share * self._groups[model.fits[0].group].gpus

        pinned = sum(each.min_replicas * size(each) for each in snapshot.models if each.min_replicas)
        gpus, found = self._nodes.gpus, {}
        for model in snapshot.models if pinned and not snapshot.elastic else ():
            if len(self._fleet.workers[model.name]) >= max(model.min_replicas, 1) or not size(model):
                continue
            if pinned + (0 if model.min_replicas else size(model)) > gpus + _ROUNDING:
                found[model.name] = (
                    f"There is no room for '{model.name}'. All models' min_replicas need {pinned:.4g} GPUs, "
                    f"and the cluster has {gpus:g}. Lower them, or add nodes."
                )
        for name, cause in found.items() ^ self.shortages.items():
            self._fleet.touched.add(name)
            if name not in self.shortages:
                logger.warning(cause)
        self.shortages = found

    def _models(self, wants: Mapping[str, Want], hosts: list[HostView], now_s: float) -> list[Model]:
        on_gpus = [want for want in wants.values() if want.model.groups[0].gpus]
        gpus, neighbours = max(self._nodes.gpus, 1), 0
        if sum(want.bounds.max_replicas * want.model.groups[0].gpus for want in on_gpus) > gpus:
            neighbours = neighbours_of(len(on_gpus), gpus)
        gpu_bytes: dict[str, int | None] = {}
        for host in hosts:
            name, own = host.beat.place.group.kind, host.beat.gpu_bytes
            gpu_bytes[name] = min(filter(None, (gpu_bytes.get(name), own)), default=None)
        for name, group in self._groups.items():
            gpu_bytes.setdefault(name, int(GPU_TYPES[group.gpu].memory_gib * _GIB) if group.gpu else None)
        if len(self._measured) > 8 * len(wants) * len(self._groups):
            self._measured.clear()
        self._footprints = {}
        return [self._model(want, gpu_bytes, neighbours, now_s) for want in wants.values()]

    def _model(self, want: Want, gpu_bytes: dict[str, int | None], neighbours: int, now_s: float) -> Model:
        model, fits, is_measured = want.model, [], True
        groups = [each for each in model.groups if not self._fleet.shuns(model.version, each.kind, now_s)]
        ranks = {gpu: rank for rank, gpu in enumerate(model.variants)}
        for group in groups or model.groups:
            measured = self._footprint(model, group, gpu_bytes[group.kind], neighbours)
            is_measured &= measured is not None
            footprint = self._footprints[model.name, group.kind] = measured or Footprint()
            fits.append(Fit(group.kind, footprint.share, footprint.asleep_share, ranks.get(group.gpu, 0)))
        failure, workers = self._fleet.failures.get(model.version), self._fleet.workers[model.name].values()
        took_s, footprint = self._fleet.took_s[model.name], self._footprints[model.name, fits[0].group]
        # A sleeper keeps it too. Ranks share it, so no process counts it as its own.
        host_cache_bytes = int(model.settings.host_cache_gib * 2**30) * model.settings.spec.loads_weights
        view = Model(
            name=model.name,
            version=model.version,
            fits=fits,
            wanted=want.replicas,
            min_replicas=want.bounds.min_replicas,
            min_on_demand=min(want.bounds.min_on_demand, want.bounds.min_replicas),
            first_token_s=want.bounds.first_token_s,
            traffic=want.traffic,
            slots=want.slots,
            trial=want.trial,
            may_start=is_measured and (failure is None or now_s >= failure.retry_s),
            sleeps=footprint.sleeps,
            unloads=model.settings.spec.unloads,
            weights_bytes=footprint.weight_bytes,
            process_bytes=max([host_cache_bytes, *(each.process_bytes for each in workers)]),
        )
        view.start_s, view.sleep_s = took_s.get("start", view.start_s), took_s.get("sleep", view.sleep_s)
        view.wake_s = took_s.get("wake", view.wake_s)
        view.reload_s = took_s.get("reload", max(view.reload_s, view.wake_s))
        return view

    def _footprint(
        self, model: ModelVersion, group: Group, gpu_bytes: int | None, neighbours: int
    ) -> Footprint | None:
        if group.nodes > 1:  # a host reads the memory of only its first node, so nothing shares or sleeps
            return Footprint()
        if not group.gpus:
            # A worker has a host, and so a CPU, of its own while the cluster has one or can get one.
            alone = group.cpus and (self._room[group.kind] or self._nodes.growth == "on demand")
            return Footprint(share=1.0 if alone else 0.0)
        settings = model.settings_on(group)
        if (key := (model.version, settings.gpu_type, gpu_bytes, neighbours)) not in self._measured:
            self._measured[key] = None
            if model.settings.spec.loads_weights:
                in_background(self._measure_aside(settings, key))
            else:
                self._measured[key] = self._measure(settings, gpu_bytes, neighbours)
        return self._measured[key]

    async def _measure_aside(self, model: ModelSettings, key: _Measured) -> None:
        footprint = Footprint()
        try:
            async with self._measuring:  # one thread at a time leaves the event loop its share of the CPU
                footprint = await asyncio.to_thread(self._measure, model, *key[2:])
        finally:
            self._measured[key] = footprint

    def _running(self, worker: WorkerRecord, want: Want | None) -> int:
        """A worker's own count is up to a heartbeat old, and must not make it look idle when it is not."""
        if worker.status.running or worker.state != "awake":
            # The count is final only once the worker knows that it drains.
            return worker.status.running or int(worker.state == "draining" != worker.status.state)
        if want is None or not want.traffic.demand.running:
            return 0
        # After a wake, the gateways are the first to say that it has taken the queue.
        return int(not any(each.status.running for each in self._fleet.workers[worker.model].values()))

    def _host(self, host: HostView, wants: Mapping[str, Want]) -> Host:
        workers = [
            Worker(
                id=each.id,
                model=each.model,
                version=each.version,
                state=each.state,
                since_s=host.since_s[each.id],
                share=each.footprint.share,
                # One that was started with a GPU to itself gives nothing back by sleeping.
                residue=each.footprint.asleep_share if each.footprint.sleeps else each.footprint.share,
                running=self._running(each, wants.get(each.model)),
                has_weights=each.has_weights,
                cache_worth=each.status.cache_worth,
                drain_s=DRAIN_TIMEOUT_S,  # the gateways take sooner whatever streams can migrate
            )
            for each in host.workers.values()
        ]
        place = host.beat.place
        return Host(
            id=place.id,
            group=place.group.kind,
            node=place.node,
            other_nodes=place.other_nodes,
            workers=workers,
            leaving=self._is_leaving(host),
        )

    def _node_views(self, hosts: list[HostView]) -> dict[str, Node]:
        nodes = {
            node: Node(
                free_gpus=left["GPU"],
                groups=frozenset(
                    name for name, each in self._groups.items() if self._nodes.takes(node, each)
                ),
            )
            for node, left in self._free.items()
        }
        for host in hosts:
            node, *_ = (nodes.setdefault(name, Node()) for name in host.beat.place.nodes)
            node.free_bytes = min(node.free_bytes, host.beat.free_bytes)
        for host in hosts:
            nodes[host.beat.place.node].free_bytes -= host.beat.pretended_bytes
        return nodes

    def _order(self, action: Action, wants: Mapping[str, Want], now_s: float) -> None:
        host, settings = self._fleet.hosts[action.host], None
        if action.worker is None:
            model, place, worker_id = wants[action.model].model, host.beat.place, secrets.token_hex(4)
            settings = model.settings_on(place.group)
            record = WorkerRecord(
                id=worker_id,
                model=model.name,
                version=model.version,
                fingerprint=settings.fingerprint,
                footprint=self._footprints[model.name, place.group.kind],
                status=ReplicaStatus(
                    id=worker_id,
                    state="starting",
                    host=place.id,
                    node=place.node,
                    gpu_ids=list(place.gpu_ids),
                    gpu=(place.group.gpu or place.gpu_type) if place.group.gpus else None,
                    spot=bool(place.group.spot),
                ),
            )
        elif (known := host.workers.get(action.worker)) is not None:
            record = replace(known, has_weights=action.keep_weights) if action.kind == "sleep" else known
        else:
            return
        self._fleet.order(host, action.kind, replace(record, reason=action.reason), now_s, settings)

    def _is_leaving(self, host: HostView) -> bool:
        """Also one that got onto a spot node before the config had a model with `spot`."""
        place = host.beat.place
        strays = self._groups[place.group.kind].spot is False and not self._nodes.spot.isdisjoint(place.nodes)
        return strays or self._fleet.is_leaving(host)

    def _usable(self, kind: str) -> list[HostView]:
        hosts = (host for host in self._fleet.hosts.values() if host.beat.place.group.kind == kind)
        return [host for host in hosts if not (host.released or self._is_leaving(host))]


def _share_of(worker: WorkerRecord) -> float:
    if worker.state in ("sleeping", "asleep"):
        return worker.footprint.asleep_share
    return 0.0 if worker.state == "stopping" else worker.footprint.share
