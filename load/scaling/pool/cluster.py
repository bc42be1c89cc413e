"""Hosts and workers in virtual time. They obey a decision as real ones do, and refuse an impossible one."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from load.scaling.pool.serving import Engine, Schedule, Serving
from serve_app.core.gpus import SLEEPER_BYTES, neighbours_of, share_beside_sleepers
from serve_app.policy.pool import Action, Decision, Fit, Host, Model, Node, State, Worker
from serve_app.policy.pool.plan import SLACK

GB = 10**9
NODE_GPUS = 8
PROCESS_GB = 4  # of host memory, for each worker
WEIGHTS_SHARE = 0.75  # of a size that the user gives
_STOP_S = 1.0
_FROM: dict[str, tuple[State, ...]] = {
    "wake": ("asleep", "draining"),
    "drain": ("awake",),
    "sleep": ("awake", "draining", "asleep"),
    "stop": ("starting", "awake", "draining", "sleeping", "asleep", "waking"),
}


@dataclass(frozen=True)
class Machines:
    gpus: int
    wake_s: float = 2
    sleep_s: float = 2
    reload_s: float = 10  # a wake from the disk
    gpu_gb: float = 80
    host_gb: float = 256  # for each GPU
    weights_gb: float = 16  # of a model that has no size
    model_gb: Mapping[str, float] = field(default_factory=dict)  # of GPU memory, awake

    def fit_of(self, model: str, models: int) -> Fit:
        """A group's name is its number of GPUs."""
        residue = SLEEPER_BYTES / GB / self.gpu_gb
        whole = share_beside_sleepers(residue, neighbours_of(models, self.gpus))
        size = self.model_gb[model] / self.gpu_gb if model in self.model_gb else whole
        gpus = 2 ** max(math.ceil(math.log2(size)), 0)
        return Fit(str(gpus), max(size / gpus, residue), residue)

    def weights_bytes(self, model: str) -> int:
        return int(GB * (WEIGHTS_SHARE * self.model_gb[model] if model in self.model_gb else self.weights_gb))


class Impossible(Exception):
    """A policy asked for what no host could do."""


class Cluster:
    def __init__(
        self, machines: Machines, models: Mapping[str, Model], serving: Mapping[str, Serving], at: Schedule
    ) -> None:
        sizes = [min(NODE_GPUS, machines.gpus - first) for first in range(0, machines.gpus, NODE_GPUS)]
        self.nodes = {
            f"node-{number}": Node(free_gpus=gpus, free_bytes=gpus * machines.host_gb * GB)
            for number, gpus in enumerate(sizes)
        }
        self.groups = {fit.group: float(fit.group) for model in models.values() for fit in model.fits}
        self.hosts: dict[str, Host] = {}
        self.workers: dict[str, list[Worker]] = {name: [] for name in models}
        self.changed = False
        self._models, self._serving, self._at = models, serving, at
        self._in_memory: set[str] = set()  # the workers that hold their whole share
        self._ids = itertools.count()

    def apply(self, decision: Decision, now_s: float) -> None:
        for action in decision.actions:
            self._begin(action, self.hosts[action.host], now_s)
        for host_id in decision.release:
            host = self.hosts.pop(host_id)
            if any(worker.state != "stopping" for worker in host.workers):
                raise Impossible(f"{host_id} was released with a worker on it.")
            self.nodes[host.node].free_gpus += self.groups[host.group]
            self.changed = True
        for host_id in {action.host for action in decision.actions} - {*decision.release}:
            self._grant(self.hosts[host_id], now_s)
        for group, count in sorted(decision.hosts.items(), reverse=True):  # the largest first
            if any(node.free_gpus for node in self.nodes.values()):
                self._add_hosts(group, count - sum(host.group == group for host in self.hosts.values()))

    def _add_hosts(self, group: str, count: int) -> None:
        for name, node in self.nodes.items():
            while count > 0 and node.free_gpus >= self.groups[group]:
                host = Host(id=f"host-{next(self._ids)}", group=group, node=name)
                self.hosts[host.id] = host
                node.free_gpus -= self.groups[group]
                count, self.changed = count - 1, True

    def _begin(self, action: Action, host: Host, now_s: float) -> None:
        model, serving = self._models[action.model], self._serving[action.model]
        if action.kind == "start":
            _, share, residue, _ = next(fit for fit in model.fits if fit.group == host.group)
            worker = Worker(
                id=f"worker-{next(self._ids)}",
                model=model.name,
                version=model.version,
                state="starting",
                since_s=now_s,
                share=share,
                residue=residue,
                has_weights=False,
            )
            host.workers = [*host.workers, worker]
            self.workers[model.name].append(worker)
            self.nodes[host.node].free_bytes -= model.process_bytes
            return
        worker = next(each for each in host.workers if each.id == action.worker)
        if worker.state not in _FROM[action.kind]:
            raise Impossible(f"A worker that is {worker.state} cannot {action.kind}.")
        if action.kind == "drain":
            self._enter(worker, "draining", now_s)
        elif action.kind == "wake":
            self._enter(worker, "waking" if worker.state == "asleep" else "awake", now_s)
            serving.admit(now_s)
        elif action.kind == "sleep" and worker.state == "asleep":
            self._hold_weights(host, worker, -1)
            worker.has_weights = False
        elif action.kind == "sleep":
            worker.has_weights = action.keep_weights
            self._enter(worker, "sleeping", now_s)
            self._at(now_s + model.sleep_s, partial(self._fall_asleep, host, worker))
            serving.evacuate(worker, now_s)
        else:
            if worker.state != "sleeping":
                self._hold_weights(host, worker, -1)
            self._enter(worker, "stopping", now_s)
            self._at(now_s + _STOP_S, partial(self._end, host, worker))
            serving.evacuate(worker, now_s)

    def _grant(self, host: Host, now_s: float) -> None:
        """Starts and wakes go ahead as the memory becomes free."""
        staying = [each for each in host.workers if each.state != "stopping"]
        if sum(each.residue if "sleep" in each.state else each.share for each in staying) > 1 + SLACK * 2:
            raise Impossible(f"{host.id} was given more than its memory holds.")
        for worker in staying:
            if worker.state in ("starting", "waking") and worker.id not in self._in_memory:
                others = (each for each in host.workers if each is not worker)
                if worker.share + sum(map(self._held, others)) <= 1 + SLACK * 2:
                    self._in_memory.add(worker.id)
                    model = self._models[worker.model]
                    wake_s = model.wake_s if worker.has_weights else model.reload_s
                    takes_s = model.start_s if worker.state == "starting" else wake_s
                    self._at(now_s + takes_s, partial(self._come_up, host, worker))

    def _held(self, worker: Worker) -> float:
        if worker.id in self._in_memory:
            return worker.share
        return 0.0 if worker.state == "starting" else worker.residue

    def _come_up(self, host: Host, worker: Worker, now_s: float) -> None:
        if worker.state != "stopping":
            self._hold_weights(host, worker, -1)
            worker.has_weights = self._models[worker.model].trial = False
            self._enter(worker, "awake", now_s)
            serving = self._serving[worker.model]
            serving.engines[worker.id] = Engine(worker)
            serving.admit(now_s)

    def _fall_asleep(self, host: Host, worker: Worker, now_s: float) -> None:
        if worker.state != "stopping":
            self._hold_weights(host, worker, +1)
            self._enter(worker, "asleep", now_s)
            self._in_memory.discard(worker.id)
            self._grant(host, now_s)

    def _end(self, host: Host, worker: Worker, now_s: float) -> None:
        host.workers = [each for each in host.workers if each is not worker]
        self.workers[worker.model].remove(worker)
        self.nodes[host.node].free_bytes += self._models[worker.model].process_bytes
        self._in_memory.discard(worker.id)
        self.changed = True
        self._grant(host, now_s)

    def _hold_weights(self, host: Host, worker: Worker, sign: int) -> None:
        self.nodes[host.node].free_bytes -= (
            sign * worker.has_weights * self._models[worker.model].weights_bytes
        )

    def _enter(self, worker: Worker, state: State, now_s: float) -> None:
        worker.state, worker.since_s, self.changed = state, now_s, True
