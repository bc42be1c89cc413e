"""Every model's autoscaler, and when each must think. An idle model's seldom does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from serve_app.controller.gateways import Gateways
from serve_app.controller.scaler import Scaler
from serve_app.protocol.heartbeats import POST_EVERY_S, ModelHeartbeat

_LIVELY_S = 60  # for how long after its last request a model is still looked at in every tick
_IDLE_TICKS = 10  # after that, it is looked at in one of so many


@dataclass
class _Watched:
    scaler: Scaler
    heartbeats: Mapping[str, ModelHeartbeat] = field(default_factory=dict)
    decided_s: float = math.inf
    worked_s: float = -math.inf


class Scalers:
    def __init__(self, gateways: Gateways) -> None:
        self._gateways = gateways
        self._models: dict[str, _Watched] = {}
        self._lively: set[str] = set()
        self._ticks = 0

    def get(self, model: str) -> Scaler | None:
        return watched.scaler if (watched := self._models.get(model)) else None

    def due(self) -> set[str]:
        """Call once in each tick, and `decide` for each of these."""
        self._ticks += 1
        in_turn = list(self._models)[self._ticks % _IDLE_TICKS :: _IDLE_TICKS]
        return self._gateways.take_changed().union(self._lively, in_turn)

    def forget(self, model: str) -> None:
        self._models.pop(model, None)

    def decide(self, model: str, startups_s: Mapping[str, float], now_s: float) -> None:
        self._lively.discard(model)
        if not (heartbeats := self._gateways.about(model)):
            return
        if (watched := self._models.get(model)) is None:
            watched = self._models[model] = _Watched(Scaler(model))
        if heartbeats != watched.heartbeats:
            # The change came within the last tick, and must not be taken as spread over the idle period.
            if now_s - watched.decided_s > 2 * POST_EVERY_S and now_s - watched.worked_s > _LIVELY_S:
                watched.scaler.decide(watched.heartbeats, startups_s, now_s - POST_EVERY_S)
            if _arrived(heartbeats) != _arrived(watched.heartbeats):
                watched.worked_s = now_s
        watched.scaler.decide(heartbeats, startups_s, now_s)
        watched.heartbeats, watched.decided_s = heartbeats, now_s
        if any(each.demand.queued or each.demand.running for each in heartbeats.values()):
            watched.worked_s = now_s
        *_, newest = heartbeats.values()
        if now_s - watched.worked_s <= _LIVELY_S or (watched.scaler.target or 0) > max(
            newest.bounds.min_replicas, 1
        ):
            self._lively.add(model)


def _arrived(heartbeats: Mapping[str, ModelHeartbeat]) -> int:
    return sum(each.demand.arrived for each in heartbeats.values())
