"""Plays a trace to the server's own autoscaler, pool and dispatcher, on rented machines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from load.scaling.fleet import Fleet
from load.scaling.market.cloud import BOOT_SHARE, Offer, Supplier
from load.scaling.replica import GATEWAY, MODEL
from load.scaling.simulation import TICK_S
from load.trace import Arrival, TraceError
from serve_app.controller.scaler import Scaler
from serve_app.policy.pool import Action, Fit, Host, Model, Node, Snapshot, State, Worker
from serve_app.policy.pool.decide import decide
from serve_app.policy.pool.supply import Supply
from serve_app.policy.scaling import Bounds

_LOOK_EVERY_S = 5.0  # at a fleet in which nothing has changed
_FALLBACK_S = 120.0  # longer than the pool waits for one offer's machines
_STATES: dict[str, State] = {"start": "starting", "wake": "awake", "drain": "draining"}


@dataclass
class Bill:
    offers: Sequence[Offer]
    machine_s: Counter[str] = field(default_factory=Counter)  # by offer, booting included
    first_token_s: list[float] = field(default_factory=list)
    lost_machines: int = 0
    decisions: list[tuple[float, str, str]] = field(default_factory=list)  # when, what and why
    timeline: list[tuple[float, dict[str, int]]] = field(default_factory=list)  # the machines, by offer

    @property
    def money(self) -> float:
        return sum(self.machine_s[offer.name] / 3600 * offer.price for offer in self.offers)


class Market:
    """`offers` are in order of preference. A host and its worker have their machine's name."""

    def __init__(self, offers: Sequence[Offer], bounds: Bounds, notice_s: float) -> None:
        self._suppliers = {offer.name: Supplier(offer, notice_s) for offer in offers}
        self._bounds, self._gpus = bounds, list(dict.fromkeys(offer.gpu for offer in offers))
        self._fleet, self._bill = Fleet(offers[0].hardware, 0, bounds.first_token_s), Bill(offers)
        self._scaler, self._supply = Scaler(MODEL), Supply()
        self._model = Model(
            name=MODEL,
            fits=[Fit(offer.name, rank=self._gpus.index(offer.gpu)) for offer in offers],
            wanted=0,
            min_replicas=bounds.min_replicas,
            min_on_demand=bounds.min_on_demand,
            sleeps=False,
        )
        self._hosts: dict[str, Host] = {}
        self._deadlines_s: dict[str, float] = {}
        self._wanted_hosts: dict[str, int] = {}
        self._lead_s = sum(round(offer.hardware.startup_s) + _FALLBACK_S for offer in offers)
        self._look_s = self._now_s = -self._lead_s  # so that `min_replicas` are ready when the trace begins

    def play(self, trace: Sequence[Arrival]) -> Bill:
        fleet, bill, sent = self._fleet, self._bill, 0
        while len(fleet.first_token_s) < len(trace):
            while sent < len(trace) and trace[sent].at_s < self._now_s:
                fleet.arrive(trace[sent])
                sent += 1
            fleet.run_until(self._now_s)
            self._follow_cloud()
            self._follow_workers()
            self._decide()
            if self._now_s < 0:
                self._now_s = min(self._now_s + _LOOK_EVERY_S, 0)
                continue
            machines = Counter(host.group for host in self._hosts.values())
            machines.update({name: len(each.booting) for name, each in self._suppliers.items()})
            if self._now_s < trace[-1].at_s:
                bill.machine_s.update({name: count * TICK_S for name, count in machines.items()})
                if not bill.timeline or machines != bill.timeline[-1][1]:
                    bill.timeline.append((self._now_s, machines))
            elif not any(machines.values()) and self._now_s > trace[-1].at_s + self._lead_s:
                raise TraceError("The machines run out before the requests do. Add a type with no limit.")
            self._now_s += TICK_S
        bill.first_token_s = fleet.first_token_s
        return bill

    def _follow_cloud(self) -> None:
        for name, supplier in self._suppliers.items():
            for machine, deadline_s in supplier.notices(self._now_s).items():
                host, self._deadlines_s[machine] = self._hosts[machine], deadline_s
                host.leaving, self._look_s = True, self._now_s
                self._bill.lost_machines += 1
                # The server sends it what is sure to end in time, which no request without max_tokens is.
                self._fleet.offer(machine, False)
            had = sum(host.group == name for host in self._hosts.values())
            for machine in supplier.keep_booting(self._wanted_hosts.get(name, 0) - had, self._now_s):
                self._hosts[machine], self._look_s = Host(id=machine, group=name), self._now_s
        for machine in [each for each, at_s in self._deadlines_s.items() if at_s <= self._now_s]:
            self._release(machine)

    def _follow_workers(self) -> None:
        for host in self._hosts.values():
            offer = self._suppliers[host.group].offer
            for worker in host.workers:
                for_s = self._now_s - worker.since_s
                if worker.state == "starting" and for_s >= (1 - BOOT_SHARE) * offer.hardware.startup_s:
                    worker.state, worker.since_s, self._look_s = "awake", self._now_s, self._now_s
                    self._fleet.add(host.id, offer.hardware, offer.gpu)
                elif worker.state == "draining" and for_s >= offer.hardware.drain_grace_s:
                    self._look_s = self._now_s
                worker.running = self._fleet.running_on(host.id)

    def _decide(self) -> None:
        now_s, model, hosts = self._now_s, self._model, list(self._hosts.values())
        awake = [host for host in hosts if any(each.state == "awake" for each in host.workers)]
        startups_s = {host.id: self._suppliers[host.group].offer.hardware.startup_s for host in awake}
        heartbeat = self._fleet.heartbeat(self._bounds, [host.id for host in awake if not host.leaving])
        self._scaler.decide({GATEWAY: heartbeat}, startups_s, None, now_s, self._gpus)
        model.traffic.observe(now_s, self._scaler.demand)
        if now_s < self._look_s and model.wanted == self._scaler.target:
            return
        if model.wanted != self._scaler.target:
            latest = self._scaler.decisions[-1]
            model.wanted = latest.replicas
            self._bill.decisions.append((now_s, f"scale to {latest.replicas}", latest.reason))
        snapshot = Snapshot(
            now_s=now_s,
            models=[model],
            hosts=hosts,
            groups=dict.fromkeys(self._suppliers, 1),
            nodes={"": Node(groups=frozenset())},
            elastic=True,
            spot=[name for name, each in self._suppliers.items() if each.offer.spot],
            short=self._supply.short,
        )
        decision = decide(snapshot)
        self._supply.observe(snapshot, decision)
        changed = bool(decision.actions or decision.release) or self._supply.short != snapshot.short
        self._wanted_hosts, self._look_s = decision.hosts, now_s + _LOOK_EVERY_S * (not changed)
        for action in decision.actions:
            self._obey(action, self._hosts[action.host])
        for machine in decision.release:
            self._release(machine, counted=False)

    def _obey(self, action: Action, host: Host) -> None:
        self._bill.decisions.append((self._now_s, f"{action.kind} {host.group}", action.reason))
        if action.kind == "stop":
            self._fleet.remove(host.id)
            host.workers = []
        else:
            state = _STATES[action.kind]
            host.workers = [Worker(id=host.id, model=MODEL, state=state, since_s=self._now_s)]
            self._fleet.offer(host.id, state == "awake" and not host.leaving)

    def _release(self, machine: str, counted: bool = True) -> None:
        """`counted` is whether the last decision's number of hosts has it."""
        host, self._look_s = self._hosts.pop(machine), self._now_s
        self._fleet.remove(machine)
        self._wanted_hosts[host.group] -= counted
        if self._deadlines_s.pop(machine, None) is None:
            self._suppliers[host.group].give_back(machine)
