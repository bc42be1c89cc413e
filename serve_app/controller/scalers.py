"""Every model's autoscaler, and when each must think. An idle model's seldom does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from serve_app.controller.gateways import Gateways
from serve_app.controller.scaler import Scaler

_LIVELY_S = 60  # for how long after its last request a model is still looked at in every tick
_IDLE_TICKS = 10  # after that, it is looked at in one of so many
_SAVE_EVERY_S = 10


@dataclass
class _Watched:
    scaler: Scaler
    began_s: float = math.inf  # its first request
    saved_s: float | None = None  # when what it has learnt last went to the gateways, or came from them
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
        self._gateways.publish_learnt(model, None)

    def decide(
        self,
        model: str,
        startups_s: Mapping[str, float],
        wake_s: float | None,
        gpus: Sequence[str | None],
        now_s: float,
    ) -> None:
        self._lively.discard(model)
        if not (heartbeats := self._gateways.about(model)):
            return
        if (watched := self._models.get(model)) is None:
            watched = self._models[model] = _Watched(Scaler(model))
        scaler, before = watched.scaler, watched.scaler.demand
        if watched.saved_s is None and (learnt := self._gateways.learnt(model)):
            scaler.recall(learnt)
            watched.saved_s = now_s
        scaler.decide(heartbeats, startups_s, wake_s, now_s, gpus)
        if scaler.demand.queued or scaler.demand.running or scaler.demand.arrived != before.arrived:
            watched.worked_s, watched.began_s = now_s, min(watched.began_s, now_s)
        # Not at the first request, since a gateway may be about to offer what was stored.
        saved_s = watched.began_s if watched.saved_s is None else watched.saved_s
        if saved_s <= watched.worked_s and now_s - saved_s >= _SAVE_EVERY_S:
            self._gateways.publish_learnt(model, scaler.learnt())
            watched.saved_s = now_s
        *_, newest = heartbeats.values()
        if now_s - watched.worked_s <= _LIVELY_S or (scaler.target or 0) > max(newest.bounds.min_replicas, 1):
            self._lively.add(model)
