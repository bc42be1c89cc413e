"""Plays many models' requests to a cluster under one policy. Time jumps over moments when nothing waits."""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from load.scaling.comparison import Setting
from load.scaling.pool.cluster import GB, PROCESS_GB, Cluster, Machines
from load.scaling.pool.serving import Reply, Serving
from load.scaling.simulation import TICK_S, Policy
from load.trace import Arrival
from serve_app.policy.pool import Action, Decision, Fit, Model, Snapshot
from serve_app.policy.pool.decide import decide
from serve_app.policy.scaling import Observation
from serve_app.policy.scaling.autoscaler import Autoscaler

Traces = Mapping[str, Sequence[Arrival]]
Decide = Callable[[Snapshot], Decision]

_SCALE_EVERY_S = 2.0
_PRESSED_S = 60.0  # for how long after a model half filled a replica its autoscaler is asked


@dataclass
class Outcome:
    replies: dict[str, list[Reply]]
    gpus: int
    gpu_seconds: float = 0.0  # that hosts held, until the last request arrived
    actions: list[tuple[float, Action, int]] = field(default_factory=list)  # with the replicas then wanted

    def first_tokens_s(self, *models: str) -> list[float]:
        return [each.first_token_s - each.arrived_s for name in models for each in self.replies[name]]

    def miss_share(self, slo_s: float, *models: str) -> float:
        waits_s = self.first_tokens_s(*models or self.replies)
        return sum(wait_s > slo_s for wait_s in waits_s) / len(waits_s)

    @cached_property
    def counts(self) -> Counter[tuple[str, str]]:
        return Counter((action.model, action.kind) for _, action, _ in self.actions)


class Simulation:
    def __init__(
        self,
        traces: Traces,
        setting: Setting,
        machines: Machines,
        autoscaler: Callable[[], Policy] = Autoscaler,
        sleeps: bool = True,
    ) -> None:
        """Without `sleeps`, every replica has whole GPUs to itself."""
        self._traces, self._setting = traces, setting
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._order = itertools.count()
        self._changed: dict[str, None] = {}  # a set whose order is the same in every run
        self._waiting: set[str] = set()
        # A trace's order would give away which models are popular.
        names = random.Random(0).sample(sorted(traces), len(traces))
        self.models = {name: self._model(name, machines, sleeps) for name in names}
        self.serving = {
            name: Serving(setting.hardware, setting.slo_s, self._at, partial(self._changed.setdefault, name))
            for name in names
        }
        self.cluster = Cluster(machines, self.models, self.serving, self._at)
        self._autoscalers = {name: autoscaler() for name in names}
        for each in self._autoscalers.values():
            each.replica_started(setting.hardware.startup_s)
        self._used_s: dict[str, float] = {}  # of the models that are not idle
        self._pressed_s: dict[str, float] = {}
        self._scaled_s = self._decided_s = self._stirred_s = 0.0
        self._gpus, self._capacity = machines.gpus, setting.hardware.capacity

    def deploy(self, trials: bool = True) -> "Simulation":
        """As the server does before it takes requests: start `min_replicas`, and try each other model."""
        for model in self.models.values():
            model.trial = trials
        while True:
            self.cluster.changed = False
            self.cluster.apply(decision := decide(self._snapshot()), self.now_s)
            if not (decision.actions or self.cluster.changed):
                if not self._events:
                    break
                self._run_until(self._events[0][0])
        self.now_s = math.ceil(self.now_s)
        return self

    def play(self, policy: Decide = decide, every_s: float = TICK_S) -> Outcome:
        """Until every reply has ended. While a request waits, the policy is asked each `every_s`."""
        outcome = Outcome({name: each.replies for name, each in self.serving.items()}, self._gpus)
        began_s = self.now_s
        arrivals = sorted(
            (each.at_s + began_s, name, each) for name in self.models for each in self._traces[name]
        )
        billed_until_s, sent = arrivals[-1][0], 0
        while sent < len(arrivals) or self._events or self._waiting:
            next_s = min(
                arrivals[sent][0] if sent < len(arrivals) else math.inf,
                self._events[0][0] if self._events else math.inf,
                self.now_s if self._changed or self.cluster.changed else self._due_s(every_s),
            )
            now_s = max(math.ceil(next_s / TICK_S) * TICK_S, self.now_s + TICK_S)
            held = self._gpus - sum(node.free_gpus for node in self.cluster.nodes.values())
            outcome.gpu_seconds += held * max(min(now_s, billed_until_s) - self.now_s, 0)
            while sent < len(arrivals) and arrivals[sent][0] <= now_s:
                at_s, name, arrival = arrivals[sent]
                self._run_until(at_s)
                self.serving[name].arrive(arrival, at_s)
                sent += 1
            self._run_until(now_s)
            if self._observe() or now_s >= self._due_s(every_s):
                self._decided_s, self.cluster.changed = now_s, False
                self.cluster.apply(decision := policy(self._snapshot()), now_s)
                outcome.actions += [
                    (now_s - began_s, each, self.models[each.model].wanted) for each in decision.actions
                ]
        return outcome

    def _due_s(self, every_s: float) -> float:
        """The longer nothing has happened, the less often the policy is asked."""
        quiet_s = 0 if self._waiting else self._decided_s - self._stirred_s
        return self._decided_s + max(quiet_s / 4, every_s if self._waiting else 2)

    def _observe(self) -> bool:
        """Tell what has changed to the autoscalers and the pool. Returns whether it may call for action."""
        now_s, stirred = self.now_s, self.cluster.changed
        for name in self._changed:
            model, demand = self.models[name], self.serving[name].demand(now_s)
            stirred |= not (demand.running or demand.queued) or (demand.queued > 0) != (name in self._waiting)
            model.traffic.observe(now_s, demand)
            if demand.queued:
                self._waiting.add(name)
            else:
                self._waiting.discard(name)
            if demand.queued or demand.running:
                self._used_s[name], model.wanted = now_s, max(model.wanted, 1)
            elif name in self._used_s:
                self._used_s[name] = now_s
            if demand.queued + demand.running > model.slots / 2 and self._setting.bounds.max_replicas > 1:
                self._pressed_s[name] = now_s
        self._changed.clear()
        if now_s >= self._scaled_s + _SCALE_EVERY_S:
            self._scaled_s = now_s
            stirred |= self._scale()
        if stirred:
            self._stirred_s = now_s
        return stirred

    def _scale(self) -> bool:
        """Any autoscaler wants one replica for a model in light use, so only the others' are asked."""
        changed, bounds = False, self._setting.bounds
        for name, used_s in list(self._used_s.items()):
            model = self.models[name]
            demand, before = model.traffic.demand, model.wanted
            if before > 1 or self.now_s - self._pressed_s.get(name, -math.inf) < _PRESSED_S:
                states = [worker.state for worker in self.cluster.workers[name]]
                ready = states.count("awake")
                startup_s = model.sleep_s + model.wake_s if "asleep" in states else None
                seen = Observation(
                    self.now_s, demand, self._capacity, ready, max(before - ready, 0), startup_s
                )
                model.wanted = max(self._autoscalers[name].decide(seen, bounds).replicas, 1)
            if self.now_s - used_s > bounds.idle_s and not (demand.queued or demand.running):
                model.wanted = bounds.min_replicas
                del self._used_s[name]
            changed |= model.wanted != before
        return changed

    def _snapshot(self) -> Snapshot:
        cluster = self.cluster
        return Snapshot(
            now_s=self.now_s,
            models=list(self.models.values()),
            hosts=list(cluster.hosts.values()),
            groups=cluster.groups,
            nodes=cluster.nodes,
        )

    def _model(self, name: str, machines: Machines, sleeps: bool) -> Model:
        fit, bounds = machines.fit_of(name, len(self._traces)), self._setting.bounds
        return Model(
            name=name,
            fits=[fit if sleeps else Fit(fit.group)],
            wanted=bounds.min_replicas,
            min_replicas=bounds.min_replicas,
            first_token_s=self._setting.slo_s,
            slots=self._setting.hardware.slots,
            sleeps=sleeps,
            unloads=False,  # like vLLM
            weights_bytes=machines.weights_bytes(name),
            process_bytes=PROCESS_GB * GB,
            start_s=self._setting.hardware.startup_s,
            wake_s=machines.wake_s,
            reload_s=machines.reload_s,
            sleep_s=machines.sleep_s,
        )

    def _at(self, time_s: float, event: Callable[[float], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), event))

    def _run_until(self, now_s: float) -> None:
        while self._events and self._events[0][0] <= now_s:
            time_s, _, event = heapq.heappop(self._events)
            event(time_s)
        self.now_s = now_s
