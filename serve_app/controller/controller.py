"""The one place that sees the whole cluster: it sums the gateways' figures and sizes each model.

No token passes through it. While it is away, requests flow and only scaling and figures wait.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

from serve_app.controller.gateways import QUIET_S, Gateways
from serve_app.controller.rollout import Rollout
from serve_app.controller.scalers import Scalers
from serve_app.core.fleet_events import FleetEvent, record_event
from serve_app.policy.allowance import Entry, KeyLedger, Verdict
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


@dataclass
class _Posted(Generic[Posting]):
    content: Posting
    age_s: float = 0.0


class Controller:
    def __init__(self) -> None:
        self.gateways = Gateways()
        self._scalers = Scalers(self.gateways)
        self._replicas: dict[str, _Posted[ReplicaHeartbeat]] = {}
        self._failures: dict[str, str] = {}
        self._wanted: dict[str, _Posted[tuple[str, int | None]]] = {}  # fingerprint and context
        self.rollout = Rollout(self._failures)
        self._keys = KeyLedger()
        self._now_s = 0.0  # of the last tick

    @property
    def deserted(self) -> bool:
        return not (self.gateways or self._replicas or self._wanted)

    def failures(self) -> list[str]:
        return list(self._failures.values())

    def stop_admitting(self) -> int | None:
        """Close the gateways to new work. Returns the requests still open, once all have closed."""
        self.gateways.closing = True
        return self.gateways.open_requests()

    def post_events(self, events: list[FleetEvent]) -> None:
        self.gateways.add_events(events)

    def post_gateway(self, heartbeat: GatewayHeartbeat) -> Summary:
        self.gateways.stopped_rollout = self.rollout.stopped
        summary = self.gateways.post(heartbeat)
        summary.condemned = self.gateways.condemned(self._replicas, self._now_s)
        if heartbeat.urgent:
            self._decide(heartbeat.models)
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
        self._publish([model])
        return self.gateways.contacts()

    def target(
        self, model: str, fingerprint: str, context_tokens: int | None = None, current: int = 0
    ) -> int | None:
        """How many replicas the model should have. None until a gateway has told its bounds."""
        self._wanted[model] = _Posted((fingerprint, context_tokens))
        if scaler := self._scalers.get(model):
            scaler.meet_cluster(current, self._now_s)
        self._publish([model])
        if scaler is None or (target := scaler.target) is None:
            return None
        if self.gateways.contacts() and not self.rollout.under_way and not self.gateways.about(model):
            return 0  # it was removed, and the last gateway that served it has gone
        return self.rollout.bound(model, target, current)

    def tick(self, now_s: float) -> None:
        """Call every `POST_EVERY_S`. Ages are counted in ticks, so a pause here condemns nobody."""
        lost = {posted.content.model for posted in self._replicas.values() if posted.age_s >= QUIET_S}
        _age(self._replicas, QUIET_S)
        _age(self._wanted, QUIET_S)
        self._now_s = now_s
        self.gateways.tick(now_s)
        self._keys.keep_only({contact.gateway_id for contact in self.gateways.contacts()})
        self._decide(self._scalers.due() | lost)

    def _decide(self, models: Collection[str]) -> None:
        startups_s = {id: posted.content.startup_s for id, posted in self._replicas.items()}
        for model in models:
            self._scalers.decide(model, startups_s, self._now_s)
        self._publish(models)

    def _publish(self, models: Collection[str]) -> None:
        summaries = {}
        for name in models:
            scaler, wanted = self._scalers.get(name), self._wanted.get(name)
            summaries[name] = ModelSummary(
                target_replicas=scaler.target if scaler else None,
                decisions=list(scaler.decisions) if scaler else [],
                failure=self._failures.get(name),
                fingerprint=wanted.content[0] if wanted else REMOVED if self._wanted else None,
                context_tokens=wanted.content[1] if wanted else None,
            )
        for posted in self._replicas.values():
            if summary := summaries.get(posted.content.model):
                summary.replicas.append(posted.content.status)
        for name, summary in summaries.items():
            self.gateways.publish(name, summary)


def _age(posts: dict[str, _Posted[Posting]], limit_s: float) -> None:
    """Age the posts by one tick, and take down those past the limit."""
    for key, posted in list(posts.items()):
        posted.age_s += POST_EVERY_S
        if posted.age_s > limit_s:
            del posts[key]
