"""The decision: put away what is not wanted, serve who waits, prepare for what comes, and count hosts."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from serve_app.policy.pool import Decision, Model, Snapshot
from serve_app.policy.pool.ahead import free_ahead, gather, spread
from serve_app.policy.pool.mix import Mix
from serve_app.policy.pool.moves import Move, Moves
from serve_app.policy.pool.plan import ACTIVE, DORMANT, SLACK, Plan, Replica, Room
from serve_app.policy.pool.swaps import make, put_to_sleep
from serve_app.policy.pool.worth import MARGIN, PATIENCE_S, SIGNAL_S, marginal_rate, worth

_PAUSE_COST = 1.0  # pausing a worker's replies is as bad as this many late requests
_UNHURRIED = 0.2  # what a paused reply, or a batch, counts beside a request that waits for its first token
_REPLY_S = 10.0  # a reply that is over within this long is short


class Need(NamedTuple):
    """One more replica."""

    model: Model
    reason: str  # a sentence without its end
    pressure: float = (
        0.0  # the late requests that it may cost; 0 if none waits for it, infinite if it is owed
    )
    stalled_s: float = 0.0
    rate: float = 0.0


def decide(snapshot: Snapshot) -> Decision:
    plan = Plan(snapshot)
    decision = _Deciding(plan).decision()
    # With no cycles left, the plan is freed at once, and causes no long pause for garbage later.
    for replicas in plan.replicas.values():
        for replica in replicas:
            replica.room.replicas.clear()
    return decision


class _Deciding:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._snapshot, self._now_s = plan, plan.snapshot, plan.now_s
        self._moves = Moves(self._plan)
        self._mix = Mix(plan, self._moves)
        self._crowded = _is_crowded(plan.snapshot)
        self._outdated: list[Model] = []
        self._hindered: list[Model] = []  # those that found each of their sleepers' GPUs taken

    def decision(self) -> Decision:
        plan = self._plan
        for replicas in plan.replicas.values():
            for each in replicas:
                if each.state != "asleep" or each.outdated or not self._crowded:
                    self._put_away(each.model, replicas)
                    break
        self._mix.fill_floors()
        needs = [need for model in self._snapshot.models for need in self._needs(model)]
        refused = set()
        for need in sorted(needs, key=_most_pressing):
            model = need.model
            if model.name in refused or not self._meet(need):
                refused.add(model.name)
                group = model.fits[0].group
                # One host is enough for all trials.
                if need.pressure or model.wanted or not (plan.rooms[group] or plan.unmet[group]):
                    self._mix.order_host(model)
        for model in self._outdated:
            self._mix.replace_leaving(model)
            self._roll(model)
        self._mix.improve()
        if self._hindered:
            spread(plan, self._moves, self._hindered)
        for room in [room for rooms in plan.rooms.values() for room in rooms]:
            if self._is_unused(room):
                plan.release(room, "No model on its host is in use, so the node may go.")
            elif self._crowded and not room.closed:
                for each in room.replicas:
                    if each.state == "awake" and _may_rest(each):
                        free_ahead(plan, room, each)
        return Decision(plan.actions, self._count_hosts(), plan.released)

    def _put_away(self, model: Model, replicas: list[Replica]) -> None:
        """Drain what is beyond the needed number, and end the drains that are over."""
        plan, needed = self._plan, model.needed
        keeps = self._crowded and bool(self._snapshot.groups.get(replicas[0].room.group))
        active = [each for each in replicas if each.state in ACTIVE]
        better: list[Replica] = []  # than some that are awake, and so on their way to replace those
        if len(active) > 1:
            active.sort(key=self._keep_first)
            better = self._mix.arrange(model, active)
        if is_rolling := any(each.outdated for each in active):
            self._outdated.append(model)
        for place, replica in enumerate(active):
            if replica.state == "starting":
                # In a crowded pool it goes on, since a sleeper is worth the rest of its start.
                goes_on = is_rolling or keeps or replica in better or replica.company > active[0].company
                if replica.outdated or (place >= needed and not goes_on):
                    plan.stop(replica, f"{_why_unwanted(replica)}.")
                    continue
            elif place >= needed and replica.state == "awake":
                if keeps and replica.can_sleep and not (replica.worker.running or model.traffic.waits):
                    put_to_sleep(plan, replica, _why_unwanted(replica))
                else:
                    plan.drain(replica, f"{_why_unwanted(replica)}.")
            replica.pinned = place < model.min_replicas
        for replica in replicas:
            worker = replica.worker
            if replica.state == "asleep":
                if replica.outdated or not (keeps or len(active) < needed):
                    plan.stop(replica, f"{_why_unwanted(replica)}.")
            elif worker.state == "draining":
                if not replica.outdated and len(active) < needed:
                    replica.pinned = len(active) < model.min_replicas
                    active.append(replica)
                    plan.wake(replica, f"{model.name} needs the replica again.")
                elif worker.running and self._now_s - worker.since_s < worker.drain_s:
                    continue
                elif keeps and replica.can_sleep:
                    put_to_sleep(plan, replica, _why_unwanted(replica))
                else:
                    plan.stop(replica, f"{_why_unwanted(replica)}.")

    def _keep_first(self, replica: Replica) -> tuple[float, ...]:
        in_the_way = sum(worth(self._plan, each) for each in replica.room.replicas if each.state in DORMANT)
        worker = replica.worker
        use = -worker.cache_worth, -worker.running
        return replica.state == "starting", replica.outdated, -replica.company, *use, in_the_way

    def _needs(self, model: Model) -> Iterator[Need]:
        if not (needed := model.needed):
            return
        replicas, traffic, name = self._plan.replicas[model.name], model.traffic, model.name
        # The replacement of an outdated replica that drains waits for its GPU.
        states = [each.state for each in replicas if each.state in ACTIVE or each.state == "draining"]
        have = len(states)
        if traffic.waits and "awake" not in states and "waking" not in states:
            yield self._first_replica(model, have)
            have = max(have, 1)
        elif not (have or model.min_replicas or model.trial) and self._moves.is_full(model):
            self._mix.order_host(model)
            return
        for nth in range(have + 1, needed + 1):
            if nth <= model.min_replicas:
                yield Need(model, f"{name} has min_replicas: {model.min_replicas}", math.inf, math.inf)
            elif nth == 1 and model.trial:
                yield Need(model, f"{name} is tried once, to see that it starts")
            else:
                yield Need(
                    model, f"{name} is scaling to {needed}", rate=marginal_rate(model, nth, self._now_s)
                )

    def _first_replica(self, model: Model, have: int) -> Need:
        demand, replicas = model.traffic.demand, self._plan.replicas[model.name]
        asleep_since_s = max((each.worker.since_s for each in replicas), default=-math.inf)
        stalled_s = model.traffic.stalled_s(self._now_s, asleep_since_s)
        work = f"{demand.queued} in its queue" if demand.queued else "low-priority work"
        reason = f"{model.name} has {work}" + (f" after {stalled_s:.0f} s" if stalled_s >= 1 else "")
        if have < model.min_replicas:
            return Need(model, reason, math.inf, math.inf)
        if stalled_s >= PATIENCE_S:
            return Need(model, reason, math.inf, stalled_s)
        waiting = demand.queued - demand.paused + _UNHURRIED * (demand.paused + bool(demand.preemptible))
        return Need(model, reason, waiting / (1 - stalled_s / PATIENCE_S), stalled_s)

    def _meet(self, need: Need) -> bool:
        """Returns whether the replica is on its way."""
        model, active = need.model, self._plan.active(need.model)
        wakes = self._moves.wakes(model)
        move = self._choose(need, wakes, active)
        if 0 < need.pressure < math.inf and wakes and all(map(_is_hindered, wakes)):
            self._hindered.append(model)
        if move is None:
            if need.pressure and active >= max(model.min_replicas, 1):
                self._reserve(need, wakes)
                return True  # one is starting
            # A wake that is not worth it yet will be, sooner than a start would be over.
            displacing = model.may_start and not wakes and bool(need.pressure or active or model.trial)
            starts = []
            if displacing or not self._moves.is_full(model):
                starts = [
                    each for each in self._moves.starts(model, displacing) if displacing or each.is_free
                ]
            if displacing and need.pressure and not starts:
                gather(self._plan, self._moves, model)
            if 3 * PATIENCE_S < need.stalled_s < math.inf:  # a host for the free GPUs is not coming
                starts = [each for each in starts if each.room and each.room.host] or starts
            if (move := self._choose(need, starts, active)) is None:
                self._reserve(need, wakes or starts)
                return False
        make(self._plan, move, model, need.reason)
        return True

    def _choose(self, need: Need, moves: list[Move], active: int) -> Move | None:
        """One that is in time, or else the quickest; then one that pauses no reply; then the cheapest."""
        worthwhile = [move for move in moves if not move.blocked and self._pays(need, move, active)]
        if len(worthwhile) < 2:
            return worthwhile[0] if worthwhile else None
        left_s = need.model.first_token_s - SIGNAL_S - need.model.traffic.oldest_wait_s(self._now_s)

        def cost(move: Move) -> tuple[float, bool, float]:
            late_s = max(move.ready_s, left_s) if move.sleeper else 0
            return late_s, move.interrupts, move.loss + _REPLY_S * move.displaced

        return min(worthwhile, key=cost)

    def _pays(self, need: Need, move: Move, active: int) -> bool:
        model, traffic = need.model, need.model.traffic
        if need.pressure == math.inf:
            return True
        if move.interrupts:
            # Half of the target is for short replies to finish in, and half for what cannot be foreseen.
            wait_s = max(traffic.oldest_wait_s(self._now_s), need.stalled_s)
            if not traffic.demand.queued or wait_s + move.ready_s <= model.first_token_s / 2:
                return False
            if not move.in_time and wait_s < _REPLY_S:  # it is late anyway
                return False
        if need.pressure:
            pause = _PAUSE_COST * (move.interrupts and not move.in_time)
            return need.pressure + traffic.rate(self._now_s) * move.ready_s > move.loss + pause
        if not active:  # a trial should be likely to end before anyone needs the GPU
            return move.loss < 1 if model.trial else move.is_free
        if not move.sleeper and move.loss > traffic.demand.queued + 1:
            return False
        return need.rate >= MARGIN * move.displaced

    def _reserve(self, need: Need, moves: list[Move]) -> None:
        """What is owed to a model goes to no other while the turns there run out."""
        open_moves = [move for move in moves if not (move.room and move.room.closed)]
        if need.pressure == math.inf and open_moves:
            move = min(open_moves, key=lambda move: move.loss)
            for room in [move.room] if move.room else move.vacated:
                room.closed = True

    def _roll(self, model: Model) -> None:
        """Replace outdated replicas one at a time: the new one first where there is room."""
        replicas = self._plan.replicas[model.name]
        old = [each for each in replicas if each.outdated and each.state == "awake" and not each.is_evicted]
        if not (old and model.may_start) or any(each.state not in ("awake", "asleep") for each in replicas):
            return
        reason = f"{model.name} " + ("must leave its host" if old[0].room.leaving else "has a new version")
        if not self._mix.add_quietly(model, reason):
            self._plan.drain(max(old, key=self._keep_first), f"{reason}, and no other GPU is free for it.")

    def _is_unused(self, room: Room) -> bool:
        if room.kept or not room.replicas:
            return not room.kept
        return self._snapshot.elastic and all(
            each.state == "asleep" and self._plan.active(each.model) >= each.model.needed
            for each in room.replicas
        )

    def _count_hosts(self) -> dict[str, int]:
        """Those beyond the GPUs at hand make Serve ask for nodes."""
        plan, groups = self._plan, self._snapshot.groups
        # A host that waits for a node would take the GPUs that were just cleared for another group's.
        cleared = [
            each[-1] for name, each in plan.rooms.items() if groups.get(name) and each and not each[-1].host
        ]
        most, counts = math.inf if self._snapshot.elastic else 1, {}
        for group, rooms in plan.rooms.items():
            would_take = any(room.group != group and plan.takes(room.node, group) for room in cleared)
            counts[group] = len(rooms) + (
                0 if would_take else math.ceil(min(plan.unmet[group] - SLACK, most))
            )
        return counts


def _most_pressing(need: Need) -> tuple[float, ...]:
    """Of equals, the largest go first, so that the small ones fill the gaps."""
    return -need.pressure, -need.stalled_s, -need.rate, -need.model.fits[0].share


def _is_hindered(wake: Move) -> bool:
    assert wake.sleeper
    return (
        wake.interrupts or not wake.sleeper.has_weights or (wake.blocked and bool(wake.slept or wake.stopped))
    )


def _may_rest(replica: Replica) -> bool:
    is_idle = not (replica.worker.running or replica.model.traffic.waits or replica.is_told)
    return is_idle and replica.can_sleep and not replica.pinned


def _why_unwanted(replica: Replica) -> str:
    model = replica.model
    if not model.fits:
        return f"{model.name} is no longer in the config"
    if replica.outdated:
        return "Its host is going away" if replica.room.leaving else f"{model.name} has a new version"
    return f"{model.name} needs {model.needed} awake" if model.needed else f"{model.name} is idle"


def _is_crowded(snapshot: Snapshot) -> bool:
    """Whether the models could not all be awake at once. Only then is a sleeper worth keeping."""
    groups = {name: gpus * snapshot.spans.get(name, 1) for name, gpus in snapshot.groups.items()}
    gpus = sum(node.free_gpus for node in snapshot.nodes.values())
    gpus += sum(groups.get(host.group, 0) for host in snapshot.hosts)
    asked = [(each.wanted or 1) * each.fits[0].share * groups[each.fits[0].group] for each in snapshot.models]
    return sum(asked) > gpus + SLACK
