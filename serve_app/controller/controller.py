"""The one place that sees the whole cluster: it sums the gateways' figures and sizes each model.

No token passes through it. While it is away, requests flow and only scaling and figures wait.
"""

import secrets
from collections import defaultdict
from dataclasses import dataclass
from typing import Generic, TypeVar

from serve_app.controller.rollout import Rollout
from serve_app.controller.scaler import Scaler
from serve_app.core.fleet_events import EventLog, FleetEvent, record_event, take_events
from serve_app.metrics.recent import RecentFigures
from serve_app.metrics.samples import Samples, add_rise
from serve_app.policy.allowance import Entry, KeyLedger, Verdict
from serve_app.policy.kills import KillBudget
from serve_app.protocol.heartbeats import (
    POST_EVERY_S,
    REMOVED,
    Contact,
    GatewayHeartbeat,
    ModelSummary,
    ReplicaHeartbeat,
    Summary,
)

Posting = TypeVar("Posting")

_QUIET_S = 3  # gauges and demand older than this no longer count
_GONE_S = 600  # a gateway is then forgotten, except for what it added to the counters


@dataclass
class _Posted(Generic[Posting]):
    content: Posting
    age_s: float = 0.0


class Controller:
    def __init__(self) -> None:
        self._gateways: dict[str, _Posted[GatewayHeartbeat]] = {}
        self._replicas: dict[str, _Posted[ReplicaHeartbeat]] = {}
        self._closing = False
        self._samples: Samples = {}  # of all gateways, also those that have gone
        self._counted: dict[str, Samples] = {}  # each gateway's part of them
        self._inherited: Samples = {}  # the part that earlier controllers counted
        self._id = secrets.token_hex(8)
        self._scalers: dict[str, Scaler] = {}
        self._recent: defaultdict[str, RecentFigures] = defaultdict(RecentFigures)
        self._failures: dict[str, str] = {}
        self._wanted: dict[str, _Posted[tuple[str, int | None]]] = {}  # fingerprint and context
        self.rollout = Rollout(self._failures)
        self._log = EventLog()
        self._kills: defaultdict[str, KillBudget] = defaultdict(KillBudget)
        self._keys = KeyLedger()
        self._now_s = 0.0  # of the last tick

    @property
    def deserted(self) -> bool:
        return not (self._gateways or self._replicas or self._wanted)

    def failures(self) -> list[str]:
        return list(self._failures.values())

    def stop_admitting(self) -> int | None:
        """Close the gateways to new work. Returns the requests still open, once all have closed."""
        self._closing = True
        if not all(gateway.closing for gateway in self._present()):
            return None
        demands = (model.demand for gateway in self._present() for model in gateway.models.values())
        return sum(demand.queued + demand.running for demand in demands)

    def post_events(self, events: list[FleetEvent]) -> None:
        for event in events:
            self._log.add(event)

    def post_gateway(self, heartbeat: GatewayHeartbeat) -> Summary:
        self._gateways[heartbeat.contact.gateway_id] = _Posted(heartbeat)
        others = [other for other in self._present() if other is not heartbeat]
        pids = [each.pid for each in (heartbeat, *others)]
        summary = Summary({}, self._count(heartbeat), pids, [], self._closing, controller_id=self._id)
        self.post_events(take_events())  # those recorded in this process
        summary.events, summary.stopped_rollout = list(self._log.events), self.rollout.stopped
        for name, model in heartbeat.models.items():
            elsewhere = [other.models[name].demand for other in others if name in other.models]
            scaler, wanted = self._scalers.get(name), self._wanted.get(name)
            summary.models[name] = ModelSummary(
                queued_elsewhere=sum(demand.queued for demand in elsewhere),
                running_elsewhere=sum(demand.running for demand in elsewhere),
                tokens_per_second=self._recent[name].tokens.per_second,
                recent=self._recent[name].figures,
                target_replicas=scaler.target if scaler else None,
                replicas=[
                    each.content.status for each in self._replicas.values() if each.content.model == name
                ],
                decisions=list(scaler.decisions) if scaler else [],
                failure=self._failures.get(name),
                fingerprint=wanted.content[0] if wanted else REMOVED if self._wanted else None,
                context_tokens=wanted.content[1] if wanted else None,
            )
            # Silence needs a second witness: one gateway's bad link must not kill a replica.
            lost = [*model.stalled, *(id for id in model.silent if id not in self._replicas)]
            summary.condemned += self._kills[name].condemn(
                lost, len(model.ready), model.kill_after_s, self._now_s
            )
        return summary

    def post_key_entries(self, gateway_id: str, entries: list[Entry]) -> list[Verdict]:
        return [self._keys.apply(gateway_id, entry, self._now_s) for entry in entries]

    def post_replica(self, heartbeat: ReplicaHeartbeat) -> list[Contact]:
        """Return the gateways that the replica should report to."""
        model, status = heartbeat.model, heartbeat.status
        if heartbeat.failure:
            self._replicas.pop(status.id, None)
            self.rollout.note_start_failure(model, heartbeat.failure, self._now_s - heartbeat.startup_s)
            record_event("start_failed", heartbeat.failure, model=model or None, replica=status.id)
        else:
            known = self._replicas.get(status.id)
            self._replicas[status.id] = _Posted(heartbeat)
            if status.state == "running" and (known is None or known.content.status.state == "starting"):
                self._failures.pop(model, None)
        return [gateway.contact for gateway in self._present()]

    def target(
        self, model: str, fingerprint: str, context_tokens: int | None = None, current: int = 0
    ) -> int | None:
        """How many replicas the model should have. None until a gateway has told its bounds."""
        self._wanted[model] = _Posted((fingerprint, context_tokens))
        if scaler := self._scalers.get(model):
            scaler.meet_cluster(current, self._now_s)
        if scaler is None or (target := scaler.target) is None:
            return None
        present = self._present()
        if present and not self.rollout.under_way and not any(model in each.models for each in present):
            return 0  # it was removed, and the last gateway that served it has gone
        return self.rollout.bound(model, target, current)

    def tick(self, now_s: float) -> None:
        """Call every `POST_EVERY_S`. Ages are counted in ticks, so a pause here condemns nobody."""
        _age(self._replicas, _QUIET_S)
        _age(self._wanted, _QUIET_S)
        _age(self._gateways, _GONE_S)
        self._counted = {id: each for id, each in self._counted.items() if id in self._gateways}
        present = self._present()
        self._now_s = now_s
        self._keys.keep_only({gateway.contact.gateway_id for gateway in present})
        startups_s = {id: posted.content.startup_s for id, posted in self._replicas.items()}
        for name in {name for gateway in present for name in gateway.models}:
            self._recent[name].observe(self._samples, name, now_s)
            heartbeats = {
                each.contact.gateway_id: each.models[name] for each in present if name in each.models
            }
            if name not in self._scalers:
                self._scalers[name] = Scaler(name)
            self._scalers[name].decide(heartbeats, startups_s, now_s)

    def _count(self, heartbeat: GatewayHeartbeat) -> Samples | None:
        """The cluster's counters. They must not fall: Prometheus would count all that is left again."""
        gateway_id, totals = heartbeat.contact.gateway_id, heartbeat.totals
        if (earlier := self._counted.get(gateway_id)) is None:
            if totals is None:
                return None
            earlier = totals.own
            if totals.cluster and totals.controller_id != self._id:
                self._inherit(totals.cluster)
        add_rise(self._samples, earlier, heartbeat.samples)
        self._counted[gateway_id] = heartbeat.samples
        return self._samples

    def _inherit(self, heard: Samples) -> None:
        """The gateways heard the last controller at different times, and the latest heard the most."""
        most = self._inherited | {key: max(each, self._inherited.get(key, 0)) for key, each in heard.items()}
        add_rise(self._samples, self._inherited, most)
        self._inherited = most
        self._recent.clear()  # or they would take the jump for traffic

    def _present(self) -> list[GatewayHeartbeat]:
        """The gateways that have posted lately. The last has the newest settings."""
        heartbeats = (posted.content for posted in self._gateways.values() if posted.age_s <= _QUIET_S)
        return sorted(heartbeats, key=lambda heartbeat: heartbeat.configured_s)


def _age(posts: dict[str, _Posted[Posting]], limit_s: float) -> None:
    """Age the posts by one tick, and take down those past the limit."""
    for key, posted in list(posts.items()):
        posted.age_s += POST_EVERY_S
        if posted.age_s > limit_s:
            del posts[key]
