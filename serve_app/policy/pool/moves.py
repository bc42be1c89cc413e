"""The ways to give a model one more replica, and what each costs in other models' late requests."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from serve_app.policy.pool import Fit, Model
from serve_app.policy.pool.plan import ACTIVE, DORMANT, SLACK, Plan, Replica, Room

LEAST_TURN_S = 1.0  # a worker that has just woken gets this long to take its queue
TURN_SWAPS = 4  # for each pause of its replies, a model runs for this many times what a swap takes
FREE_PAUSES = 3  # how far it may be behind with that
_PREFILL_TOKENS_PER_S = 20_000  # a migration computes its prompt again
_CANCEL_COST = 0.5  # in late requests, of giving up a start that nobody waits for
_SHORTLIST = 4  # of the hosts that a start could take, only the quietest are priced


@dataclass(slots=True)
class Move:
    """Wakes `sleeper`, or else starts a worker in `room`, or else on a new host on `node`."""

    fit: Fit
    room: Room | None
    node: str
    sleeper: Replica | None = None
    vacated: list[Room] = field(default_factory=list)  # hosts of other groups, whose GPUs the new one takes
    slept: list[Replica] = field(default_factory=list)
    stopped: list[Replica] = field(default_factory=list)
    ready_s: float = 0.0  # until it serves
    loss: float = 0.0  # the requests of other models that it is expected to make late
    displaced: float = 0.0  # the requests a second of other models that will find their GPU taken
    interrupts: bool = False  # it takes a worker in the middle of its replies
    blocked: bool = False  # it takes a worker whose turn is not over


class Moves:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._now_s = plan, plan.now_s
        self._quietest: dict[str, list[Room]] = {}
        self._vacatings: dict[str, Move | None] = {}

    def marginal_rate(self, model: Model, nth: int) -> float:
        """The requests a second that would be late without the model's `nth` awake replica."""
        rate, demand = model.traffic.rate(self._now_s), model.traffic.demand
        if nth <= 1:
            return rate
        return rate / nth * min((demand.queued + demand.running) / (model.slots * (nth - 1)), 1) ** 4

    def worth(self, replica: Replica) -> float:
        """The requests a second that depend on it."""
        siblings = self._plan.replicas[replica.model.name]
        if len(siblings) == 1:
            return replica.model.traffic.rate(self._now_s)
        awake = sum(each.state in ACTIVE for each in siblings)
        if replica.state in ACTIVE:
            return self.marginal_rate(replica.model, awake)
        return self.marginal_rate(replica.model, awake + 1) / (len(siblings) - awake)

    def wakes(self, model: Model) -> list[Move]:
        moves = (
            self._take(each.room, model, Fit(each.room.group, each.worker.share, each.worker.residue), each)
            for each in self._plan.replicas[model.name]
            if each.state in DORMANT and not each.outdated
        )
        return [move for move in moves if move]

    def starts(self, model: Model, displacing: bool) -> Iterator[Move]:
        """In the model's order of groups, and within one the tightest fit first."""
        own = {
            each.room
            for each in self._plan.replicas[model.name]
            if not each.outdated and each.state != "stopping"
        }
        for fit in model.fits:
            rooms, least = self._plan.rooms[fit.group], fit.share - SLACK
            fitting = [room for room in rooms if room.free >= least and not room.leaving and room not in own]
            fitting.sort(key=lambda room: (any(each.state in DORMANT for each in room.replicas), room.free))
            yield from self._priced(fitting, model, fit)
            if (node := self._free_node(fit.group)) is not None:
                yield Move(fit, None, node, ready_s=model.start_s)
            elif displacing and (move := self._vacating(model, fit)):
                yield move
            if displacing:
                full = (room for room in self._by_traffic(fit.group) if room.free < least and room not in own)
                yield from self._priced(full, model, fit)

    def _priced(self, rooms: Iterator[Room] | list[Room], model: Model, fit: Fit) -> Iterator[Move]:
        return islice(filter(None, (self._take(room, model, fit, None) for room in rooms)), _SHORTLIST)

    def _take(self, room: Room, model: Model, fit: Fit, sleeper: Replica | None) -> Move | None:
        if room.closed:
            return None
        move = Move(fit, room, room.node, sleeper, ready_s=sleeper.wake_s if sleeper else model.start_s)
        short = fit.share - (fit.residue if sleeper else 0) - room.free - SLACK
        others = [each for each in room.replicas if each.model is not model and not each.pinned]
        sleepers = [each for each in others if each.state in DORMANT]
        if short > 0:
            awake = [each for each in others if each.state in ACTIVE or each.state == "draining"]
            if len(awake) > 1:
                awake.sort(key=lambda each: (self._has_turn(each), _is_busy(each), self.worth(each)))
            for victim in awake:
                sleeps = victim.can_sleep and victim.state != "starting"
                (move.slept if sleeps else move.stopped).append(victim)
                if (short := short - victim.share + victim.worker.residue * sleeps) <= 0:
                    break
        if short > 0:
            for victim in sorted(sleepers + move.slept, key=self.worth):
                move.stopped.append(victim)
                (sleepers if victim.state in DORMANT else move.slept).remove(victim)
                if (short := short - victim.worker.residue) <= 0:
                    break
            else:
                return None
        leaving = move.slept + [each for each in room.replicas if each.state == "sleeping"]
        move.ready_s += max((each.model.sleep_s for each in leaving), default=0)
        self._price(move, move.ready_s + LEAST_TURN_S + model.sleep_s)
        shut_out = sum(self.worth(each) for each in sleepers if each.worker.share - each.share > -short)
        move.displaced += shut_out
        move.loss += 0 if sleeper else shut_out * model.start_s
        return move

    def _price(self, move: Move, taken_s: float) -> None:
        """Its victims can have their GPU back `taken_s` from now."""
        for victims, stops in ((move.slept, False), (move.stopped, True)):
            for victim in victims:
                model, worth = victim.model, self.worth(victim)
                away_s = taken_s + (model.start_s if stops else model.wake_s)
                move.loss += worth * max(away_s - model.first_token_s, LEAST_TURN_S)
                move.displaced += worth
                move.interrupts |= _is_busy(victim)
                if victim.state == "starting":  # so that an idle worker is taken first
                    move.loss += _CANCEL_COST
                move.blocked |= self._has_turn(victim, stops, move.sleeper is not None)

    def _has_turn(self, replica: Replica, stops: bool = False, for_wake: bool = False) -> bool:
        """Whether nobody may take its GPU yet. These turns are what keeps the pool from thrashing."""
        if replica.state != "awake":
            return replica.state != "asleep" and not (for_wake and _is_speculative(replica))
        if not _is_busy(replica):
            return False
        model, awake_s = replica.model, self._now_s - replica.worker.since_s
        if stops:  # the replies of an outdated worker may have no other to migrate to
            return replica.outdated or awake_s < model.start_s
        prefill_s = min(model.traffic.demand.kv_tokens / _PREFILL_TOKENS_PER_S, model.start_s)
        turn_s = TURN_SWAPS * max(model.sleep_s + model.wake_s + prefill_s, LEAST_TURN_S)
        return (
            awake_s < LEAST_TURN_S + prefill_s
            or model.traffic.interruptions(self._now_s, turn_s) > FREE_PAUSES
        )

    def _by_traffic(self, group: str) -> list[Room]:
        if group not in self._quietest:
            rooms = [room for room in self._plan.rooms[group] if room.host and not room.leaving]
            self._quietest[group] = sorted(rooms, key=self._traffic_of)
        return self._quietest[group]

    def _traffic_of(self, room: Room) -> tuple[bool, float]:
        """Hosts that a start or a pinned worker holds come last."""
        is_held = any(each.pinned or each.state == "starting" for each in room.replicas)
        return is_held, sum(self.worth(each) for each in room.replicas)

    def _free_node(self, group: str) -> str | None:
        if not (gpus := self._plan.snapshot.groups[group]):
            return ""
        free = self._plan.free_gpus
        nodes = (node for node, count in free.items() if count >= gpus and self._takes(node, group))
        return min(nodes, key=free.__getitem__, default=None)

    def _takes(self, node: str, group: str) -> bool:
        groups = self._plan.snapshot.nodes[node].groups
        return groups is None or group in groups

    def _vacating(self, model: Model, fit: Fit) -> Move | None:
        """The cheapest hosts of other groups that make room for one of this. One such move a decision."""
        if fit.group not in self._vacatings:
            by_node: dict[str, list[Move]] = {}
            for group, rooms in self._plan.rooms.items():
                for room in rooms if group != fit.group and self._plan.snapshot.groups.get(group) else ():
                    if self._may_vacate(room) and self._takes(room.node, fit.group):
                        stopped = [each for each in room.replicas if each.state != "stopping"]
                        self._price(part := Move(fit, room, room.node, stopped=stopped), model.start_s)
                        by_node.setdefault(room.node, []).append(part)
            moves = filter(None, (self._combined(parts) for parts in by_node.values()))
            self._vacatings[fit.group] = min(moves, key=lambda move: move.loss, default=None)
        if (move := self._vacatings[fit.group]) is None or not all(map(self._may_vacate, move.vacated)):
            return None
        move.fit, move.ready_s = fit, model.start_s
        return move

    def _may_vacate(self, room: Room) -> bool:
        if room.closed or room.host is None:
            return False
        return not any(each.pinned or _is_told(each) for each in room.replicas)

    def _combined(self, parts: list[Move]) -> Move | None:
        whole, groups = Move(parts[0].fit, None, parts[0].node), self._plan.snapshot.groups
        short = groups[whole.fit.group] - self._plan.free_gpus[whole.node]
        for part in sorted(parts, key=lambda part: (part.loss, part.blocked)):
            assert part.room
            whole.vacated.append(part.room)
            whole.loss += part.loss
            whole.displaced += part.displaced
            whole.interrupts |= part.interrupts
            whole.blocked |= part.blocked
            if (short := short - groups[part.room.group]) <= 0:
                return whole
        return None


def _is_busy(replica: Replica) -> bool:
    """A queue counts too, since it may be on its way to the worker."""
    return replica.state == "awake" and bool(replica.worker.running or replica.model.traffic.demand.queued)


def _is_speculative(replica: Replica) -> bool:
    """A start that no request waits for."""
    demand = replica.model.traffic.demand
    return replica.worker.state == "starting" and not (
        demand.queued or demand.preemptible or _is_told(replica)
    )


def _is_told(replica: Replica) -> bool:
    return not replica.worker.id or (replica.state != replica.worker.state and replica.state != "stopping")
