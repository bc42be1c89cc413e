"""The ways to give a model one more replica, and what each costs in other models' late requests."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from serve_app.policy.pool import Fit, Model
from serve_app.policy.pool.plan import DORMANT, SLACK, Plan, Replica, Room
from serve_app.policy.pool.worth import LEAST_TURN_S, has_turn, lasting_worth, worth

_CANCEL_COST = 0.5  # in late requests, of giving up a trial; so an idle worker is taken first
_TURN_S = 20.0  # a typical one
SHORTLIST = 3  # of the hosts that a start could take, only the quietest are priced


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
    in_time: bool = False  # for the oldest request that waits for a first token
    loss: float = 0.0  # the requests of other models that it is expected to make late
    displaced: float = 0.0  # the requests a second of other models that will find their GPU taken
    interrupts: bool = False  # it takes a worker in the middle of its replies
    blocked: bool = False  # it must wait, as for a worker's turn to end

    @property
    def is_free(self) -> bool:
        return not (self.displaced or self.slept or self.stopped)


class Moves:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._now_s, self._worth = plan, plan.now_s, partial(worth, plan)
        self._quietest: dict[str, list[Room]] = {}
        self._spare: dict[str, float] = {}
        self._vacatings: dict[str, Move | None] = {}

    def is_full(self, model: Model) -> bool:
        """A quick look, for the many models that are asleep: whether each room for it is in others' way."""
        for group, share, residue, _ in model.fits:
            if group not in self._spare:
                spare = max(map(_spare, self._plan.rooms[group]), default=0)
                self._spare[group] = spare if self._free_node(group) is None else 1
            if share - residue <= self._spare[group] + SLACK:
                return False
        return True

    def wakes(self, model: Model) -> list[Move]:
        moves = (
            self.take(each.room, model, Fit(each.room.group, each.worker.share, each.worker.residue), each)
            for each in self._plan.replicas[model.name]
            if each.state in DORMANT and not each.outdated
        )
        return [move for move in moves if move]

    def starts(self, model: Model, displacing: bool, fits: Sequence[Fit] = ()) -> Iterator[Move]:
        """In the order of `fits`, or of all the model's, and within a group the tightest fit first."""
        replicas = self._plan.replicas[model.name]
        own = {each.room for each in replicas if not each.outdated and each.state != "stopping"}
        for fit in fits or model.fits:
            least = fit.share - SLACK
            fitting = [room for room in self._plan.rooms[fit.group] if room.free >= least and room not in own]
            if len(fitting) > 1:
                fitting.sort(key=self._tightest_first)
            yield from self._shortlist(fitting, model, fit)
            if (node := self._free_node(fit.group)) is not None:
                yield Move(fit, None, node, ready_s=model.start_s)
            elif displacing and (move := self._vacating(model, fit)):
                yield move
            if displacing:
                full = (room for room in self._by_traffic(fit.group) if room.free < least and room not in own)
                yield from self._shortlist(full, model, fit)

    def take(self, room: Room, model: Model, fit: Fit, sleeper: Replica | None = None) -> Move | None:
        """None if the room is too small even without all that may leave it."""
        move = Move(fit, room, room.node, sleeper, ready_s=sleeper.wake_s if sleeper else model.start_s)
        short = fit.share - (fit.residue if sleeper else 0) - room.free - SLACK
        awake: list[Replica] = []
        sleepers: list[Replica] = []
        falling_s = 0.0
        for each in room.replicas:
            if each.state == "sleeping":
                since_s = each.worker.since_s if each.worker.state == "sleeping" else self._now_s
                falling_s = max(falling_s, since_s + each.model.sleep_s - self._now_s)
            if each.model is not model and not each.pinned and each.state != "stopping":
                (sleepers if each.state in DORMANT else awake).append(each)
        if len(awake) > 1:
            awake.sort(key=lambda each: (has_turn(each, self._now_s), each.is_busy, self._worth(each)))
        for victim in awake:
            if short > 0:
                sleeps = victim.can_sleep and victim.state != "starting"
                (move.slept if sleeps else move.stopped).append(victim)
                short -= victim.share - victim.worker.residue * sleeps
                falling_s = max(falling_s, victim.model.sleep_s)
        if short > 0:
            for victim in sorted(sleepers + move.slept, key=self._least_missed):
                move.stopped.append(victim)
                (sleepers if victim.state in DORMANT else move.slept).remove(victim)
                if (short := short - victim.worker.residue) <= 0:
                    break
            else:
                return None
        move.ready_s += falling_s
        move.blocked = room.closed or (sleeper is not None and sleeper.state != "asleep")
        if model.traffic.demand.queued > model.traffic.demand.paused:
            move.in_time = model.traffic.oldest_wait_s(self._now_s) + move.ready_s <= model.first_token_s
        self._price(move, move.ready_s + LEAST_TURN_S + model.sleep_s)
        unpinned = 1.0 - sum(each.share for each in room.replicas if each.pinned)
        shut_out = sum([self._worth(each) for each in sleepers if -short < each.growth < unpinned])
        move.displaced += shut_out
        move.loss += 0 if sleeper else shut_out * model.start_s
        return move

    def _price(self, move: Move, taken_s: float) -> None:
        """Its victims can have their GPU back `taken_s` from now."""
        for victims, stops in ((move.slept, False), (move.stopped, True)):
            for victim in victims:
                model, rate = victim.model, self._worth(victim)
                away_s = taken_s + (model.start_s if stops else model.wake_s)
                move.loss += rate * max(away_s - model.first_token_s, LEAST_TURN_S)
                if victim.state == "awake":  # a request that comes during the swap waits out a whole turn
                    usual = min(rate, model.traffic.usual_rate(self._now_s))
                    move.loss += usual * _TURN_S * min(usual * taken_s, 1)
                move.displaced += rate
                move.interrupts |= victim.is_busy
                if move.sleeper and _is_trial(victim):
                    move.loss += _CANCEL_COST
                else:
                    move.blocked |= has_turn(victim, self._now_s, stops=stops, urgent=move.in_time)
                if victim.state in DORMANT:
                    move.loss += model.traffic.demand.queued

    def _shortlist(self, rooms: Iterable[Room], model: Model, fit: Fit) -> Iterator[Move]:
        moves = (self.take(room, model, fit) for room in rooms if not (room.leaving or room.closed))
        return islice(filter(None, moves), SHORTLIST)

    def _least_missed(self, sleeper: Replica) -> tuple[bool, float]:
        return sleeper.model.traffic.waits, lasting_worth(self._plan, sleeper)

    def _tightest_first(self, room: Room) -> tuple[float, float]:
        return sum([self._worth(each) for each in room.replicas if each.state in DORMANT]), room.free

    def _by_traffic(self, group: str) -> list[Room]:
        if group not in self._quietest:
            rooms = (room for room in self._plan.rooms[group] if room.host)
            self._quietest[group] = sorted(rooms, key=self._traffic_of)
        return self._quietest[group]

    def _traffic_of(self, room: Room) -> tuple[bool, float]:
        """Hosts that a start or a pinned worker holds come last."""
        is_held = any(each.pinned or each.state == "starting" for each in room.replicas)
        return is_held, sum(map(self._worth, room.replicas))

    def _free_node(self, group: str) -> str | None:
        if not self._plan.snapshot.groups[group]:
            return ""
        nodes = self._plan.free_nodes(group)
        return nodes[0] if len(nodes) >= self._plan.snapshot.spans.get(group, 1) else None

    def _vacating(self, model: Model, fit: Fit) -> Move | None:
        """The cheapest hosts of other groups that make room for one of this. One such move a decision."""
        if fit.group not in self._vacatings:
            by_node: dict[str, list[Move]] = {}
            for group, rooms in self._plan.rooms.items():
                for room in rooms if group != fit.group and self._plan.snapshot.groups.get(group) else ():
                    nodes = [it for it in (room.node, *room.other_nodes) if self._plan.takes(it, fit.group)]
                    if nodes and _may_vacate(room):
                        stopped = [each for each in room.replicas if each.state != "stopping"]
                        self._price(part := Move(fit, room, room.node, stopped=stopped), model.start_s)
                        for node in nodes:
                            by_node.setdefault(node, []).append(part)
            self._vacatings[fit.group] = self._combined(fit, by_node)
        if (move := self._vacatings[fit.group]) is None or not all(map(_may_vacate, move.vacated)):
            return None
        move.fit, move.ready_s = fit, model.start_s
        return move

    def _combined(self, fit: Fit, by_node: dict[str, list[Move]]) -> Move | None:
        """The cheapest parts that clear as many nodes as a host spans."""
        plan, groups = self._plan, self._plan.snapshot.groups
        cleared: dict[str, list[Move]] = {node: [] for node in plan.free_nodes(fit.group)}
        for node, parts in by_node.items():
            short, taken = groups[fit.group] - plan.free_gpus[node], []
            for part in sorted(parts, key=lambda part: part.loss):
                if part.room and short > 0:
                    taken.append(part)
                    short -= groups[part.room.group]
            if short <= 0:
                cleared[node] = taken
        nodes = sorted(cleared, key=lambda node: sum(part.loss for part in cleared[node]))
        if len(nodes) < (span := plan.snapshot.spans.get(fit.group, 1)):
            return None
        whole = Move(fit, None, nodes[0])
        for part in (part for node in nodes[:span] for part in cleared[node]):
            if part.room and part.room not in whole.vacated:
                whole.vacated.append(part.room)
                whole.loss += part.loss
                whole.displaced += part.displaced
                whole.interrupts |= part.interrupts
                whole.blocked |= part.blocked
        return whole


def _spare(room: Room) -> float:
    """What is free there beside all of its sleepers but the largest, which may be the one that asks."""
    growths = sorted([each.growth for each in room.replicas if each.state in DORMANT])
    return room.free - (growths[-2] if len(growths) > 1 else 0)


def _may_vacate(room: Room) -> bool:
    return (
        bool(room.host) and not room.closed and not any(each.pinned or each.is_told for each in room.replicas)
    )


def _is_trial(replica: Replica) -> bool:
    model = replica.model
    return model.trial and replica.state == "starting" and not (replica.is_told or model.traffic.waits)
