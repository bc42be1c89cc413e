"""Which kinds of host a model's replicas run on: a floor on demand, and the rest on the best to be had.

Spot nodes come before others, and then the GPU types in the model's order. A replica is always replaced
before it goes, whether its node is taken back or a better one has come.
"""

from collections import Counter
from collections.abc import Sequence

from serve_app.policy.pool import Fit, Model
from serve_app.policy.pool.moves import Moves
from serve_app.policy.pool.plan import ACTIVE, Plan, Replica
from serve_app.policy.pool.swaps import make


class Mix:
    def __init__(self, plan: Plan, moves: Moves) -> None:
        self._plan, self._moves, self._spot = plan, moves, plan.snapshot.spot
        self._models = {
            model.name: model
            for model in plan.snapshot.models
            if len(model.fits) > 1 and (model.fits[-1].rank or model.fits[0].group in self._spot)
        }
        self._ordered = Counter[str]()  # by model, the hosts for its floor that no other need has counted on

    def arrange(self, model: Model, active: list[Replica]) -> list[Replica]:
        """Sort the replicas so that the worst go first. Returns those that should stay once all are awake."""
        if model.name not in self._models:
            return []
        best = self._best_first(model, active)

        def order(replica: Replica) -> tuple[bool, float, bool, int]:
            # A start that is nearly over is not given up for a better one that has just begun.
            is_starting = replica.state == "starting"
            return is_starting, is_starting * replica.worker.since_s, replica.outdated, best.index(replica)

        active.sort(key=order)
        return best[: model.needed]

    def fill_floors(self) -> None:
        """Call it before other needs are met, since they count these replicas."""
        for model in self._models.values():
            fits, reason = self._on_demand(model), f"{model.name} has min_on_demand: {model.min_on_demand}"
            for _ in range(model.min_on_demand - len(self._floor(model, self._staying(model)))):
                if fits and not self.add_quietly(model, reason):
                    self._plan.order_host(fits)
                    self._ordered[model.name] += 1

    def order_host(self, model: Model) -> None:
        """For a replica that has found no room."""
        if self._ordered[model.name]:
            self._ordered[model.name] -= 1
        else:
            self._plan.order_host(model.fits)

    def replace_leaving(self, model: Model) -> None:
        """All at once, since their nodes will not wait."""
        evicted = sum(each.state in ACTIVE and each.is_evicted for each in self._plan.replicas[model.name])
        for _ in range(min(evicted, model.needed - len(self._staying(model)))):
            if self._ordered[model.name] or not self.add_quietly(model, f"{model.name} must leave its node"):
                self.order_host(model)

    def improve(self) -> None:
        """Go back to the better hosts. While none is at hand, an order for them stands."""
        plan = self._plan
        for model in self._models.values():
            staying = self._staying(model)
            if any(each.outdated for each in staying):
                continue
            # Types differ in speed, and the autoscaler must see each change before the next.
            may_change_type = all(each.state == "awake" for each in staying)
            floor = self._floor(model, staying)
            for replica in reversed(self._best_first(model, staying)[: model.needed]):
                own, fits = (
                    self._standing(replica),
                    self._on_demand(model) if replica in floor else model.fits,
                )
                if not (better := [fit for fit in fits if (fit.group not in self._spot, fit.rank) < own]):
                    continue
                move = next((each for each in self._moves.starts(model, False, better) if each.is_free), None)
                if move is None and plan.snapshot.elastic:
                    plan.order_host(better)
                elif move and (may_change_type or move.fit.rank == own[1]):
                    make(plan, move, model, f"{model.name} prefers this host to one that it fell back to")
                    may_change_type = False
                elif move:
                    plan.keep(move.room or plan.add_room(move.fit.group, move.node))

    def add_quietly(self, model: Model, reason: str) -> bool:
        """Wake or start one more replica, if that pauses no reply and displaces no busier model."""
        current = [each for each in self._staying(model) if not each.outdated]
        fits = (
            self._on_demand(model) if len(self._floor(model, current)) < model.min_on_demand else model.fits
        )
        wakes = [
            move for move in self._moves.wakes(model) if any(move.fit.group == fit.group for fit in fits)
        ]
        moves = wakes or self._moves.starts(model, True, fits)
        quiet = (move for move in moves if not (move.blocked or move.interrupts))
        move = min(quiet, key=lambda move: move.loss, default=None)
        if move is None or move.displaced > model.traffic.rate(self._plan.now_s):
            return False
        make(self._plan, move, model, reason)
        return True

    def _staying(self, model: Model) -> list[Replica]:
        return [
            each for each in self._plan.replicas[model.name] if each.state in ACTIVE and not each.is_evicted
        ]

    def _on_demand(self, model: Model) -> Sequence[Fit]:
        return [fit for fit in model.fits if fit.group not in self._spot]

    def _floor(self, model: Model, replicas: list[Replica]) -> list[Replica]:
        steady = [each for each in replicas if each.room.group not in self._spot and not each.room.leaving]
        steady.sort(key=lambda each: (each.outdated, self._standing(each), each.state == "starting"))
        return steady[: model.min_on_demand]

    def _best_first(self, model: Model, replicas: list[Replica]) -> list[Replica]:
        """Equals keep their order, but that the awake come first."""
        floor = self._floor(model, replicas)
        return sorted(
            replicas,
            key=lambda each: (
                each.outdated,
                each not in floor,
                self._standing(each),
                each.state == "starting",
            ),
        )

    def _standing(self, replica: Replica) -> tuple[bool, int]:
        """The lower, the better."""
        group = replica.room.group
        return group not in self._spot, next(
            (fit.rank for fit in replica.model.fits if fit.group == group), 0
        )
